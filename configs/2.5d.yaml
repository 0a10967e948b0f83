# 2.5D: two 2 x 2 grids, each of which takes half of the batch.
#   mpirun -np 8 build/vit_train --config configs/2.5d.yaml

parallel:
  tp_mode: 2.5d
  tp_size: 8
  tp_depth: 2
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
