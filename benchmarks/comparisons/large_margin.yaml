# Few training identities, so that stage one comes near convergence, as it has in the paper when stage two starts.
settings: {model: osnet_lml, model.image_size: [128, 64], dataset: market1501, dataset.holdout: 500, preset: small, train.epochs: 13}
grid: {seed: [0, 1, 2]}
rows:
  stage one as long: {stages.margin: false}
  two stages: {}
baseline: stage one as long
