summary: "OSNet, 2.2 M parameters"
model: {name: osnet_x1_0}
augment:
  flip: {}
sampler: {name: random}
optimizer: {name: amsgrad, lr: 1.5e-3, weight_decay: 5.0e-4, keep_state: true}
losses:
  id: {name: cross_entropy, input: embedding, smoothing: 0.1, bias: true, init_std: 0.01}
stages: # torchreid's 150 epochs and its milestones, every 60 epochs, include the 10 frozen epochs
  classifier: {epochs: 10, freeze: [backbone, head], only_if_pretrained: true}
  main: {epochs: 140, schedule: {name: step, milestones: [50, 110]}}

presets:
  small:
    model: {image_size: [128, 64], pretrained: false}
    augment: {crop: {padding: 5}}
    optimizer: {name: adamw, lr: 5.0e-3, weight_decay: 0.05, decay_vectors: false}
    stages:
      classifier: {epochs: 1}
      main: {epochs: 19, schedule: {name: cosine, warmup: 1, every: step}}
