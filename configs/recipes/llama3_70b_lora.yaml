# Llama 3 70B on conversations, with LoRA, on eight GPUs of 80 GB. The sizes stand here so that `plan` needs no weights.
#   build/vit_train plan --config configs/recipes/llama3_70b_lora.yaml --ranks 8
#   mpirun -np 8 build/vit_train --config configs/recipes/llama3_70b_lora.yaml --set model.init_from=FOLDER
precision: bf16

model:
  type: llama
  vocab_size: 128256
  hidden_size: 8192
  num_hidden_layers: 80
  num_attention_heads: 64
  num_key_value_heads: 8
  intermediate_size: 28672
  max_position_embeddings: 8192

lora:
  r: 16

parallel:
  machine: h100
  sharding_size: 8
  sharding_stage: 3
  num_microbatches: 4
  recompute: true

data:
  path: data/chats
  sequence_length: 4096
  val_fraction: 0.02
  isolate_documents: true

train:
  batch_size: 32
  epochs: 2
  grad_clip: 1.0

optimizer:
  lr: 2.0e-4

schedule:
  name: cosine
  warmup_steps: 10

output:
  dtype: bf16
