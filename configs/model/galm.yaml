summary: "GALM: text to image, matched globally, by region, and by body part"
task: text
# The survey that describes it gives no recipe, so this whole recipe is our choice.
model: {name: galm, backbone: resnet50.tv_in1k, image_size: [384, 128]}
augment:
  flip: {}
train: {batch_size: 128} # 64 images and their captions
sampler: {name: pairs}
optimizer: {name: adam, lr: 1.0e-3}
losses:
  id: {name: cross_entropy, input: branches, weight: 2} # averaged over images and captions, so 1 for each
  ranking: {name: ranking, margin: 0.2, negatives: hardest}
  part: {name: part_identity, input: pose}
stages:
  frozen: {epochs: 10, freeze: [backbone], losses: {ranking: {ease_in: 1}}}
  main: {epochs: 40, optimizer: {lr: 2.0e-4}, schedule: {name: step, milestones: [30]}}

presets:
  small:
    model:
      backbone: resnet18.tv_in1k
      image_size: [96, 64] # with last stride 1, exactly the 6 x 4 regions
      last_stride: 1
      word_width: 64
      hidden: 128
      width: 256
      pose_channels: 8
    train: {batch_size: 64}
    optimizer: {name: adamw, lr: 2.0e-3, weight_decay: 0.05, decay_vectors: false, lr_factors: {backbone: 0.25, stem: 0.25}}
    stages:
      frozen: {epochs: 2}
      main: {epochs: 10, schedule: {name: cosine, warmup: 0.5, every: step}}
