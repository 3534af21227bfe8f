summary: "Bag of Tricks: ResNet-50 with a BNNeck, the field's usual baseline"
model: {name: bot, backbone: resnet50.tv_in1k, image_size: [256, 128]}
augment:
  flip: {}
  crop: {padding: 10}
  erase: {}
sampler: {name: identity, instances: 4}
optimizer: {name: adam, lr: 3.5e-4, weight_decay: 5.0e-4}
schedule: {name: step, warmup: 10, milestones: [40, 70]}
losses:
  id: {name: cross_entropy, input: neck, smoothing: 0.1}
  triplet: {name: triplet, input: features, margin: 0.3}
  center: {name: center, input: features, weight: 5.0e-4}
stages:
  main: {epochs: 120}

presets:
  small:
    model: {backbone: resnet18.tv_in1k, image_size: [128, 64]}
    # At this learning rate, full erasing with a short warm-up lets the triplet loss shrink all features to a point.
    augment: {crop: {padding: 5}, erase: {area: [0.02, 0.2]}}
    sampler: {spread: true}
    optimizer: {name: adamw, lr: 1.0e-3, weight_decay: 0.05, decay_vectors: false, lr_factors: {losses: 3}}
    schedule: {name: cosine, warmup: 3.25, every: step}
    losses: {triplet: {margin: null}, center: false}
    stages: {main: {epochs: 14}}
