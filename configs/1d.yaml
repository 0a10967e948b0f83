# 1D: of each pair of matmuls, the first splits its weight by columns and the second by rows.
#   mpirun -np 2 build/vit_train --config configs/1d.yaml

parallel:
  tp_mode: 1d
  tp_size: 2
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
