# Continues training a published Llama, such as HuggingFaceTB/SmolLM2-135M, on your own tokens.
# docs/language_models.md shows how to fetch the model and how to tokenize text with its tokenizer.
#   mpirun -np 2 build/vit_train --config configs/recipes/llama_continue.yaml

model:
  type: llama
  init_from: models/SmolLM2-135M

parallel:
  num_microbatches: 4

data:
  path: data/my_tokens
  sequence_length: 512

train:
  batch_size: 16
  steps: 200
  eval_every_steps: 50
  grad_clip: 1.0

optimizer:
  lr: 1.0e-4
  betas: [0.9, 0.95]
  weight_decay: 0.01

schedule:
  name: linear
  warmup_steps: 20
