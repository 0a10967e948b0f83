// The typed config. Its defaults are the small model's job, and docs/config.md explains each key.
#pragma once

#include <array>
#include <cstdint>
#include <map>
#include <optional>
#include <string>
#include <vector>

#include "kernels/ops.hpp"

namespace vit {

enum class Device : std::uint8_t { automatic, cpu, cuda };
enum class PipelineKind : std::uint8_t { gpipe, one_f_one_b, interleaved, zero_bubble };
enum class SepMode : std::uint8_t { all_to_all, ring_attn };
enum class DataSource : std::uint8_t { files, generated };
enum class Augment : std::uint8_t { crop, flip, rand_augment, erase, mixup, cutmix };
enum class Resample : std::uint8_t { bilinear, bicubic };
enum class OptimizerKind : std::uint8_t { adamw, sgd };
enum class LrCurve : std::uint8_t { constant, multistep, cosine };

struct ModelConfig {
  Index image_size = 32;
  Index patch_size = 4;
  Index hidden_size = 256;
  Index num_hidden_layers = 6;
  Index num_attention_heads = 8;
  Index intermediate_size = 512;
  Index num_labels = 10;
  GeluForm hidden_act = GeluForm::erf;
  double layer_norm_eps = 1e-12;
  double initializer_range = 0.02;
  double hidden_dropout_prob = 0;
  double attention_probs_dropout_prob = 0;
  double drop_path_rate = 0;
  std::vector<Index> stem_channels;
  std::optional<std::string> init_from;

  // Each layer of the stem halves the image, and the patches are cut from what is left.
  Index stem_image_size() const { return ceil_div(image_size, Index{1} << stem_channels.size()); }
  Index stem_patch_size() const { return patch_size >> stem_channels.size(); }

  // These round down, as in Hugging Face's ViT.
  Index head_dim() const { return hidden_size / num_attention_heads; }
  Index grid() const { return stem_image_size() / stem_patch_size(); }
  Index tokens() const { return grid() * grid() + 1; }
};

// What a rank keeps of the operands that it has gathered, rather than gathering them again.
struct KeepGathered {
  bool inputs = false;   // from forward until backward
  bool weights = false;  // for a whole step

  bool operator==(const KeepGathered&) const = default;
};

struct ParallelConfig {
  std::string tp_mode = "1d";
  Index tp_size = 1;
  std::optional<Index> tp_depth;
  std::optional<std::vector<Index>> tp_grid;
  bool sequence_parallel = false;
  Index pp_size = 1;
  Index num_microbatches = 1;
  PipelineKind pp_schedule = PipelineKind::one_f_one_b;
  Index virtual_pp_size = 1;
  Index sharding_size = 1;
  Index sharding_stage = 1;
  Index sep_size = 1;
  SepMode sep_mode = SepMode::all_to_all;
  std::optional<Index> dp_size;
  std::vector<std::string> topo_order{"pp", "dp", "sharding", "sep", "tp"};
  std::string conv_strategy = "auto";
  bool recompute = false;
  KeepGathered keep_gathered;
  std::optional<Index> num_slices;
  bool reduce_activations_in_fp32 = false;
  bool reduce_gradients_in_fp32 = true;
  std::optional<std::string> machine;
  std::optional<double> timeout_seconds = 1800;
};

struct DataConfig {
  DataSource source = DataSource::files;
  std::string path = "data/cifar-10-batches-bin";
  bool shuffle = true;
  std::vector<Augment> augment{Augment::crop, Augment::flip};
  std::vector<double> mean{0, 0, 0};
  std::vector<double> std{1, 1, 1};
  bool drop_last = true;
  Resample resample = Resample::bilinear;
  std::optional<Index> threads;
  std::optional<Index> max_train_images;
  std::optional<Index> max_test_images;
  Index rand_augment_ops = 2;
  double rand_augment_magnitude = 9;
  double erase_prob = 0.25;
  double mixup_alpha = 0.8;
  double cutmix_alpha = 1;
};

struct TrainConfig {
  Index batch_size = 100;
  Index epochs = 10;
  std::optional<Index> max_steps;
  std::optional<double> grad_clip;
  double label_smoothing = 0;
  std::optional<double> weight_average;
};

struct OptimizerConfig {
  OptimizerKind name = OptimizerKind::adamw;
  double lr = 1e-3;
  std::vector<double> betas{0.9, 0.999};
  double eps = 1e-8;
  double momentum = 0;
  double weight_decay = 0;
};

struct ScheduleConfig {
  LrCurve name = LrCurve::multistep;
  std::vector<Index> milestones{30, 60, 90};
  double gamma = 0.1;
  double warmup_epochs = 0;
};

struct CheckpointConfig {
  std::optional<Index> every_steps;
  std::optional<double> every_minutes = 10;
  Index keep = 2;
  Index buffer_mib = 1024;
};

// These change how a GPU gets its results, and not what they are.
struct CudaConfig {
  bool graphs = true;
  bool cudnn = true;
};

struct OutputConfig {
  std::string dir = "runs/default";
};

struct Config {
  Index seed = 1234;
  Device device = Device::automatic;
  Precision precision = Precision::fp32;
  ModelConfig model;
  ParallelConfig parallel;
  DataConfig data;
  TrainConfig train;
  OptimizerConfig optimizer;
  ScheduleConfig schedule;
  CheckpointConfig checkpoint;
  CudaConfig cuda;
  OutputConfig output;

  std::map<std::string, std::string> origins;  // where each key that was given came from, such as "run.yaml:12"
  std::vector<std::string> warnings;
  std::vector<std::string> label_names;  // empty when the classes have none
  bool profile = false;                  // --profile

  // Such as "parallel.tp_size is 4 (run.yaml:12)", for messages.
  std::string quote(const std::string& key) const;
  std::string show(const std::string& key) const;

  // Every key, as a file that loads to the same config.
  std::string to_yaml() const;
};

// Later sources win: the defaults, then `model.init_from`'s config.json, the file, and each "key.path=value" in turn.
Config load_config(const std::optional<std::string>& file, const std::vector<std::string>& overrides);

}  // namespace vit
