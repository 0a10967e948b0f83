# Teaches SmolLM2-135M-Instruct the answers in your conversations, with LoRA. docs/chat.md shows how to prepare both.
#   build/vit_train --config configs/recipes/chat.yaml
model:
  init_from: models/SmolLM2-135M-Instruct

lora:
  r: 16

data:
  path: data/chats
  sequence_length: 256
  val_fraction: 0.05

train:
  batch_size: 2
  epochs: 1
  grad_clip: 1.0
  sample_prompts: 2
  sample_tokens: 24

optimizer:
  lr: 1.0e-3

schedule:
  name: linear
  warmup_steps: 3
