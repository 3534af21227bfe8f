summary: "The text survey's table: GNA-RNN, Dual-Path and GALM. GALM needs dataset.keypoints=FILE"
grid:
  dataset: [cuhk_pedes]
  seed: [0, 1, 2]
rows:
  GNA-RNN: {model: gna_rnn}
  Dual-Path: {model: dual_path}
  GALM: {model: galm}
