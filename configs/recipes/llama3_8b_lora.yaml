# Llama 3 8B on conversations, with LoRA, on eight GPUs of 80 GB. The sizes stand here so that `plan` needs no weights.
#   build/vit_train plan --config configs/recipes/llama3_8b_lora.yaml --ranks 8
#   mpirun -np 8 build/vit_train --config configs/recipes/llama3_8b_lora.yaml --set model.init_from=FOLDER
precision: bf16

model:
  type: llama
  vocab_size: 128256
  hidden_size: 4096
  num_hidden_layers: 32
  num_attention_heads: 32
  num_key_value_heads: 8
  intermediate_size: 14336
  max_position_embeddings: 8192

lora:
  r: 16

parallel:
  machine: h100
  num_microbatches: 4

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
