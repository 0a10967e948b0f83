// The typed config. Its defaults are the small model's job, and docs/config.md explains each key.
#pragma once

#include <any>
#include <array>
#include <cstdint>
#include <map>
#include <optional>
#include <string>
#include <typeindex>
#include <vector>

#include "kernels/tensor.hpp"
#include "lib/config/parallel_config.hpp"
#include "lib/config/settings.hpp"
#include "lib/config/training_config.hpp"

namespace vit {

enum class Device : std::uint8_t { automatic, cpu, cuda };
enum class DataSource : std::uint8_t { files, generated };
enum class Augment : std::uint8_t { random_resized_crop, crop, flip, rand_augment, erase, mixup, cutmix };
enum class Resample : std::uint8_t { bilinear, bicubic };
enum class CropMode : std::uint8_t { squash, center };
enum class EvalSplit : std::uint8_t { test, val };
enum class StemInit : std::uint8_t { random, identity };
enum class Activation : std::uint8_t { gelu, gelu_tanh, silu };

inline constexpr Index kAllLayers = Index{1} << 20U;  // `freeze_layers: all`

struct ModelConfig {
  std::string type = "vit";
  std::optional<std::string> preset;
  Index image_size = 32;
  Index patch_size = 4;
  Index hidden_size = 256;
  Index num_hidden_layers = 6;
  Index num_attention_heads = 8;
  Index intermediate_size = 512;
  Index num_labels = 10;
  Activation hidden_act = Activation::gelu;
  double layer_norm_eps = 1e-12;
  double initializer_range = 0.02;
  double hidden_dropout_prob = 0;
  double attention_probs_dropout_prob = 0;
  double drop_path_rate = 0;
  std::vector<Index> stem_channels;
  StemInit stem_init = StemInit::random;
  std::optional<Index> vocab_size;
  Index max_position_embeddings = 1024;
  std::optional<bool> tie_word_embeddings;
  std::optional<std::string> init_from;
  std::optional<Index> freeze_layers;

  // The values of keys that one family alone has, as a struct that the family defines.
  template <class Options>
  Options& options() const {
    return std::any_cast<Options&>(family_options.try_emplace(typeid(Options), Options{}).first->second);
  }
  mutable std::map<std::type_index, std::any> family_options;
};

struct DataConfig {  // NOLINT(clang-analyzer-optin.performance.Padding): it follows the order of the keys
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
  Index crop_padding = 4;
  Index rand_augment_ops = 2;
  double rand_augment_magnitude = 9;
  double erase_prob = 0.25;
  double mixup_alpha = 0.8;
  double cutmix_alpha = 1;
  std::optional<Index> sequence_length;
  double val_fraction = 0.1;
  EvalSplit eval_split = EvalSplit::test;
  double crop_pct = 1;
  CropMode crop_mode = CropMode::squash;
  std::vector<double> crop_scale{0.08, 1};
  bool jpeg_draft = false;
  bool skip_broken_images = false;
  std::vector<std::string> skipped_images;
  Index folder_version = 2;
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
  std::vector<std::string> label_names;         // empty when the classes have none
  std::vector<std::string> stored_label_names;  // those of `model.init_from`
  bool sigmoid_scores = false;                  // the trained model scores each label on its own, and not by softmax
  bool trained_on_data = false;                 // `data.path` is what the trained model's run has read
  bool continues_run = false;                   // `output.dir` holds the run's earlier steps
  bool profile = false;                         // --profile
  bool embeddings = false;                      // --embeddings

  // The tokens of a language model's sample.
  Index sequence_length() const { return data.sequence_length.value_or(model.max_position_embeddings); }

  // Such as "parallel.tp_size is 4 (run.yaml:12)", for messages.
  std::string quote(const std::string& key) const;
  std::string show(const std::string& key) const;

  // Every key, as a file that loads to the same config.
  std::string to_yaml() const;
};

// The defaults, then the file, and then each "key.path=value" in turn. Later sources win. lib/models/load_config.hpp
// adds what a model's folder says.
Config given_config(const std::optional<std::string>& file, const std::vector<std::string>& overrides);

// Sets only the keys that have no origin yet.
void fill_in(Config& config, const std::vector<Setting>& settings);

// Throws InputError, quoting both keys, if `small` is above `large`.
void require_at_most(const Config& config, Index small, const char* small_key, Index large, const char* large_key);

// Gives the optimizer its defaults. Throws InputError if the keys that steer training contradict each other.
void complete_training(Config& config);

// Adds a warning if `key` is not at its default, although the value of `cause` leaves it unused.
void warn_unless_used(Config& config, bool used, const char* key, const char* cause);

// Adds warnings for keys that have no effect, and for paths that are legal but seldom meant.
void warn_of_doubtful_keys(Config& config);

}  // namespace vit
