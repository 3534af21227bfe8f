# Give dataset.root= the table that captioned_market.py writes.
settings: {model: galm, model.pose: template, dataset: table, preset: small, train.epochs: 5}
grid: {seed: [0, 1, 2]}
rows:
  global branch: {model.uni_local: false, model.bi_local: false}
  galm: {}
baseline: global branch
