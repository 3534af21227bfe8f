summary: "GLE's ablation: FDE, GFL and GFA"
settings: {model: gle}
grid:
  dataset: [sysu]
  seed: [0, 1, 2]
rows:
  baseline: {model.fde: false, model.gfa: false, losses.gfl: false}
  FDE: {model.gfa: false, losses.gfl: false}
  FDE + GFL: {model.gfa: false}
  FDE + GFA: {losses.gfl: false}
  GLE: {}
