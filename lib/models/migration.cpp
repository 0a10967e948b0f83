#include "lib/models/migration.hpp"

#include <fmt/format.h>

#include <filesystem>

#include "lib/base/extent.hpp"
#include "lib/checkpoint/directory.hpp"
#include "lib/config/keys.hpp"
#include "lib/config/run_files.hpp"
#include "lib/data/images/task.hpp"
#include "lib/data/tokens/task.hpp"
#include "lib/models/common/hub_json.hpp"
#include "lib/models/model_folder.hpp"

namespace vit {
namespace {

namespace fs = std::filesystem;
using Words = std::vector<std::uint64_t>;

// Such a run does not say which keys were given, so all count but those that it may have found out.
bool may_be_derived(const std::string& key, const Config& config) {
  if (key == "model.init_from" || key == "model.freeze_layers") return false;
  const std::array always{"model.num_labels", "model.vocab_size", "data.eval_split"};
  const std::array of_processor{"data.mean", "data.std", "data.resample", "data.crop_pct", "data.crop_mode"};
  if (key == "schedule.name") return config.schedule.name == LrCurve::multistep;
  return std::ranges::count(always, key) > 0 ||
         (config.model.init_from && (key.starts_with("model.") || std::ranges::count(of_processor, key) > 0));
}

// The first checkpoints have no config.json, and their run has the names in its confusion matrix.
std::vector<std::string> classes_of(const fs::path& folder) {
  const fs::path run = is_checkpoint(folder) ? fs::path(run_of(folder).value_or(folder)) : folder;
  std::vector<std::string> names;
  if (stamp_of(folder / kModelFile)) {
    names = label_names_in(read_hub_json(folder / kModelFile));
  } else if (stamp_of(run / kConfusionFile)) {
    names = label_names_in({{"id2label", read_hub_json(run / kConfusionFile).value("labels", nlohmann::json())}});
  }
  return names;
}

// For each split: its size, and 64 evenly spaced runs of 1,024 tokens.
Words sampled_words(const TokenSplits& data) {
  constexpr Index kRuns = 64;
  Words words;
  for (const TokenStream& stream : {data.train, data.test}) {
    words.push_back(stream.size());
    std::vector<Index> tokens(std::min<Index>(1024, stream.size()));
    for (Index run = 0; run < kRuns && !tokens.empty(); ++run) {
      stream.source->read(stream.range.begin + run * (stream.size() - std::ssize(tokens)) / (kRuns - 1), tokens,
                          Field::token);
      words.insert(words.end(), tokens.begin(), tokens.end());
    }
  }
  return words;
}

// For each split: its size, its labels, and then CIFAR's fingerprint, or each file's size with the checksum of the
// first 64 KiB of at most 1,024 files.
Words sampled_words(const ImageSplits& data) {
  Words words;
  for (const Dataset* dataset : {data.train.get(), data.test.get()}) {
    words.push_back(dataset->size());
    for (Index i = 0; i < dataset->size(); ++i) words.push_back(dataset->label(i));
    const std::vector<std::string> paths = dataset->paths();
    if (paths.empty()) std::ranges::copy(dataset->fingerprint(), std::back_inserter(words));
    for (Index i = 0; i < std::ssize(paths); ++i) {
      words.push_back(stamp_of(paths[i]).value_or(FileStamp{}).size);
      if (i % ceil_div(std::ssize(paths), 1024) == 0)
        words.push_back(checksum(Extent::open(paths[i]).text({0, 65536})));
    }
  }
  return words;
}

}  // namespace

std::optional<RunRecord> migrate_record(const std::string& folder) {
  if (stamp_of(fs::path(folder) / kRecordFile)) return std::nullopt;
  std::vector<Setting> settings = read_config_file(fs::path(folder) / kConfigFile);
  std::erase_if(settings, [](const Setting& setting) { return setting.key == "data.folder_version"; });
  RunRecord record{.config = with_settings({}, settings), .classes = classes_of(folder)};
  Config& config = record.config;
  if (config.data.eval_split == DataSplit::test) config.data.eval_split.reset();  // the default, which took any split
  record.held_out = config.data.eval_split == DataSplit::val;
  record.skipped = config.data.skipped_images;
  for (const Key& key : config_keys()) {
    if (!may_be_derived(key.name, config)) config.given.insert(key.name);
  }
  for (const fs::directory_entry& entry : fs::directory_iterator(folder)) {
    const std::string name = entry.path().filename();
    if (is_checkpoint(folder) && is_of_a_model(name)) record.files[name] = read_text(entry.path(), kLargestText);
  }
  return record;
}

void require_data_of_older_run(const StoredRun& run, const Job& job, const World& world) {
  world.run_or_fail_on_all_ranks([&] {
    if (world.rank() != 0 || run.record.listing || !is_checkpoint(run.folder)) return;
    const Words words = &job.task() == &image_classification() ? sampled_words(image_splits(*job.data))
                                                               : sampled_words(token_splits(*job.data));
    const nlohmann::json manifest = nlohmann::json::parse(read_text(run.folder + "/" + kManifestFile, kLargestText));
    if (manifest.value("data", "") == to_hex(checksum(std::as_bytes(std::span(words))))) return;
    throw InputError(fmt::format(
        "{}, which holds other data than the run in {} was trained on, or data that the earlier vit_train of that run "
        "read differently. {}",
        job.config.quote("data.path"), job.config.output.dir, how_to_keep_weights(job.config)));
  });
}

}  // namespace vit
