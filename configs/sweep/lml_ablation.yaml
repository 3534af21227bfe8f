summary: "The large-margin paper's ablation on OSNet: the backbone, the head, the loss, the sampler and KER"
settings: {model: osnet_lml, rerank: {name: ker, metric: cosine}}
grid:
  dataset: [veri776, {name: vehicleid, size: small}]
  seed: [0, 1, 2]
rows: # the rows without a second stage train the first for as long
  baseline: {model.head: none, stages.margin: false, train.epochs: 110}
  baseline on ResNet-50: {model: resnet50_lml, model.head: none, stages.margin: false, train.epochs: 110}
  head: {stages.margin: false, train.epochs: 110}
  head + LML: {stages.margin.sampler.name: identity}
  head + LML + IDS: {}
  IDS over all identities equally: {stages.margin.sampler.invader_fraction: 0}
  the loss as printed: {losses.lml.literal: true}
