summary: "The three text methods' ablations. GALM needs dataset.keypoints=FILE"
grid:
  dataset: [cuhk_pedes]
  seed: [0, 1, 2]
rows: # `reidzoo report baseline=` compares the rows with another method
  GALM global: {model: galm, model.uni_local: false, model.bi_local: false}
  GALM global + uni-local: {model: galm, model.bi_local: false}
  GALM: {model: galm}
  GALM with soft attention: {model: galm, model.hard_attention: false}
  GALM without pose input: {model: galm, model.pose_input: false}
  GALM without the part loss: {model: galm, losses.part: false}
  GNA-RNN: {model: gna_rnn}
  GNA-RNN without pre-training: {model: gna_rnn, stages.identities: false}
  GNA-RNN without gates: {model: gna_rnn, model.gates: false}
  GNA-RNN without attention: {model: gna_rnn, model.attention: false}
  Dual-Path: {model: dual_path}
  Dual-Path without position shift: {model: dual_path, model.position_shift: false}
  Dual-Path without the ranking loss: {model: dual_path, losses.ranking: false}
  Dual-Path without the instance loss: {model: dual_path, losses.instance: false, stages.frozen: false}
