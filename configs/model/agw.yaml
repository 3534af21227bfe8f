summary: "AGW: the visible-infrared baseline, with non-local blocks and a weighted triplet loss"
task: infrared
model: {name: agw, backbone: resnet50.tv_in1k, image_size: [288, 144]}
augment:
  crop: {padding: 10}
  flip: {}
sampler: {name: cross_modal, instances: 4}
optimizer: {name: sgd, lr: 0.01, weight_decay: 5.0e-4, nesterov: true, lr_factors: {neck: 10, losses: 10}}
schedule: {name: step, warmup: 9, warmup_from: 0.1, milestones: [20, 50]}
losses:
  id: {name: cross_entropy, input: neck}
  triplet: {name: triplet, input: features, mining: weighted, margin: null, leak: 1.0e-6, positive_leak: 1.0e-6}
stages:
  main: {epochs: 81} # the authors' loop runs from epoch 0 to 80 inclusive

presets:
  small:
    model: {backbone: resnet18.tv_in1k, image_size: [128, 64], last_stride: 2}
    augment: {crop: {padding: 5}}
    train: {batch_size: 48}
    sampler: {instances: 2}
    optimizer: {name: adamw, lr: 5.0e-4, weight_decay: 0.05, decay_vectors: false, lr_factors: {losses: 6}}
    schedule: {name: cosine, warmup: 1, every: step}
    losses: {id: {smoothing: 0.1}, triplet: {leak: 0, positive_leak: 0, weight: 0.1}}
    stages: {main: {epochs: 10}}
