summary: "Dual-Path's ablations: losses, stages, position shift, text depth and backbone. Give model.word_vectors=FILE"
settings: {model: dual_path}
grid:
  dataset: [cuhk_pedes]
  seed: [0, 1, 2]
rows:
  Dual-Path: {}
  stage one alone: {stages.main: false}
  instance loss alone: {losses.ranking: false}
  ranking loss alone: # in both stages, so that it trains for as long
    losses.instance: false
    stages.frozen.losses.ranking: {name: ranking, margin: 1.0}
  caption weight 0.5: {stages.main.losses.instance.caption_weight: 0.5} # as the authors' code
  hardest negatives: {losses.ranking.negatives: hardest}
  no position shift: {model.position_shift: false}
  shallow text CNN: {model.text_depth: [0, 0, 0]} # 4 blocks of the 14; the depth is our choice
  VGG-16: {model.backbone: vgg16.tv_in1k}
