# shakespeare.yaml with a mixture of experts: each token uses 2 of 8, which together are as wide as that recipe's MLP.
#   build/vit_train --config configs/recipes/shakespeare_experts.yaml --set data.path=shakespeare.txt
model:
  type: mixtral
  vocab_size: 256  # one token for each byte
  hidden_size: 128
  num_hidden_layers: 4
  num_attention_heads: 4
  intermediate_size: 160
  num_experts: 8
  num_experts_per_tok: 2
  router_aux_loss_coef: 0.02
  rope_theta: 10000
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
