summary: "DEEN: visible-infrared, with two generated branches of embeddings"
task: infrared
model: {name: deen, backbone: resnet50.tv_in1k, image_size: [384, 144]}
augment:
  greyscale: {}
  crop: {padding: 10}
  flip: {}
  erase: {}
train: {batch_size: 48}
test: {flip: true, metric: dot}
sampler: {name: cross_modal, instances: 4}
optimizer: {name: sgd, lr: 0.01, weight_decay: 5.0e-4, nesterov: true, lr_factors: {neck: 10, losses: 10}}
# The authors' code has a third drop, at 120, which it never reaches.
schedule: {name: step, warmup: 9, warmup_from: 0.1, milestones: [20, 80]}
losses:
  id: {name: cross_entropy, input: neck, shared: true}
  triplet: {name: triplet, input: features, margin: 0.3}
  cpm: {name: cpm, input: features, weight: 0.8}
  orthogonal: {name: orthogonal, input: features, weight: 0.01}
stages:
  main: {epochs: 151} # the authors' loop runs from epoch 0 to 150 inclusive

datasets:
  sysu: {augment: {erase: {area: [0.2, 0.8]}}}
  regdb: {model: {short_trunk: true}}

presets:
  small:
    model: {backbone: resnet18.tv_in1k, image_size: [128, 64], last_stride: 2}
    augment: {crop: {padding: 5}, erase: {area: [0.02, 0.2]}}
    sampler: {instances: 2}
    optimizer: {name: adamw, lr: 5.0e-4, weight_decay: 0.05, decay_vectors: false, lr_factors: {losses: 6}}
    schedule: {name: cosine, warmup: 1, every: step}
    # With Adam, the distance losses at their full weights shrink all features to a point.
    losses: {id: {smoothing: 0.1}, triplet: {margin: null, weight: 0.02}, cpm: {weight: 0.016}, orthogonal: {weight: 2.0e-4}}
    stages: {main: {epochs: 10}}
