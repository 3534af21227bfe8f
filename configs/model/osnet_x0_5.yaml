summary: "OSNet at 0.5 of the width, 0.6 M parameters"
extends: osnet_x1_0
model: {name: osnet_x0_5}
train: {batch_size: 128}
optimizer: {lr: 3.0e-3}
stages: # 180 epochs with a milestone every 80, including the 10 frozen epochs
  main: {epochs: 170, schedule: {milestones: [70, 150]}}

presets:
  small:
    train: {batch_size: 64}
