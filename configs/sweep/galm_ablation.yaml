summary: "GALM's ablations: its branches, attention, pose input, part loss and backbone. Needs dataset.keypoints=FILE"
settings: {model: galm}
grid:
  dataset: [cuhk_pedes]
  seed: [0, 1, 2]
rows:
  global without pose input: {model.uni_local: false, model.bi_local: false, model.pose_input: false}
  global: {model.uni_local: false, model.bi_local: false}
  global + uni-local: {model.bi_local: false}
  global + bi-local: {model.uni_local: false}
  GALM: {}
  soft attention: {model.hard_attention: false}
  every region: {model.threshold: 0}
  no pose input: {model.pose_input: false}
  no part loss: {losses.part: false}
  VGG-16: {model.backbone: vgg16.tv_in1k}
baseline: GALM
