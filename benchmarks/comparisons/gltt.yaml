settings: {dataset: market1501, preset: small, train.epochs: 3}
grid: {seed: [0, 1, 2]}
rows:
  vit with cameras: {model: vit, model.sie: true}
  gltt: {model: gltt}
baseline: vit with cameras
