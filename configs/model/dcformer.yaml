summary: "DC-Former: ViT-B/16 with two class tokens that are pushed apart"
# The authors split a batch of 256 at lr 0.032 over four GPUs. A batch of 64 at 0.008 mines the same triplets.
extends: gltt
model:
  name: dcformer
  backbone: vit_base_patch16_224.orig_in21k_ft_in1k
  image_size: [384, 128]
  stride: 12
  tokens: 2

presets:
  small:
    model: {token_init: noise}
