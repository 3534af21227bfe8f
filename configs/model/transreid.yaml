summary: "TransReID: ViT-B/16 with overlapping patches, a camera embedding and jigsaw local features"
extends: vit
model:
  name: transreid
  backbone: vit_base_patch16_224.orig_in21k_ft_in1k
  image_size: [256, 128]
  stride: 12

datasets:
  veri776: {model: {shift: 8}, optimizer: {lr: 0.01}}
  vehicleid: {model: {shift: 8}, optimizer: {lr: 0.045}, train: {batch_size: 256}}
  veri_wild: {model: {shift: 8}}

presets:
  small:
    model: {stride: 16}
