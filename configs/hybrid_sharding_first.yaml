# 1D x an interleaved pipeline x ZeRO stage 2, with recompute, in fp16.
# ZeRO is the outermost axis, so on several hosts its collectives take the slowest links.
#   mpirun -np 8 build/vit_train --config configs/hybrid_sharding_first.yaml

precision: fp16

parallel:
  tp_size: 2
  pp_size: 2
  pp_schedule: interleaved
  virtual_pp_size: 2
  num_microbatches: 4
  sharding_size: 2
  sharding_stage: 2
  recompute: true
  topo_order: sharding_first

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
