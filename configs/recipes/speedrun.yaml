# The best accuracy on CIFAR-10 that we have found within 0.3 PFLOP. docs/speedrun.md says how it was chosen.
#   mpirun -np 2 build/vit_train --config configs/recipes/speedrun.yaml

model:
  stem_channels: [32, 96, 160]
  stem_init: identity
  patch_size: 8
  hidden_size: 160
  num_hidden_layers: 6
  num_attention_heads: 5
  intermediate_size: 320
  initializer_range: 0.04

parallel:
  num_microbatches: 8  # so that a CPU's cache holds more of the stem's activations

data:
  augment: [crop, flip, erase]
  crop_padding: 3
  mean: [0.491, 0.482, 0.447]
  std: [0.247, 0.243, 0.262]

train:
  batch_size: 400
  epochs: 25
  label_smoothing: 0.1

optimizer:
  name: muon
  muon_convolutions: true
  lr: 1.2e-2
  momentum: 0.9
  betas: [0.9, 0.99]
  weight_decay: 0.2

schedule:
  name: linear
  warmup_epochs: 1
