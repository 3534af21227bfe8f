# Give dataset.root= the table that simulated_infrared.py writes.
settings: {dataset: table, dataset.holdout: 375, preset: small, train.epochs: 5}
grid: {seed: [0, 1, 2]}
rows:
  deen: {model: deen}
  gle: {model: gle}
baseline: deen
