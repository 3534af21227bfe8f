summary: "GLE's three loss weights, each varied alone around the paper's 0.6, 0.6 and 0.2"
settings: {model: gle}
grid:
  dataset: [sysu]
  seed: [0, 1, 2]
rows: # the values other than the paper's are our choice
  GLE: {}
  identity share 0.2: {model.id_share: 0.2}
  identity share 0.4: {model.id_share: 0.4}
  identity share 0.8: {model.id_share: 0.8}
  triplet share 0.2: {model.triplet_share: 0.2}
  triplet share 0.4: {model.triplet_share: 0.4}
  triplet share 0.8: {model.triplet_share: 0.8}
  GFL weight 0: {losses.gfl.weight: 0}
  GFL weight 0.1: {losses.gfl.weight: 0.1}
  GFL weight 0.4: {losses.gfl.weight: 0.4}
  GFL weight 0.8: {losses.gfl.weight: 0.8}
