// What a model learns to do: what a batch holds, what the loss is divided by, and what an evaluation reports.
#pragma once

#include <nlohmann/json_fwd.hpp>
#include <span>

#include "lib/data/listing.hpp"

namespace vit {

// What a batch holds for each sample. The loss is the mean over all targets.
struct BatchShape {
  bool target_per_token = false;  // or else each sample has one target
  Index record_size = 1;          // as in Batch
  Index input_bytes = 0;
  Index logits = 0;  // that an evaluation gives to its Scorer

  bool has_positions = false;  // as in Batch

  Index targets(Index tokens) const { return target_per_token ? tokens : 1; }
};

// The results of one evaluation that go beyond its loss and accuracy. Only rank 0 is given any logits.
class Scorer : public Interface {
 public:
  using Scores = std::vector<std::pair<std::string, double>>;  // shares, by their names in metrics.jsonl

  virtual void add(Index /*sample*/, std::span<const float> /*logits*/) {}
  virtual void add_embedding(std::span<const float> /*features*/) {}  // in order too, if the config asks for them
  virtual Scores scores() const { return {}; }
  virtual void save(const std::string& /*run_folder*/, Index /*step*/) const {}
  virtual std::string table() const { return ""; }                    // for `eval`
  virtual void add_fields(nlohmann::ordered_json& /*json*/) const {}  // for `eval --json`
};

using Tokens = std::vector<std::int32_t>;

// A task's training set and the set that it scores, once they are open.
class Data : public Interface {
 public:
  explicit Data(Listing listing) : listing_(std::move(listing)) {}

  const Listing& listing() const { return listing_; }

  // The config has the listing's sizes. A source throws DataChanged rather than read a file that has changed.
  virtual std::unique_ptr<BatchSource> batches(const Config& config, Phase phase, Index threads) const = 0;
  virtual std::unique_ptr<Scorer> scorer(const Config& /*config*/) const { return std::make_unique<Scorer>(); }

  // For a model that writes: `train.sample_prompts` starts of held-out texts, and what turns tokens into text, given
  // the model's files.
  virtual std::vector<Tokens> prompts(const Config& /*config*/) const { return {}; }
  virtual std::function<std::string(const Tokens&)> decoder(const FileTexts& /*files*/) const { return {}; }

  // Looks for plain damage in this rank's share of the files. It returns a message for each file that could be skipped,
  // and throws InputError for any other.
  virtual std::vector<std::string> check(const World& world, Index threads) const = 0;

  // A message for each broken file that this rank has had to read another in place of.
  virtual std::vector<std::string> replaced_files() const { return {}; }

 private:
  Listing listing_;
};

class Task : public Interface {
 public:
  // For messages and metrics.
  struct Words {
    const char* sample;      // such as "image"
    const char* targets;     // such as "images": the field of a step's line in metrics.jsonl
    const char* input_keys;  // that scale the inputs, if any do
    const char* how_to_skip_files = "";
    const char* how_to_read_faster = "";
  };
  using Figures = std::vector<std::pair<std::string, double>>;

  virtual Words words() const = 0;
  virtual BatchShape batch_shape(const Config& config) const = 0;
  virtual Figures figures(double /*loss*/) const { return {}; }  // that follow from a mean loss

  // All ranks call this, and throw together. For evaluation, there need be no training set.
  virtual std::shared_ptr<const Data> open(const Config& config, const DataRequest& request,
                                           const World& world) const = 0;

  // The listing's sizes and warnings, for a command that predicts a job's costs without running it. All ranks call
  // this. It looks at the data only if the model's size depends much on it.
  virtual Listing find_sizes(const Config& /*config*/, const DataRequest& /*request*/, const World& /*world*/) const {
    return {};
  }

  // The samples of an epoch, if the config says so without a look at any file.
  virtual std::optional<Index> known_train_samples(const Config& config) const = 0;
};

// Whether `data.source` is `generated`. All ranks call this, and throw InputError if they disagree or if the
// config names files too.
inline bool is_generated(const Config& config, const World& world) {
  const Index own = config.data.source == DataSource::generated ? 1 : 0;
  world.run_or_fail_on_all_ranks([&] {
    if (own == 0 || !config.given.contains("data.path") || config.data.path == DataConfig{}.path) return;
    const auto is_override = [&](const char* key) { return config.origins.at(key).starts_with("--set"); };
    if (is_override("data.source") && !is_override("data.path")) return;  // which tries a config without its data
    throw InputError(config.quote("data.path") + ", but " + config.quote("data.source") +
                     ", so no file would be read. Set data.source=files, or leave data.path out");
  });
  std::array any{own, 1 - own};
  world.max(any);
  if (any[0] == any[1]) throw InputError("the ranks have found different kinds of data in " + config.data.path);
  return own != 0;
}

inline constexpr Index kGeneratedSamples = 2000;  // to train on with `data.source: generated`, unless a batch is larger

}  // namespace vit
