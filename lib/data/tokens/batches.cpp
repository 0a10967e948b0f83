#include "lib/data/tokens/batches.hpp"

#include "lib/data/tokens/permutation.hpp"

namespace vit {
namespace {

class TokenBatches final : public BatchSource {
 public:
  TokenBatches(TokenStream stream, Vocabulary vocabulary, const Config& config, Phase phase)
      : stream_(std::move(stream)),
        vocabulary_(std::move(vocabulary)),
        length_(config.sequence_length()),
        windows_(count_windows(stream_.size(), length_, phase)),
        batch_size_(config.train.batch_size),
        batches_per_epoch_(count_batches(windows_, batch_size_, phase == Phase::training && config.data.drop_last)),
        seed_(config.seed),
        shuffles_(phase == Phase::training && config.data.shuffle) {}

  Index batches_per_epoch() const override { return batches_per_epoch_; }
  Index targets() const override { return std::min(windows_ * length_, stream_.size() - 1); }
  bool may_find_damage() const override { return true; }

  void read(Index number, const Needs& needs_of, Batch& batch) override {
    const Index first = number % batches_per_epoch_ * batch_size_;
    const Permutation order{windows_, seed_, static_cast<std::uint32_t>(number / batches_per_epoch_)};
    batch.size = std::min(batch_size_, windows_ - first);
    const BatchNeeds needs = needs_of(batch.size);
    batch.targets.clear();
    batch.records.clear();
    for (Index position = first + needs.samples.begin; position < first + needs.samples.end; ++position)
      append((shuffles_ ? order(position) : position) * length_ + needs.tokens.begin, needs.tokens.size(), batch);
  }

 private:
  void append(Index first, Index count, Batch& batch) {
    const Index targets = std::clamp<Index>(stream_.size() - 1 - first, 0, count);
    tokens_.resize(targets + 1);
    if (targets > 0) stream_.read(first, tokens_, vocabulary_);
    for (Index i = 0; i < count; ++i) {
      batch.records.push_back(i < targets ? static_cast<std::int32_t>(tokens_[i]) : 0);
      batch.targets.push_back({i < targets ? static_cast<std::int32_t>(tokens_[i + 1]) : kNoLabel});
    }
  }

  TokenStream stream_;
  Vocabulary vocabulary_;
  Index length_;
  Index windows_;
  Index batch_size_;
  Index batches_per_epoch_;
  std::uint64_t seed_;
  bool shuffles_;
  std::vector<Index> tokens_;
};

}  // namespace

Index count_windows(Index tokens, Index length, Phase phase) {
  const Index targets = std::max<Index>(tokens - 1, 0);
  return phase == Phase::training ? targets / length : ceil_div(targets, length);
}

std::unique_ptr<BatchSource> token_batches(const TokenStream& stream, const Vocabulary& vocabulary,
                                           const Config& config, Phase phase) {
  return std::make_unique<TokenBatches>(stream, vocabulary, config, phase);
}

}  // namespace vit
