# 3D: weights and activations are both split over a 2 x 2 x 2 cube.
#   mpirun -np 8 build/vit_train --config configs/3d.yaml

parallel:
  tp_mode: 3d
  tp_size: 8
  num_microbatches: 4

data:
  mean: [0.491, 0.482, 0.447]
  std: [0.247, 0.243, 0.262]

train:
  grad_clip: 1.0
  label_smoothing: 0.1

optimizer:
  name: adamw
  lr: 1.0e-3
  betas: [0.9, 0.99]
  weight_decay: 0.05

schedule:
  name: cosine
  warmup_epochs: 1
