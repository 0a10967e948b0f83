#include "lib/config/keys.hpp"

#include "lib/config/make_key.hpp"
#include "lib/mesh/conv_strategies.hpp"

namespace vit {
namespace {

using namespace values;

constexpr Whole kPixels{1, 4096};
constexpr Whole kCount{1};
constexpr Real kNotNegative{.least = 0};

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

std::vector<Key>& all_keys() {
  static std::vector<Key> keys{
      KEY(seed, Whole{0, std::numeric_limits<Index>::max()}),
      KEY(device, Choice<Device>{{{"auto", Device::automatic}, {"cpu", Device::cpu}, {"cuda", Device::cuda}}}),
      KEY(precision, Choice<Precision>{{{"fp32", Precision::fp32},
                                        {"tf32", Precision::tf32},
                                        {"bf16", Precision::bf16},
                                        {"fp16", Precision::fp16}}}),

      KEY(model.type, Choice<std::string>{{{"vit", "vit"}}}),  // until the registry of models gives its list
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
                                                {"silu", Activation::silu}}}),
      KEY(model.layer_norm_eps, kPositive),
      KEY(model.initializer_range, kNotNegative),
      KEY(model.hidden_dropout_prob, kFraction),
      KEY(model.attention_probs_dropout_prob, kFraction),
      KEY(model.stem_channels, List<Whole>{kSize}),
      KEY(model.drop_path_rate, kFraction),
      KEY(model.vocab_size, Optional<Whole>{{1, Index{1} << 24U}}),
      KEY(model.max_position_embeddings, Whole{1, Index{1} << 24U}),
      KEY(model.tie_word_embeddings, Optional<Flag>{}),
      KEY(model.init_from, Optional<Path>{}),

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
      KEY(data.augment, List<Choice<Augment>>{.type = {{{"crop", Augment::crop},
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
      KEY(data.rand_augment_ops, Whole{0, 100}),
      KEY(data.rand_augment_magnitude, Real{0, 10}),
      KEY(data.erase_prob, Real{0, 1}),
      KEY(data.mixup_alpha, kPositive),
      KEY(data.cutmix_alpha, kPositive),
      KEY(data.sequence_length, Optional<Whole>{kSize}),
      KEY(data.val_fraction, Real{0, 1, true, true}),

      KEY(train.batch_size, kSize),
      KEY(train.epochs, kSize),
      KEY(train.steps, Optional<Whole>{kCount}),
      KEY(train.max_steps, Optional<Whole>{kCount}),
      KEY(train.eval_every_steps, Optional<Whole>{kCount}),
      KEY(train.grad_clip, Optional<Real>{kPositive}),
      KEY(train.label_smoothing, Real{0, 1}),
      KEY(train.weight_average, Optional<Real>{kFraction}),

      KEY(optimizer.name, Choice<OptimizerKind>{{{"adamw", OptimizerKind::adamw}, {"sgd", OptimizerKind::sgd}}}),
      KEY(optimizer.lr, kNotNegative),
      KEY(optimizer.betas, List<Real>{kFraction, 2}),
      KEY(optimizer.eps, kPositive),
      KEY(optimizer.momentum, kNotNegative),
      KEY(optimizer.weight_decay, kNotNegative),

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
      KEY(checkpoint.every_minutes, Optional<Real>{kPositive}),
      KEY(checkpoint.keep, Whole{0}),
      KEY(checkpoint.buffer_mib, kSize),

      KEY(cuda.graphs, Flag{}),
      KEY(cuda.cudnn, Flag{}),

      KEY(output.dir, Path{}),
  };
  return keys;
}

}  // namespace

const std::vector<Key>& config_keys() { return all_keys(); }

void add_models(const std::vector<std::string>& types, const std::vector<Key>& keys) {
  Choice<std::string> choice;
  for (const std::string& type : types) choice.names.emplace_back(type, type);
  *std::ranges::find(all_keys(), "model.type", &Key::name) = KEY(model.type, choice);
  all_keys().insert(std::ranges::find(all_keys(), "model.init_from", &Key::name), keys.begin(), keys.end());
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
