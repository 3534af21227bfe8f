summary: "Vehicles: ResNet-50, then a stage of the SVM large-margin loss on invaders and defectors"
extends: osnet_lml
model: {name: resnet50_lml, backbone: resnet50.tv_in1k, image_size: [256, 128]}
stages:
  main: {optimizer: {lr: 3.5e-4}, schedule: {warmup: 10}} # our choice, from Bag of Tricks

presets:
  small:
    model: {backbone: resnet18.tv_in1k, last_stride: 2}
    stages:
      main: {optimizer: {lr: 1.0e-3, lr_factors: {losses: 3}}, schedule: {warmup: 3}}
