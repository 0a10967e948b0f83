// The typed config. Its defaults are the small model's job, and docs/config.md explains each key.
#pragma once

#include <array>
#include <cstdint>
#include <map>
#include <optional>
#include <set>
#include <string>
#include <vector>

#include "kernels/tensor.hpp"
#include "lib/config/lora_config.hpp"
#include "lib/config/parallel_config.hpp"
#include "lib/config/settings.hpp"
#include "lib/config/training_config.hpp"

namespace vit {

enum class Device : std::uint8_t { automatic, cpu, cuda };
enum class DataSource : std::uint8_t { files, generated };
enum class Augment : std::uint8_t { random_resized_crop, crop, flip, rand_augment, erase, mixup, cutmix };
enum class Resample : std::uint8_t { bilinear, bicubic };
enum class CropMode : std::uint8_t { squash, center };
enum class DataSplit : std::uint8_t { train, val, test };
enum class LongConversations : std::uint8_t { refuse, skip, cut };
enum class StemInit : std::uint8_t { random, identity };
enum class Activation : std::uint8_t { gelu, gelu_tanh, silu };

inline constexpr Index kAllLayers = Index{1} << 20U;  // `freeze_layers: all`

struct ModelConfig {  // NOLINT(clang-analyzer-optin.performance.Padding): it follows the order of the keys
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
  double layerscale_value = 1;
  std::optional<double> embedding_dropout_prob;
  std::optional<Index> num_key_value_heads;
  std::optional<Index> head_dim;
  double rope_theta = 10000;
  std::string rope_type = "llama3";  // of the scaling, which a factor of 1 turns off
  double rope_factor = 1;
  double rope_low_freq_factor = 1;
  double rope_high_freq_factor = 4;
  Index rope_original_max_position_embeddings = 8192;
  double rope_beta_fast = 32;
  double rope_beta_slow = 1;
  std::optional<double> rope_attention_factor;
  bool rope_truncate = true;
  std::optional<Index> sliding_window;
  std::vector<Index> full_attention_layers;
  Index num_experts = 8;
  Index num_experts_per_tok = 2;
  std::optional<Index> moe_intermediate_size;
  bool norm_topk_prob = false;
  std::vector<Index> mlp_only_layers;
  double router_aux_loss_coef = 0.001;
  bool attention_bias = false;
  bool mlp_bias = false;
  std::optional<Index> pad_token_id;
  std::optional<std::string> init_from;
  std::optional<Index> freeze_layers;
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
  std::optional<DataSplit> eval_split;
  double crop_pct = 1;
  CropMode crop_mode = CropMode::squash;
  std::vector<double> crop_scale{0.08, 1};
  bool jpeg_draft = false;
  bool skip_broken_images = false;
  std::vector<std::string> skipped_images;
  std::optional<std::string> label_column;
  std::optional<std::vector<std::string>> label_tables;
  std::optional<std::string> tokenizer;
  std::optional<Index> token_bits;
  std::optional<bool> isolate_documents;
  LongConversations long_conversations = LongConversations::refuse;
};

// These change how a GPU gets its results, and not what they are.
struct CudaConfig {
  bool graphs = true;
  bool cudnn = true;
  bool deterministic = false;
};

struct OutputConfig {
  std::string dir = "runs/default";
  DType dtype = DType::f32;
  Index max_shard_bytes = 5'000'000'000;
};

// What the user asked for, with defaults. Once a job has been made of it, it does not change.
struct Config {
  Index seed = 1234;
  Device device = Device::automatic;
  Precision precision = Precision::fp32;
  ModelConfig model;
  LoraConfig lora;
  ParallelConfig parallel;
  DataConfig data;
  TrainConfig train;
  OptimizerConfig optimizer;
  ScheduleConfig schedule;
  CheckpointConfig checkpoint;
  CudaConfig cuda;
  OutputConfig output;

  bool profile = false;     // --profile
  bool embeddings = false;  // --embeddings

  std::set<std::string> given;                 // the keys that the user has set, to anything but null
  std::map<std::string, std::string> origins;  // of each key that is not at its default, such as "run.yaml:12"
  std::vector<std::string> warnings;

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

// Sets the keys, whatever they were.
Config with_settings(Config config, const std::vector<Setting>& settings);

// Whether a key says what a trained model computes.
bool describes_the_model(const std::string& key);

// Throws InputError, quoting both keys, if `small` is above `large`.
void require_at_most(const Config& config, Index small, const char* small_key, Index large, const char* large_key);

// Gives the keys that steer training their defaults. Throws InputError if they contradict each other.
void complete_training(Config& config);

// Adds a warning if `key` is not at its default, although the value of `cause` leaves it unused.
void warn_unless_used(Config& config, bool used, const char* key, const char* cause);

// Adds warnings for keys that have no effect, and for paths that are legal but seldom meant.
void warn_of_doubtful_keys(Config& config);

}  // namespace vit
