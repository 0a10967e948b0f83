#include "lib/models/trained_model.hpp"

#include <fmt/format.h>

#include <filesystem>

#include "lib/checkpoint/directory.hpp"
#include "lib/config/run_files.hpp"
#include "lib/config/values.hpp"
#include "lib/data/split_name.hpp"
#include "lib/engine/lora.hpp"
#include "lib/models/model_folder.hpp"
#include "lib/models/peft_folder.hpp"
#include "lib/models/registry.hpp"
#include "lib/models/stored_run.hpp"

namespace vit {
namespace {

namespace fs = std::filesystem;

constexpr Index kBatchSize = 32;  // enough rows for the matmuls, and little memory for a large model
constexpr Index kReadingThreads = 4;

// A config that has trained a run names both that run and the model that it began from, and means the run.
std::string choose_folder(const Config& config) {
  const std::string& run = config.output.dir;
  const std::optional<std::string>& start = config.model.init_from;
  const bool has_run = stamp_of(fs::path(run) / kConfigFile).has_value();
  const bool has_model = find_model(run).has_value();
  if (start && !has_run && !has_model) return *start;
  if (!has_model) {
    throw InputError(
        fmt::format("{}, which holds no model or checkpoint. Give a run's or a model's folder with --model FOLDER",
                    config.quote("output.dir")));
  }
  if (!start) return run;
  const bool is_chosen = run != OutputConfig{}.dir || config.given.contains("output.dir");
  const std::optional<std::string> began_from = has_run ? read_record(run).config.model.init_from : std::nullopt;
  if (is_chosen && began_from && names_the_place(*start, *began_from)) return run;
  throw InputError(fmt::format("{}, and {}, which holds another model. Choose one with --model FOLDER",
                               config.quote("model.init_from"), config.quote("output.dir")));
}

// A relative path starts from where the run was launched, which its `output.dir` gives away.
std::string path_of_run(const fs::path& run, const Config& stored, const fs::path& path) {
  const fs::path output = (fs::path(stored.output.dir) / "").lexically_normal().parent_path();
  std::error_code ignored;
  fs::path start = fs::canonical(run, ignored);
  for (auto levels = std::distance(output.begin(), output.end()); levels > 0; --levels) start = start.parent_path();
  const bool is_elsewhere =
      output.is_relative() && fs::equivalent(start / output, run, ignored) && !fs::equivalent(start, ".", ignored);
  return is_elsewhere && fs::exists(start / path, ignored) ? start / path : path;
}

std::optional<RunRecord> record_of(const std::string& model) {
  const std::optional<std::string> run = run_of(model);
  if (!run && !is_checkpoint(model)) return std::nullopt;
  RunRecord record = read_record(is_checkpoint(model) ? model : run.value_or(""));
  DataConfig& data = record.config.data;
  if (run) data.path = path_of_run(*run, record.config, data.path);
  if (run && data.tokenizer) data.tokenizer = path_of_run(*run, record.config, *data.tokenizer);
  return record;
}

void take(Config& config, const RunRecord& run, std::initializer_list<std::string_view> keys) {
  fill_in(config, settings_of(run.config, [&](const std::string& key) { return std::ranges::count(keys, key) > 0; }));
}

// A config file that is borrowed for its layout may bring keys that fit the model's shapes, and yet change its answers.
void refuse_borrowed_keys(const TrainedModel& trained) {
  const Config& config = trained.config;
  const std::array harmless{"model.image_size", "model.max_position_embeddings", "model.initializer_range",
                            "model.drop_path_rate"};
  Config own;
  read_config_of_model(own, trained.model.folder);
  for (const auto& [key, origin] : own.origins) {
    const bool is_from_file = config.given.contains(key) && !config.origins.at(key).starts_with("--set");
    const bool agrees =
        config.show(key) == own.show(key) || (trained.run && config.show(key) == trained.run->config.show(key));
    if (!is_from_file || agrees || key.ends_with("_prob") || std::ranges::count(harmless, key) > 0) continue;
    throw InputError(fmt::format("{}, but {}. If the model is to be changed, give that key with --set",
                                 config.quote(key), own.quote(key)));
  }
}

bool has_content_of(const RunRecord& run, const Listing& listing, const Config& config, const World& world) {
  return listing.files && run.data && listing.files->bytes() == run.data->bytes &&
         listing.files->fingerprint(world, config.data.threads.value_or(kReadingThreads), *run.data).content ==
             run.data->content;
}

void require_untrained(const RunRecord& run, const Listing& listing, const Config& config, const World& world) {
  if (!run.held_out && (run.listing || config.data.eval_split)) {
    throw InputError(fmt::format(
        "{} has no validation split, and the run has held none out of it. Score another split with data.eval_split",
        config.data.path));
  }
  if (config.data.val_fraction > run.config.data.val_fraction) {
    throw InputError(fmt::format("{}, but the run has trained on all but {} of {}", config.quote("data.val_fraction"),
                                 run.config.show("data.val_fraction"), config.data.path));
  }
  if (!run.data || (run.listing == listing.checksum && has_content_of(run, listing, config, world))) return;
  throw InputError(
      fmt::format("{} has changed since the run, so the part that it held out cannot be told from what it trained on. "
                  "Give data.path "
                  "only what is to be scored",
                  config.data.path));
}

// The first file that lies in the run's data, with or without following links, but not in a held-out or skipped part.
std::optional<std::string> find_training_file(const RunRecord& run, const std::vector<std::string>& files) {
  if (run.config.data.source != DataSource::files) return std::nullopt;
  for (const bool follows : {false, true}) {
    const auto resolved = [&](const fs::path& path) {
      std::error_code ignored;
      return follows ? fs::canonical(path, ignored) : fs::absolute(path, ignored).lexically_normal();
    };
    const fs::path top = resolved(run.config.data.path);
    for (const std::string& file : files) {
      const fs::path inner = resolved(file).lexically_relative(top);
      const auto holds_it = [&](const fs::path& part) {
        return !inner.lexically_relative(part).string().starts_with("..");
      };
      if (inner.empty() || *inner.begin() == ".." || std::ranges::any_of(run.config.data.skipped_images, holds_it))
        continue;
      if (split_named(part_naming_split(inner)) <= DataSplit::train) return file;
    }
  }
  return std::nullopt;
}

}  // namespace

TrainedModel load_trained_model(Config given, const std::optional<std::string>& folder) {
  // A config that has trained an adapter further names the one that it began from, and means the run.
  const bool sets_adapter = given.lora.init_from && given.origins.at("lora.init_from").starts_with("--set");
  const std::string chosen = folder         ? values::expand_home(*folder)
                             : sets_adapter ? given.model.init_from.value_or(*given.lora.init_from)
                                            : choose_folder(given);
  const bool is_the_start = chosen == given.model.init_from;
  const std::optional<std::string> base = is_the_start ? std::nullopt : given.model.init_from;
  const std::optional<std::string> adapter = is_adapter_folder(chosen)                   ? chosen
                                             : sets_adapter || (is_the_start && !folder) ? given.lora.init_from
                                                                                         : std::nullopt;
  const std::string model = adapter != chosen ? require_model(chosen)
                            : base            ? require_model(*base)
                                              : base_of_adapter(chosen);
  TrainedModel trained{.config = std::move(given), .run = record_of(adapter.value_or(model))};
  Config& config = trained.config;
  config.lora = {.init_from = adapter};
  std::erase_if(config.given,
                [](const std::string& key) { return key == "model.num_labels" || key.starts_with("lora."); });
  config.origins.erase("model.num_labels");
  if (adapter) read_config_of_adapter(config, *adapter);
  config.model.init_from = model;
  read_config_of_model(config, model);
  trained.model = stored_model(config, base);
  if (trained.model.adapter) trained.model.adapter->merges = true;
  refuse_borrowed_keys(trained);
  if (trained.run) {
    take(config, *trained.run, {"data.mean", "data.std", "data.sequence_length"});
    if (!config.given.contains("data.source") && !config.given.contains("data.path"))
      take(config, *trained.run, {"data.source", "data.path", "data.max_test_images"});
  }
  complete_model(config);
  if (adapter) require_lora_modules(model_of(config), config);
  config.lora = {};
  if (!config.given.contains("train.batch_size")) config.train.batch_size = kBatchSize;
  return trained;
}

std::shared_ptr<const Data> open_data_to_score(TrainedModel& trained, const World& world) {
  Config& config = trained.config;
  const std::optional<RunRecord>& run = trained.run;
  const Task& task = model_of(config).task();
  std::error_code ignored;
  const bool is_generated = config.data.source == DataSource::generated;
  Index is_at_its_path = run && run->config.data.source == config.data.source &&
                                 (is_generated || config.data.path == run->config.data.path ||
                                  fs::equivalent(config.data.path, run->config.data.path, ignored))
                             ? 1
                             : 0;
  world.max({&is_at_its_path, 1});
  std::shared_ptr<const Data> data;
  if (is_at_its_path == 0) data = task.open(config, {Phase::evaluation, trained.model}, world);
  // Data without files cannot be told from the run's, so a part that is held out of it must be the run's too.
  const bool may_be_own = !data || (data->listing().held_out && !data->listing().files);
  if (run && (may_be_own || has_content_of(*run, data->listing(), config, world))) {
    take(config, *run,
         {"data.val_fraction", "data.eval_split", "data.skip_broken_images", "data.skipped_images", "data.jpeg_draft",
          "data.label_column", "data.label_tables", "data.tokenizer", "data.token_bits", "data.isolate_documents",
          "data.long_conversations"});
    data = task.open(config, {Phase::evaluation, trained.model, true, run->skipped}, world);
    if (data->listing().held_out) require_untrained(*run, data->listing(), config, world);
  } else if (run && world.rank() == 0) {
    const std::optional<std::string> file = find_training_file(*run, data->listing().scored_files);
    trained.knows_data = file.has_value();
    if (file) config.warnings.push_back(*file + " lies in the run's training data, so the score is called train");
  }
  config = with_listing(config, data->listing());
  return data;
}

}  // namespace vit
