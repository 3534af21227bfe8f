summary: "Dual-Path: text to image, by two CNNs with one classifier"
task: text
model: {name: dual_path, backbone: resnet50.tv_in1k, image_size: [224, 224]}
augment:
  zoom: {smallest: 0.8}
  flip: {}
train: {batch_size: 64} # 32 images and their captions
test: {flip: true}
sampler: {name: pairs, epoch: images}
# The authors' per-tensor learning rates, condensed. Vectors from model.word_vectors train at 0.01 of lr.
optimizer: {name: sgd, lr: 0.01, nesterov: true, weight_decay: 1.0e-4, lr_factors: {losses: 0.1, backbone: 0.2}}
losses:
  # Ranking, image and caption weights are the paper's 1:1:1. The authors' code has caption_weight 0.5 in stage two.
  instance: {name: instance, input: dropped, caption_weight: 1.0}
stages:
  frozen: {epochs: 150, freeze: [backbone]}
  main:
    epochs: 60
    schedule: {name: step, milestones: [40]}
    losses: {ranking: {name: ranking, margin: 1.0, negatives: random}}

presets:
  small:
    model:
      backbone: resnet18.tv_in1k
      image_size: [128, 64]
      width: 256
      word_width: 64
      text_width: 32
      text_depth: [1, 1, 1]
      max_words: 40
      dropout: 0.2
    optimizer: {name: adamw, lr: 2.0e-3, weight_decay: 0.05, decay_vectors: false, lr_factors: {backbone: 0.25}}
    stages:
      frozen: {epochs: 2}
      main: {epochs: 10, schedule: {name: cosine, warmup: 0.5, every: step}}
