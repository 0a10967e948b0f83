// From a config to the tokens that a job trains on, those that it scores, and their listing.
#pragma once

#include "lib/data/task.hpp"
#include "lib/data/tokens/packing.hpp"
#include "lib/data/tokens/stream.hpp"

namespace vit {

struct TokenSplits {
  TokenStream train;
  TokenStream test;  // what an evaluation scores
  Listing listing;
  std::shared_ptr<const PackedSamples> train_samples;  // these two are null for plain text
  std::shared_ptr<const PackedSamples> test_samples;
  Index end_token = 0;  // of a plain document. Generated tokens take this one
};

// As Task::open. Each split that is needed fills a batch.
TokenSplits open_tokens(const Config& config, const DataRequest& request, const World& world);

// For `data.source: generated`.
inline Index generated_samples(const Config& config) { return std::max(kGeneratedSamples, config.train.batch_size); }

}  // namespace vit
