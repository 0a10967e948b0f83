# A tiny Llama in 1D x an interleaved pipeline x two data-parallel replicas under ZeRO stage 2, with recompute, in fp16.
# ZeRO has the outermost axis, so on several hosts its traffic takes the slowest links.
#   mpirun -np 8 build/vit_train --config configs/llama_sharding_first.yaml

precision: fp16

model:
  type: llama
  vocab_size: 257
  hidden_size: 64
  num_hidden_layers: 4
  num_attention_heads: 4
  num_key_value_heads: 2
  intermediate_size: 172
  max_position_embeddings: 32
  tie_word_embeddings: true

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
  source: generated

train:
  batch_size: 16
  steps: 200
  grad_clip: 1.0

optimizer:
  lr: 3.0e-3
  betas: [0.9, 0.95]
  weight_decay: 0.1

schedule:
  name: cosine
  warmup_steps: 5
  min_lr: 3.0e-4
