#include "lib/data/tokens/batches.hpp"

#include "lib/base/error.hpp"
#include "lib/data/tokens/conversations.hpp"
#include "lib/data/tokens/permutation.hpp"

namespace vit {
namespace {

class TokenBatches final : public BatchSource {
 public:
  TokenBatches(const TokenSplits& data, Vocabulary vocabulary, const Config& config, Phase phase)
      : stream_(phase == Phase::training ? data.train : data.test),
        packed_(phase == Phase::training ? data.train_samples : data.test_samples),
        vocabulary_(std::move(vocabulary)),
        length_(config.sequence_length()),
        samples_(packed_ ? packed_->size() : count_windows(stream_.size(), length_, phase)),
        batch_size_(config.train.batch_size),
        batches_per_epoch_(count_batches(samples_, batch_size_, phase == Phase::training && config.data.drop_last)),
        end_token_(data.end_token),
        seed_(config.seed),
        shuffles_(phase == Phase::training && config.data.shuffle),
        isolates_(config.data.isolate_documents == true) {}

  Index batches_per_epoch() const override { return batches_per_epoch_; }
  Index targets() const override {
    return packed_ ? packed_->targets() : std::min(samples_ * length_, stream_.size() - 1);
  }
  bool may_find_damage() const override { return true; }

  void read(Index number, const Needs& needs_of, Batch& batch) override {
    const Index first = number % batches_per_epoch_ * batch_size_;
    const Permutation order{samples_, seed_, static_cast<std::uint32_t>(number / batches_per_epoch_)};
    const auto sample_at = [&](Index place) { return shuffles_ ? order(first + place) : first + place; };
    batch.size = std::min(batch_size_, samples_ - first);
    const BatchNeeds needs = needs_of(batch.size);
    batch.targets.clear();
    batch.records.clear();
    batch.positions.clear();
    for (Index place = needs.samples.begin; place < needs.samples.end; ++place) {
      inputs_.clear();
      labels_.clear();
      positions_.clear();
      packed_ ? read_conversations(sample_at(place)) : read_window(sample_at(place));
      inputs_.resize(length_, 0);
      labels_.resize(length_, kNoLabel);
      positions_.resize(length_, kPadding);
      for (Index token = needs.tokens.begin; token < needs.tokens.end; ++token) {
        batch.records.push_back(static_cast<std::int32_t>(inputs_[token]));
        batch.targets.push_back({static_cast<std::int32_t>(labels_[token])});
      }
      if (isolates_) batch.positions.insert(batch.positions.end(), positions_.begin(), positions_.end());
    }
    if (!packed_) return;
    Index targets = 0;
    Index tokens = 0;
    for (Index place = 0; place < batch.size; ++place) {
      for (const Conversation& one : (*packed_)[sample_at(place)]) {
        targets += one.targets;
        tokens += one.positions();
      }
    }
    batch.target_count = targets;
    batch.token_count = tokens;
  }

 private:
  void append(Index first, Index positions) {
    tokens_.resize(positions + 1);
    stream_.read(first, tokens_, vocabulary_);
    inputs_.insert(inputs_.end(), tokens_.begin(), tokens_.end() - 1);
    labels_.insert(labels_.end(), tokens_.begin() + 1, tokens_.end());
  }

  // A document that a window cuts starts at position 0 again in the next.
  void read_window(Index window) {
    append(window * length_, std::min(length_, stream_.size() - 1 - window * length_));
    for (std::int32_t position = 0; const Index token : inputs_) {
      positions_.push_back(position);
      position = token == end_token_ ? 0 : position + 1;
    }
  }

  void read_conversations(Index sample) {
    for (const Conversation& one : (*packed_)[sample]) {
      append(one.first, one.positions());
      const std::vector<Index> marks = marks_of(stream_, one);
      if (std::ranges::count(marks, 1) != one.targets)
        throw InputError(stream_.source->place(one.first) +
                         " starts a conversation with other targets than the file's table counts");
      for (std::int32_t position = 0; const Index mark : marks) {
        if (mark == 0) labels_[positions_.size()] = kNoLabel;
        positions_.push_back(position++);
      }
    }
  }

  TokenStream stream_;
  std::shared_ptr<const PackedSamples> packed_;
  Vocabulary vocabulary_;
  Index length_;
  Index samples_;
  Index batch_size_;
  Index batches_per_epoch_;
  Index end_token_;
  std::uint64_t seed_;
  bool shuffles_;
  bool isolates_;
  std::vector<Index> tokens_;
  std::vector<Index> inputs_;  // these three are of one whole sample
  std::vector<Index> labels_;
  std::vector<std::int32_t> positions_;
};

}  // namespace

Index count_windows(Index tokens, Index length, Phase phase) {
  const Index targets = std::max<Index>(tokens - 1, 0);
  return phase == Phase::training ? targets / length : ceil_div(targets, length);
}

std::unique_ptr<BatchSource> token_batches(const TokenSplits& data, const Vocabulary& vocabulary, const Config& config,
                                           Phase phase) {
  return std::make_unique<TokenBatches>(data, vocabulary, config, phase);
}

std::vector<Tokens> held_out_prompts(const TokenSplits& data, const Vocabulary& vocabulary, const Config& config) {
  constexpr Index kPlainPrompt = 32;
  const Index count = config.train.sample_prompts;
  std::vector<Tokens> prompts;
  const auto add = [&](Index first, Index length) {
    std::vector<Index> tokens(length);
    data.test.read(first, tokens, vocabulary);
    prompts.emplace_back(tokens.begin(), tokens.end());
  };
  if (!data.test_samples) {
    const Index length = std::min({kPlainPrompt, ceil_div(config.sequence_length(), 2), data.test.size()});
    for (Index i = 0; i < count; ++i) add(i * (data.test.size() - length) / count, length);
    return prompts;
  }
  const std::vector<Conversation>& all = data.test_samples->conversations();
  std::vector<Conversation> first(std::min(count, std::ssize(all)));
  std::ranges::partial_sort_copy(all, first, {}, &Conversation::first, &Conversation::first);
  for (const Conversation& one : first) {
    const std::vector<Index> marks = marks_of(data.test, one);
    add(one.first, std::min(one.positions(), 1 + (std::ranges::find(marks, 1) - marks.begin())));
  }
  return prompts;
}

}  // namespace vit
