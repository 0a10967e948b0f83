#include "lib/data/tokens/task.hpp"

#include <fmt/format.h>

#include <cmath>

#include "lib/data/tokens/batches.hpp"
#include "lib/data/tokens/splits.hpp"
#include "lib/data/tokens/tokenizer.hpp"

namespace vit {
namespace {

class TokenData final : public Data {
 public:
  TokenData(TokenSplits splits, Vocabulary vocabulary)
      : Data(std::move(splits.listing)),
        splits_{splits.train, splits.test, {}, splits.train_samples, splits.test_samples, splits.end_token},
        vocabulary_(std::move(vocabulary)) {}

  const TokenSplits& splits() const { return splits_; }

  std::unique_ptr<BatchSource> batches(const Config& config, Phase phase, Index /*threads*/) const override {
    return token_batches(splits_, vocabulary_, config, phase);
  }

  std::vector<Tokens> prompts(const Config& config) const override {
    return held_out_prompts(splits_, vocabulary_, config);
  }

  std::function<std::string(const Tokens&)> decoder(const FileTexts& files) const override {
    return [tokenizer = Tokenizer(files, "the model")](const Tokens& tokens) { return tokenizer.decode(tokens); };
  }

  std::vector<std::string> check(const World& /*world*/, Index /*threads*/) const override { return {}; }  // `open` has

 private:
  TokenSplits splits_;
  Vocabulary vocabulary_;
};

class NextTokenPrediction final : public Task {
 public:
  Words words() const override { return {"sequence", "tokens", nullptr}; }
  BatchShape batch_shape(const Config& config) const override {
    return {.target_per_token = true, .has_positions = config.data.isolate_documents == true};
  }
  Figures figures(double loss) const override { return {{"perplexity", std::exp(loss)}}; }

  std::shared_ptr<const Data> open(const Config& config, const DataRequest& request,
                                   const World& world) const override {
    TokenSplits splits = open_tokens(config, request, world);
    const Config sized = with_listing(config, splits.listing);
    return std::make_shared<TokenData>(std::move(splits),
                                       Vocabulary{sized.model.vocab_size.value_or(0), sized.quote("model.vocab_size")});
  }

  Listing find_sizes(const Config& config, const DataRequest& /*request*/, const World& world) const override try {
    if (config.model.vocab_size) return {};
    return {.sizes =
                open_tokens(config, {.is_own = true}, world).listing.sizes};  // so that it reads no more than it must
  } catch (const InputError& error) {
    throw InputError(fmt::format("set model.vocab_size, since the data cannot tell it: {}", error.what()));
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
