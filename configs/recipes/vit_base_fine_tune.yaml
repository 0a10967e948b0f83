# Fine-tunes a pretrained ViT-B/16 for one epoch. The model's folder gives its sizes and its preprocessing.
#   build/vit_train --config configs/recipes/vit_base_fine_tune.yaml --set model.init_from=vit-base-patch16-224
# docs/pretrained.md has the download command, and docs/recipes.md a measured run.

model:
  init_from: vit-base-patch16-224

data:
  augment: [flip]
  eval_split: val

train:
  batch_size: 16
  epochs: 1
  grad_clip: 1.0

optimizer:
  lr: 1.0e-4
  head_lr: 3.0e-3  # a new classifier starts from zero
  layer_decay: 0.85
  weight_decay: 0.05

schedule:
  name: cosine
  warmup_epochs: 0.1
