# GPT-2 124M from scratch on 10 billion tokens, with GPT-3 Small's optimizer settings. It is meant for eight GPUs.
#   mpirun -np 8 build/vit_train --config configs/recipes/gpt2_124m.yaml --set data.path=FOLDER

precision: bf16

model:
  type: gpt2
  vocab_size: 50257
  hidden_size: 768
  num_hidden_layers: 12
  num_attention_heads: 12
  intermediate_size: 3072
  max_position_embeddings: 1024
  hidden_dropout_prob: 0.0
  attention_probs_dropout_prob: 0.0

parallel:
  num_microbatches: 4

data:
  path: data/fineweb10B

train:
  batch_size: 512  # half a million tokens
  steps: 19000
  eval_every_steps: 1000
  grad_clip: 1.0

optimizer:
  lr: 6.0e-4
  betas: [0.9, 0.95]
  weight_decay: 0.1

schedule:
  name: cosine
  warmup_steps: 700
  min_lr: 6.0e-5
