# speedrun.yaml with a larger model, more epochs and stronger augmentation, for a GPU. It aims at 96% on CIFAR-10.
# It has not been run, so none of its values is tuned.
#   build/vit_train --config configs/recipes/speedrun_long.yaml --set precision=bf16

model:
  stem_channels: [64, 256]
  stem_init: identity
  patch_size: 4
  hidden_size: 384
  num_hidden_layers: 8
  num_attention_heads: 6
  intermediate_size: 1024
  drop_path_rate: 0.1

data:
  augment: [crop, flip, rand_augment, erase, mixup, cutmix]
  mean: [0.491, 0.482, 0.447]
  std: [0.247, 0.243, 0.262]

train:
  batch_size: 1000
  epochs: 300
  label_smoothing: 0.1

optimizer:
  name: muon
  muon_convolutions: true
  lr: 5.0e-3
  momentum: 0.9
  betas: [0.9, 0.99]
  weight_decay: 0.1

schedule:
  name: linear
  warmup_epochs: 5
