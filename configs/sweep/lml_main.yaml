summary: "The large-margin paper's main tables: both backbones on three vehicle datasets, with and without KER"
settings: {rerank: {name: ker, metric: cosine}}
grid:
  dataset: [veri776, vehicleid, {name: veri_wild, protocol: one_shot}]
  seed: [0, 1, 2]
rows:
  ResNet-50: {model: resnet50_lml}
  OSNet: {model: osnet_lml}
