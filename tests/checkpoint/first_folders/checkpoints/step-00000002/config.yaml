seed: 1234
device: auto
precision: fp32

model:
  type: vit
  image_size: 9
  patch_size: 3
  hidden_size: 12
  num_hidden_layers: 2
  num_attention_heads: 3
  intermediate_size: 19
  num_labels: 2
  hidden_act: gelu
  layer_norm_eps: 0.001
  initializer_range: 0.02
  hidden_dropout_prob: 0.0
  attention_probs_dropout_prob: 0.0
  stem_channels: []
  drop_path_rate: 0.0
  vocab_size: null
  max_position_embeddings: 1024
  tie_word_embeddings: null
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
  init_from: "base"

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
  path: "data"
  shuffle: true
  augment: [crop, flip]
  mean: [0.5, 0.5, 0.5]
  std: [0.5, 0.5, 0.5]
  drop_last: true
  resample: bilinear
  threads: null
  max_train_images: null
  max_test_images: null
  rand_augment_ops: 2
  rand_augment_magnitude: 9.0
  erase_prob: 0.25
  mixup_alpha: 0.8
  cutmix_alpha: 1.0
  sequence_length: null
  val_fraction: 0.1

train:
  batch_size: 4
  epochs: 5
  steps: null
  max_steps: 2
  eval_every_steps: null
  grad_clip: null
  label_smoothing: 0.0
  weight_average: null

optimizer:
  name: adamw
  lr: 0.001
  betas: [0.9, 0.999]
  eps: 1.0e-08
  momentum: 0.0
  weight_decay: 0.0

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
  every_minutes: 10.0
  keep: 2
  buffer_mib: 1024

cuda:
  graphs: true
  cudnn: true

output:
  dir: "run"
