summary: "GLE: visible-infrared, with global circular convolutions and a transformer branch"
# DEEN supplies what the paper omits: grayscale, crop, weight decay, the backbone's lower rate, RegDB's short trunk.
extends: deen
model: {name: gle, backbone: resnet50.tv_in1k, image_size: [384, 144], mfa: true}
schedule: {milestones: [20, 80, 120], gamma: [0.1, 0.1, 0.5]}
losses:
  cpm: false
  orthogonal: false
  # On unit vectors GFL has almost no gradient. The mean over rows is our choice; the paper sums.
  gfl: {name: gfl, input: features, weight: 0.2, normalize: false, reduction: mean}
stages:
  main: {epochs: 150}

presets:
  small:
    losses: {gfl: {weight: 0.004}} # scaled by 0.02, as DEEN's preset scales the other losses on raw distances
