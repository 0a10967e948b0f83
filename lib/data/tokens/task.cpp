#include "lib/data/tokens/task.hpp"

#include <fmt/format.h>

#include <cmath>

#include "lib/base/units.hpp"
#include "lib/data/tokens/batches.hpp"
#include "lib/data/tokens/folder.hpp"
#include "lib/data/tokens/splits.hpp"
#include "lib/data/tokens/tokenizer.hpp"

namespace vit {
namespace {

// Checkpoints hold the result, so this can never change. docs/token_data.md defines it.
Checksum checksum_of(const TokenSplits& data) {
  constexpr Index kRuns = 64;
  constexpr Index kRunLength = 1024;
  std::vector<Index> words;
  for (const TokenStream& stream : {data.train, data.test}) {
    words.push_back(stream.size());
    const Index length = std::min(kRunLength, stream.size());
    for (Index run = 0; run < kRuns && length > 0; ++run) {
      words.resize(words.size() + length);
      const Index first = run * (stream.size() - length) / (kRuns - 1);
      stream.source->read(stream.range.begin + first, std::span(words).last(length));
    }
  }
  return checksum(std::as_bytes(std::span(words)));
}

class TokenData final : public Data {
 public:
  TokenData(TokenSplits splits, Vocabulary vocabulary)
      : splits_(std::move(splits)), vocabulary_(std::move(vocabulary)), checksum_(checksum_of(splits_)) {}

  std::string summary() const override {
    if (splits_.train.size() == 0) return counted(splits_.test.size(), "test token");
    return fmt::format("{} training and {} test tokens", format_count(splits_.train.size()),
                       format_count(splits_.test.size()));
  }

  Checksum checksum() const override { return checksum_; }

  std::unique_ptr<BatchSource> batches(const Config& config, Use use, Index /*threads*/) const override {
    return token_batches(use == Use::training ? splits_.train : splits_.test, vocabulary_, config, use);
  }

  // The start of each split shows a wrong vocabulary at once. The rest is checked as batches read it.
  std::vector<std::string> check(const World& world, Index /*threads*/) const override {
    constexpr Index kMostTokens = Index{1} << 24U;
    for (const TokenStream& stream : {splits_.train, splits_.test}) {
      const Range start{0, std::min(kMostTokens, stream.size())};
      stream.part(start.share(world.size(), world.rank())).largest_token(vocabulary_);
    }
    return {};
  }

  std::optional<std::string> changed_file() const override {
    std::optional<std::string> file = splits_.test.source->changed_file();
    return file || !splits_.train.source ? file : splits_.train.source->changed_file();
  }

 private:
  TokenSplits splits_;
  Vocabulary vocabulary_;
  Checksum checksum_;
};

class NextTokenPrediction final : public Task {
 public:
  Words words() const override { return {"sequence", "tokens", nullptr}; }
  BatchShape batch_shape(const Config& /*config*/) const override { return {.target_per_token = true}; }
  Figures figures(double loss) const override { return {{"perplexity", std::exp(loss)}}; }

  std::shared_ptr<const Data> open(Config& config, const World& world, Use use) const override {
    const TokenSplits splits = open_tokens(config, world, use);
    const Vocabulary vocabulary{*config.model.vocab_size, config.quote("model.vocab_size")};
    std::shared_ptr<const Data> data;
    world.together([&] { data = std::make_shared<TokenData>(splits, vocabulary); });
    return data;
  }

  void find_sizes(Config& config, const World& world) const override try {
    if (config.model.vocab_size) return;
    Config opened = config;
    open_tokens(opened, world, Use::training);
    config.model.vocab_size = opened.model.vocab_size;
    config.origins = opened.origins;
  } catch (const InputError& error) {
    config.warnings.push_back(
        fmt::format("a vocabulary of {} is assumed, because model.vocab_size is null and the data cannot tell: {}",
                    kByteVocabulary, error.what()));
  }

  std::optional<Index> known_train_samples(const Config& config) const override {
    if (config.data.source != DataSource::generated) return std::nullopt;
    return generated_samples(config);
  }
};

}  // namespace

const Task& next_token_prediction() {
  static const NextTokenPrediction task;
  return task;
}

std::map<std::string, std::string> tokenizer_files(const Config& config) {
  if (config.model.init_from) {
    if (FileTexts files = read_tokenizer_files(*config.model.init_from); !files.empty()) return files;
  }
  if (config.data.source == DataSource::generated) return {};
  const SplitPaths paths = find_token_files(config.data.path);
  return paths.is_text() ? byte_tokenizer_files() : read_tokenizer_files(paths.folder);
}

}  // namespace vit
