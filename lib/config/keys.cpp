#include "lib/config/keys.hpp"

#include "lib/config/schema.hpp"
#include "lib/mesh/conv_strategies.hpp"

namespace vit {
namespace {

using namespace values;

// These bounds are far above real use, and keep products of sizes within 64 bits.
constexpr Whole kSize{1, Index{1} << 20U};
constexpr Whole kPixels{1, 4096};
constexpr Whole kCount{1};
constexpr Real kNotNegative{.least = 0};
constexpr Real kPositive{.least = 0, .excludes_least = true};
constexpr Real kFraction{.least = 0, .most = 1, .excludes_most = true};
constexpr Real kShare{.least = 0, .most = 1, .excludes_least = true};

// `field` takes a Config, const or not, and returns a reference to the key's value in it.
template <class Field, class Type>
Key make_key(const char* name, Field field, const Type& type) {
  return {name, [=](Config& config, const Setting& setting) { field(config) = type.parse(setting); },
          [=](const Config& config) { return type.show(field(config)); }, schema(type)};
}

// A key is named as its field is.
#define KEY(field, ...) \
  make_key(             \
      #field, [](auto& config) -> auto& { return config.field; }, __VA_ARGS__)

Choice<std::string> conv_strategy_choice() {
  Choice<std::string> choice{{{"auto", "auto"}}};
  for (const ConvStrategy& strategy : conv_strategies()) choice.names.emplace_back(strategy.name, strategy.name);
  return choice;
}

Choice<std::string> mode_choice() {
  Choice<std::string> choice;
  for (const Mode& mode : modes()) {
    if (!mode.sequence_parallel) choice.names.emplace_back(mode.name, mode.name);
  }
  choice.names.emplace_back("auto", "auto");
  for (const char* spelling : {"2p5d", "2.5"}) choice.names.emplace_back(spelling, "2.5d");
  return choice;
}

// A number of layers, or `all`.
struct LayerCount {
  static constexpr Whole kNumber{0, 4096};

  static Index parse(const Setting& setting) {
    return word(setting, "a number of layers, or all") == "all" ? kAllLayers : kNumber.parse(setting);
  }
  static std::string show(Index value) { return value == kAllLayers ? "all" : Whole::show(value); }
};

std::string schema(const LayerCount& /*type*/) {
  return fmt::format(R"({{"anyOf": [{}, {{"enum": ["all"]}}]}})", values::schema(LayerCount::kNumber));
}

// `balanced`, or a list.
struct WeightList {
  static constexpr List<Real> kList{kPositive};

  static ClassWeights parse(const Setting& setting) {
    const std::string wanted = "balanced, or a list in brackets with a weight for each class";
    if (setting.form == Setting::Form::list) return {.listed = kList.parse(setting)};
    if (word(setting, wanted) != "balanced") refuse(setting, wanted);
    return {.balanced = true};
  }
  static std::string show(const ClassWeights& value) { return value.balanced ? "balanced" : kList.show(value.listed); }
};

std::string schema(const WeightList& /*type*/) {
  return fmt::format(R"({{"anyOf": [{{"enum": ["balanced"]}}, {}]}})", values::schema(WeightList::kList));
}

// A name as it stands, where a path would have its ~ expanded.
struct Verbatim {
  static std::string parse(const Setting& setting) {
    if (setting.form != Setting::Form::scalar) refuse(setting, "a name");
    return setting.items.at(0);
  }
  static std::string show(const std::string& value) { return Path::show(value); }
};

struct ModuleList {
  static ModuleNames parse(const Setting& setting) {
    if (setting.form == Setting::Form::scalar) return {setting.items, true};
    if (setting.items.empty()) refuse(setting, "a list with at least one name, or a regular expression");
    return {List<Verbatim>{}.parse(setting)};
  }
  static std::string show(const ModuleNames& value) {
    return value.is_regex ? Verbatim::show(value.names.at(0)) : List<Verbatim>{}.show(value.names);
  }
};

std::string schema(const ModuleList& /*type*/) {
  return fmt::format(R"({{"anyOf": [{}, {}]}})", values::schema(List<Verbatim>{}), values::schema(Verbatim{}));
}

struct TokenBits {
  static Index parse(const Setting& setting) {
    return Choice<Index>{{{"8", 8}, {"16", 16}, {"32", 32}, {"64", 64}}}.parse(setting);
  }
  static std::string show(Index value) { return Whole::show(value); }
};

std::string schema(const TokenBits& /*type*/) { return R"({"enum": [8, 16, 32, 64]})"; }

Optional<Choice<std::string>> optional_name(std::initializer_list<const char*> names) {
  Choice<std::string> choice;
  for (const char* name : names) choice.names.emplace_back(name, name);
  return {choice};
}

std::vector<Key>& all_keys() {
  static std::vector<Key> keys{
      KEY(seed, Whole{0, std::numeric_limits<Index>::max()}),
      KEY(device, Choice<Device>{{{"auto", Device::automatic}, {"cpu", Device::cpu}, {"cuda", Device::cuda}}}),
      KEY(precision, Choice<Precision>{{{"fp32", Precision::fp32},
                                        {"tf32", Precision::tf32},
                                        {"bf16", Precision::bf16},
                                        {"fp16", Precision::fp16}}}),

      KEY(model.type, Choice<std::string>{{{"vit", "vit"}}}),  // until the registry of models gives its list
      KEY(model.preset, optional_name({"tiny", "small", "base", "large", "huge"})),
      KEY(model.image_size, kPixels),
      KEY(model.patch_size, kPixels),
      KEY(model.hidden_size, kSize),
      KEY(model.num_hidden_layers, Whole{1, 4096}),
      KEY(model.num_attention_heads, kSize),
      KEY(model.intermediate_size, kSize),
      KEY(model.num_labels, kSize),
      KEY(model.hidden_act, Choice<Activation>{{{"gelu", Activation::gelu},
                                                {"gelu_pytorch_tanh", Activation::gelu_tanh},
                                                {"gelu_new", Activation::gelu_tanh},
                                                {"silu", Activation::silu},
                                                {"gelu_python", Activation::gelu},
                                                {"gelu_fast", Activation::gelu_tanh},
                                                {"gelu_accurate", Activation::gelu_tanh},
                                                {"gelu_python_tanh", Activation::gelu_tanh},
                                                {"swish", Activation::silu}}}),
      KEY(model.layer_norm_eps, kPositive),
      KEY(model.initializer_range, kNotNegative),
      KEY(model.hidden_dropout_prob, kFraction),
      KEY(model.attention_probs_dropout_prob, kFraction),
      KEY(model.stem_channels, List<Whole>{kSize}),
      KEY(model.stem_init, Choice<StemInit>{{{"random", StemInit::random}, {"identity", StemInit::identity}}}),
      KEY(model.drop_path_rate, kFraction),
      KEY(model.vocab_size, Optional<Whole>{{1, Index{1} << 24U}}),
      KEY(model.max_position_embeddings, Whole{1, Index{1} << 24U}),
      KEY(model.tie_word_embeddings, Optional<Flag>{}),
      KEY(model.layerscale_value, Real{}),
      KEY(model.embedding_dropout_prob, Optional<Real>{kFraction}),
      KEY(model.num_key_value_heads, Optional<Whole>{kSize}),
      KEY(model.head_dim, Optional<Whole>{{1, 4096}}),
      KEY(model.rope_theta, kPositive),
      KEY(model.rope_type, Choice<std::string>{{{"llama3", "llama3"}, {"linear", "linear"}, {"yarn", "yarn"}}}),
      KEY(model.rope_factor, kPositive),
      KEY(model.rope_low_freq_factor, kPositive),
      KEY(model.rope_high_freq_factor, kPositive),
      KEY(model.rope_original_max_position_embeddings, kCount),
      KEY(model.rope_beta_fast, kPositive),
      KEY(model.rope_beta_slow, kPositive),
      KEY(model.rope_attention_factor, Optional<Real>{kPositive}),
      KEY(model.rope_truncate, Flag{}),
      KEY(model.sliding_window, Optional<Whole>{kCount}),
      KEY(model.full_attention_layers, List<Whole>{{0, 4095}}),
      KEY(model.num_experts, Whole{1, 4096}),
      KEY(model.num_experts_per_tok, Whole{1, 64}),
      KEY(model.moe_intermediate_size, Optional<Whole>{kSize}),
      KEY(model.norm_topk_prob, Flag{}),
      KEY(model.mlp_only_layers, List<Whole>{{0, 4095}}),
      KEY(model.router_aux_loss_coef, kNotNegative),
      KEY(model.attention_bias, Flag{}),
      KEY(model.mlp_bias, Flag{}),
      KEY(model.pad_token_id, Optional<Whole>{{0}}),
      KEY(model.init_from, Optional<Path>{}),
      KEY(model.freeze_layers, Optional<LayerCount>{}),

      KEY(lora.r, Optional<Whole>{{1, 4096}}),
      KEY(lora.alpha, Optional<Real>{kPositive}),
      KEY(lora.dropout, kFraction),
      KEY(lora.use_rslora, Flag{}),
      KEY(lora.target_modules, Optional<ModuleList>{}),
      KEY(lora.modules_to_save, List<Verbatim>{}),
      KEY(lora.init_from, Optional<Path>{}),

      KEY(parallel.tp_mode, mode_choice()),
      KEY(parallel.tp_size, kSize),
      KEY(parallel.tp_depth, Optional<Whole>{kSize}),
      KEY(parallel.tp_grid, Optional<List<Whole>>{{kSize}}),
      KEY(parallel.sequence_parallel, Flag{}),
      KEY(parallel.pp_size, kSize),
      KEY(parallel.num_microbatches, kSize),
      KEY(parallel.pp_schedule, Choice<PipelineKind>{{{"gpipe", PipelineKind::gpipe},
                                                      {"1f1b", PipelineKind::one_f_one_b},
                                                      {"interleaved", PipelineKind::interleaved},
                                                      {"zero_bubble", PipelineKind::zero_bubble}}}),
      KEY(parallel.virtual_pp_size, kSize),
      KEY(parallel.sharding_size, kSize),
      KEY(parallel.sharding_stage, Whole{1, 3}),
      KEY(parallel.sep_size, kSize),
      KEY(parallel.sep_mode, Choice<SepMode>{{{"all_to_all", SepMode::all_to_all}, {"ring_attn", SepMode::ring_attn}}}),
      KEY(parallel.ep_size, kSize),
      KEY(parallel.dp_size, Optional<Whole>{kSize}),
      KEY(parallel.topo_order, TopoOrder{}),
      KEY(parallel.conv_strategy, conv_strategy_choice()),
      KEY(parallel.recompute, Flag{}),
      KEY(parallel.keep_gathered,
          Choice<KeepGathered>{
              {{"none", {}}, {"inputs", {.inputs = true}}, {"weights", {.weights = true}}, {"all", {true, true}}}}),
      KEY(parallel.num_slices, Optional<Whole>{{1, 64}}),
      KEY(parallel.reduce_activations_in_fp32, Flag{}),
      KEY(parallel.reduce_gradients_in_fp32, Flag{}),
      KEY(parallel.machine, Optional<Path>{}),
      KEY(parallel.timeout_seconds, Optional<Real>{kPositive}),

      KEY(data.source, Choice<DataSource>{{{"files", DataSource::files}, {"generated", DataSource::generated}}}),
      KEY(data.path, Path{}),
      KEY(data.shuffle, Flag{}),
      KEY(data.augment, List<Choice<Augment>>{.type = {{{"random_resized_crop", Augment::random_resized_crop},
                                                        {"crop", Augment::crop},
                                                        {"flip", Augment::flip},
                                                        {"rand_augment", Augment::rand_augment},
                                                        {"erase", Augment::erase},
                                                        {"mixup", Augment::mixup},
                                                        {"cutmix", Augment::cutmix}}},
                                              .distinct = true}),
      KEY(data.mean, List<Real>{{}, 3}),
      KEY(data.std, List<Real>{kPositive, 3}),
      KEY(data.drop_last, Flag{}),
      KEY(data.resample, Choice<Resample>{{{"bilinear", Resample::bilinear}, {"bicubic", Resample::bicubic}}}),
      KEY(data.threads, Optional<Whole>{{1, 1024}}),
      KEY(data.max_train_images, Optional<Whole>{kCount}),
      KEY(data.max_test_images, Optional<Whole>{kCount}),
      KEY(data.crop_padding, Whole{0, 4096}),
      KEY(data.rand_augment_ops, Whole{0, 100}),
      KEY(data.rand_augment_magnitude, Real{0, 10}),
      KEY(data.erase_prob, Real{0, 1}),
      KEY(data.mixup_alpha, kPositive),
      KEY(data.cutmix_alpha, kPositive),
      KEY(data.sequence_length, Optional<Whole>{kSize}),
      KEY(data.val_fraction, Real{0, 1, true, true}),
      KEY(data.eval_split, Optional<Choice<DataSplit>>{{{{"test", DataSplit::test}, {"val", DataSplit::val}}}}),
      KEY(data.crop_pct, Real{0.1, 1}),
      KEY(data.crop_mode, Choice<CropMode>{{{"squash", CropMode::squash}, {"center", CropMode::center}}}),
      KEY(data.crop_scale, List<Real>{kShare, 2}),
      KEY(data.jpeg_draft, Flag{}),
      KEY(data.skip_broken_images, Flag{}),
      KEY(data.skipped_images, List<Verbatim>{}),
      KEY(data.label_column, Optional<Verbatim>{}),
      KEY(data.label_tables, Optional<List<Verbatim>>{}),
      KEY(data.tokenizer, Optional<Path>{}),
      KEY(data.token_bits, Optional<TokenBits>{}),
      KEY(data.isolate_documents, Optional<Flag>{}),
      KEY(data.long_conversations, Choice<LongConversations>{{{"refuse", LongConversations::refuse},
                                                              {"skip", LongConversations::skip},
                                                              {"cut", LongConversations::cut}}}),

      KEY(train.batch_size, kSize),
      KEY(train.epochs, kSize),
      KEY(train.steps, Optional<Whole>{kCount}),
      KEY(train.max_steps, Optional<Whole>{kCount}),
      KEY(train.eval_every_steps, Optional<Whole>{kCount}),
      KEY(train.eval_every_epochs, kSize),
      KEY(train.metric_for_best_model,
          optional_name({"loss", "accuracy", "top5_accuracy", "balanced_accuracy", "macro_f1"})),
      KEY(train.early_stopping_patience, Optional<Whole>{kCount}),
      KEY(train.class_weights, Optional<WeightList>{}),
      KEY(train.grad_clip, Optional<Real>{kPositive}),
      KEY(train.label_smoothing, Real{0, 1}),
      KEY(train.weight_average, Optional<Real>{kFraction}),
      KEY(train.sample_prompts, Whole{0, 64}),
      KEY(train.sample_tokens, Whole{1, 4096}),

      KEY(optimizer.name,
          Choice<OptimizerKind>{
              {{"adamw", OptimizerKind::adamw}, {"sgd", OptimizerKind::sgd}, {"muon", OptimizerKind::muon}}}),
      KEY(optimizer.lr, kNotNegative),
      KEY(optimizer.betas, List<Real>{kFraction, 2}),
      KEY(optimizer.eps, kPositive),
      KEY(optimizer.momentum, kNotNegative),
      KEY(optimizer.muon_convolutions, Flag{}),
      KEY(optimizer.weight_decay, kNotNegative),
      KEY(optimizer.layer_decay, Optional<Real>{kShare}),
      KEY(optimizer.head_lr, Optional<Real>{kNotNegative}),

      KEY(schedule.name, Choice<LrCurve>{{{"constant", LrCurve::constant},
                                          {"multistep", LrCurve::multistep},
                                          {"cosine", LrCurve::cosine},
                                          {"linear", LrCurve::linear}}}),
      KEY(schedule.milestones, List<Whole>{Whole{0}}),
      KEY(schedule.gamma, kNotNegative),
      KEY(schedule.warmup_epochs, Real{0, 1 << 20}),
      KEY(schedule.warmup_steps, Optional<Whole>{{0}}),
      KEY(schedule.decay_steps, Optional<Whole>{kCount}),
      KEY(schedule.min_lr, kNotNegative),

      KEY(checkpoint.every_steps, Optional<Whole>{kCount}),
      KEY(checkpoint.every_epochs, kSize),
      KEY(checkpoint.every_minutes, Optional<Real>{kPositive}),
      KEY(checkpoint.keep, Whole{0}),
      KEY(checkpoint.buffer_mib, kSize),

      KEY(cuda.graphs, Flag{}),
      KEY(cuda.cudnn, Flag{}),
      KEY(cuda.deterministic, Flag{}),

      KEY(output.dir, Path{}),
      KEY(output.dtype, Choice<DType>{{{"fp32", DType::f32}, {"bf16", DType::bf16}}}),
      KEY(output.max_shard_bytes, Whole{1, Index{1} << 50U}),
  };
  return keys;
}

}  // namespace

const std::vector<Key>& config_keys() { return all_keys(); }

void add_models(const std::vector<std::string>& types) {
  Choice<std::string> choice;
  for (const std::string& type : types) choice.names.emplace_back(type, type);
  *std::ranges::find(all_keys(), "model.type", &Key::name) = KEY(model.type, choice);
}

const Key* find_key(const std::string& name) {
  const auto found = std::ranges::find(config_keys(), name, &Key::name);
  return found == config_keys().end() ? nullptr : &*found;
}

std::string keys_as_json() {
  std::string text;
  for (const Key& key : config_keys()) {
    text += fmt::format(R"({}  "{}": {{"default": {}, "schema": {}}})", text.empty() ? "{\n" : ",\n", key.name,
                        Path::show(key.show(Config{})), key.schema);  // a path is quoted as a JSON string is
  }
  return text + "\n}\n";
}

}  // namespace vit
