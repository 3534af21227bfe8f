summary: "The ViT-B/16 baseline of TransReID"
# The original ViT-B/16 weights. At this learning rate, timm's augreg2 weights collapse every feature to one point.
model: {name: vit, backbone: vit_base_patch16_224.orig_in21k_ft_in1k, image_size: [256, 128]}
augment:
  flip: {}
  crop: {padding: 10}
  erase: {fill: noise, area: [0.02, 0.3333]}
sampler: {name: identity, instances: 4}
optimizer: {name: sgd, lr: 0.008, weight_decay: 1.0e-4, bias_lr_factor: 2}
schedule: {name: cosine, warmup: 5, floor: 0.002, first_epoch: 1, shared_minimum: true}
losses:
  id: {name: cross_entropy, input: neck}
  triplet: {name: triplet, input: features, margin: null}
stages:
  main: {epochs: 120}

datasets:
  vehicleid: {optimizer: {lr: 0.04}, train: {batch_size: 224}}

presets:
  small:
    # On held-out identities, DINO's ImageNet weights scored 10 points of mAP above the supervised ones.
    model: {backbone: vit_small_patch16_224.dino, image_size: [128, 64]}
    augment: {crop: {padding: 5}}
    optimizer: {name: adamw, lr: 2.0e-4, weight_decay: 0.05, decay_vectors: false, lr_factors: {losses: 15}}
    schedule: {warmup: 1, every: step, shared_minimum: false}
    losses: {id: {smoothing: 0.1}}
    stages: {main: {epochs: 14}}
    datasets:
      demo: {stages: {main: {epochs: 4}}} # a first command of under five minutes on two cores without bf16
