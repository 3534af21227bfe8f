summary: "Vehicles: OSNet, then a stage of the SVM large-margin loss on invaders and defectors"
task: vehicle
model: {name: osnet_lml, backbone: osnet_x1_0, image_size: [256, 128]}
augment:
  flip: {}
  erase: {}
optimizer: {name: adam, lr: 1.5e-3, weight_decay: 5.0e-4} # the decay is our choice
losses:
  id: {name: cross_entropy, smoothing: 0.1} # the smoothing is our choice
stages: # the paper gives 110 epochs in all; the split is our choice
  main:
    epochs: 100
    sampler: {name: identity, instances: 4}
    schedule: {name: step, milestones: [80]}
    losses: {triplet: {name: triplet, margin: 0.3}}
  margin:
    epochs: 10
    sampler: {name: ids, invader_fraction: 0.5} # our choice: few identities have invaders
    optimizer: {lr: 1.0e-5}
    freeze_statistics: true # our choice: half of each batch is one identity
    losses: {lml: {name: large_margin, weight: 0.5}}

presets:
  small:
    model: {backbone: osnet_x0_5, image_size: [96, 96], pretrained: null} # null downloads nothing for an OSNet
    augment: {erase: {area: [0.02, 0.2]}, crop: {padding: 6}}
    optimizer: {name: adamw, lr: 5.0e-3, weight_decay: 0.05, decay_vectors: false}
    stages:
      main:
        epochs: 12
        sampler: {spread: true}
        schedule: {name: cosine, warmup: 2, every: step}
        losses: {triplet: {margin: null}}
      margin: {epochs: 1, optimizer: {lr: 1.0e-5}}
