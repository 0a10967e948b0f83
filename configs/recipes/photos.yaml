# Fine-tunes a pretrained ViT or DINOv2 on a folder of your own photos. docs/photos.md walks through it.
#   build/vit_train --config configs/recipes/photos.yaml --set model.init_from=dinov2-small --set data.path=photos

model:
  init_from: dinov2-small

data:
  path: photos
  augment: [random_resized_crop, flip]
  crop_scale: [0.35, 1.0]
  drop_last: false
  jpeg_draft: true

train:
  batch_size: 16
  epochs: 10
  grad_clip: 1.0
  metric_for_best_model: loss
  early_stopping_patience: 3

optimizer:
  lr: 3.0e-5
  head_lr: 1.0e-3
  layer_decay: 0.8
  weight_decay: 0.05

schedule:
  name: cosine
  warmup_epochs: 1
