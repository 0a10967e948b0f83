seed: 1234
device: auto
precision: fp32

model:
  type: vit
  preset: null
  image_size: 4
  patch_size: 2
  hidden_size: 4
  num_hidden_layers: 1
  num_attention_heads: 1
  intermediate_size: 4
  num_labels: 2
  hidden_act: gelu
  layer_norm_eps: 1.0e-12
  initializer_range: 0.5
  hidden_dropout_prob: 0.0
  attention_probs_dropout_prob: 0.0
  stem_channels: []
  stem_init: random
  drop_path_rate: 0.0
  vocab_size: null
  max_position_embeddings: 1024
  tie_word_embeddings: null
  layerscale_value: 1.0
  embedding_dropout_prob: null
  num_key_value_heads: null
  head_dim: null
  rope_theta: 10000.0
  rope_factor: 1.0
  rope_low_freq_factor: 1.0
  rope_high_freq_factor: 4.0
  rope_original_max_position_embeddings: 8192
  attention_bias: false
  mlp_bias: false
  pad_token_id: null
  init_from: null
  freeze_layers: 0

parallel:
  tp_mode: 1d
  tp_size: 1
  tp_depth: null
  tp_grid: null
  sequence_parallel: false
  pp_size: 1
  num_microbatches: 1
  pp_schedule: 1f1b
  virtual_pp_size: 1
  sharding_size: 1
  sharding_stage: 1
  sep_size: 1
  sep_mode: all_to_all
  dp_size: null
  topo_order: pp_first
  conv_strategy: auto
  recompute: false
  keep_gathered: none
  num_slices: null
  reduce_activations_in_fp32: false
  reduce_gradients_in_fp32: true
  machine: null
  timeout_seconds: 1800.0

data:
  source: files
  path: "pictures"
  shuffle: true
  augment: [crop, flip]
  mean: [0.0, 0.0, 0.0]
  std: [1.0, 1.0, 1.0]
  drop_last: true
  resample: bilinear
  threads: null
  max_train_images: null
  max_test_images: null
  crop_padding: 4
  rand_augment_ops: 2
  rand_augment_magnitude: 9.0
  erase_prob: 0.25
  mixup_alpha: 0.8
  cutmix_alpha: 1.0
  sequence_length: null
  val_fraction: 0.1
  eval_split: test
  crop_pct: 1.0
  crop_mode: squash
  crop_scale: [0.08, 1.0]
  jpeg_draft: false
  skip_broken_images: false
  skipped_images: []
  folder_version: 2

train:
  batch_size: 2
  epochs: 10
  steps: null
  max_steps: 2
  eval_every_steps: null
  eval_every_epochs: 1
  metric_for_best_model: null
  early_stopping_patience: null
  class_weights: null
  grad_clip: null
  label_smoothing: 0.0
  weight_average: null

optimizer:
  name: adamw
  lr: 0.001
  betas: [0.9, 0.999]
  eps: 1.0e-08
  momentum: 0.0
  muon_convolutions: false
  weight_decay: 0.0
  layer_decay: null
  head_lr: null

schedule:
  name: multistep
  milestones: [30, 60, 90]
  gamma: 0.1
  warmup_epochs: 0.0
  warmup_steps: null
  decay_steps: null
  min_lr: 0.0

checkpoint:
  every_steps: null
  every_epochs: 1
  every_minutes: 10.0
  keep: 2
  buffer_mib: 1024

cuda:
  graphs: true
  cudnn: true

output:
  dir: "classifier"
