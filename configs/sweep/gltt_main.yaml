summary: "GLTT's main table: against its one-token baseline and TransReID, on three person datasets"
grid:
  dataset: [market1501, msmt17, cuhk03] # the paper's fourth, dukemtmc, has been withdrawn
  seed: [0, 1, 2]
rows:
  baseline: {model: gltt, model.tokens: 1, model.ltt: false, losses.ctr: false}
  TransReID: {model: transreid}
  GLTT: {model: gltt}
