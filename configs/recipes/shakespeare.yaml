# A small Llama on the bytes of a text file, with the sizes and the 1,536,000 tokens of nanoGPT's run on a CPU.
#   build/vit_train --config configs/recipes/shakespeare.yaml --set data.path=shakespeare.txt

model:
  type: llama
  vocab_size: 256  # one token for each byte
  hidden_size: 128
  num_hidden_layers: 4
  num_attention_heads: 4
  intermediate_size: 320
  max_position_embeddings: 64
  tie_word_embeddings: true

data:
  path: data/shakespeare.txt

train:
  batch_size: 12
  steps: 2000
  eval_every_steps: 500
  grad_clip: 1.0

optimizer:
  lr: 2.0e-3
  betas: [0.9, 0.99]
  weight_decay: 0.1

schedule:
  name: cosine
  warmup_steps: 100
  min_lr: 1.0e-4
