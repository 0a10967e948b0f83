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

FileTexts tokenizer_files(const Config& config, const StoredModel& model) {
  if (!model.folder.empty()) {
    if (FileTexts files = read_tokenizer_files(model.folder); !files.empty()) return files;
  }
  if (config.data.source == DataSource::generated) return {};
  const SplitPaths paths = find_token_files(config.data.path);
  return paths.is_text() ? byte_tokenizer_files() : read_tokenizer_files(paths.folder);
}

class TokenData final : public Data {
 public:
  TokenData(TokenSplits splits, Vocabulary vocabulary)
      : Data(std::move(splits.listing)), splits_{splits.train, splits.test}, vocabulary_(std::move(vocabulary)) {}

  const TokenSplits& splits() const { return splits_; }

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

 private:
  TokenSplits splits_;
  Vocabulary vocabulary_;
};

class NextTokenPrediction final : public Task {
 public:
  Words words() const override { return {"sequence", "tokens", nullptr}; }
  BatchShape batch_shape(const Config& /*config*/) const override { return {.target_per_token = true}; }
  Figures figures(double loss) const override { return {{"perplexity", std::exp(loss)}}; }

  std::shared_ptr<const Data> open(const Config& config, const DataRequest& request,
                                   const World& world) const override {
    TokenSplits splits = open_tokens(config, request, world);
    Listing& listing = splits.listing;
    listing.summary = splits.train.size() == 0
                          ? counted(splits.test.size(), "test token")
                          : fmt::format("{} training and {} test tokens", format_count(splits.train.size()),
                                        format_count(splits.test.size()));
    listing.checksum = checksum(listing.summary);
    world.together([&] {
      if (world.rank() == 0) listing.tokenizer = tokenizer_files(config, request.model);
    });
    const Config sized = with_listing(config, listing);
    return std::make_shared<TokenData>(splits,
                                       Vocabulary{sized.model.vocab_size.value(), sized.quote("model.vocab_size")});
  }

  Listing find_sizes(const Config& config, const DataRequest& request, const World& world) const override try {
    if (config.model.vocab_size) return {};
    return {.sizes = open_tokens(config, request, world).listing.sizes};
  } catch (const InputError& error) {
    return {.warnings = {fmt::format(
                "a vocabulary of {} is assumed, because model.vocab_size is null and the data cannot tell: {}",
                kByteVocabulary, error.what())}};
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

const TokenSplits& token_splits(const Data& data) { return dynamic_cast<const TokenData&>(data).splits(); }

}  // namespace vit
