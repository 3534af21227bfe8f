summary: "GLTT's ablations: its three parts, the fusion of attention, the number of tokens, and the blocks"
settings: {model: gltt}
grid:
  dataset: [msmt17]
  seed: [0, 1, 2]
rows:
  baseline: {model.tokens: 1, model.ltt: false, losses.ctr: false}
  GTT: {model.ltt: false, losses.ctr: false}
  GTT + LTT: {losses.ctr: false}
  GLTT: {}
  mean of attention: {model.fuse: avg}
  maximum of attention: {model.fuse: max}
  1 token: {model.tokens: 1}
  2 tokens: {model.tokens: 2}
  4 tokens: {model.tokens: 4}
  5 tokens: {model.tokens: 5}
  block 11 alone: {model.layers: last}
  blocks 1 to 10: {model.layers: all_but_last}
