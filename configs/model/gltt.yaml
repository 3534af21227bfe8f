summary: "GLTT: several class tokens, each with a global and a local feature (our reconstruction)"
extends: vit # the paper gives no optimizer, sampler or schedule, so these follow DC-Former
model:
  name: gltt
  backbone: vit_base_patch16_224.orig_in21k_ft_in1k
  image_size: [256, 128]
  stride: 12
  tokens: 3
  token_noise: 0.2 # our choice: the RMS of the pretrained token with its position. At 0.02 the tokens never diverge
  keep: 0.25 # our choice
augment:
  greyscale: {probability: 1.0, area: [0.02, 0.4]}
losses:
  ctr: {name: ctr, input: class_tokens, weight: 1.0} # the weight is DC-Former's
stages:
  main: {epochs: 180}

presets:
  small:
    model: {stride: 16, token_noise: 0.5}
    augment: {greyscale: {probability: 0.1, area: null}}
