# For long sequences. The tokens are split twice: by ring attention, and by sequence parallelism in 1D.
#   mpirun -np 4 build/vit_train --config configs/sequence.yaml

parallel:
  tp_size: 2
  sequence_parallel: true
  sep_size: 2
  sep_mode: ring_attn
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
