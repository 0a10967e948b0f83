// Packs whole conversations into samples.
#pragma once

#include <span>
#include <vector>

#include "lib/data/tokens/token_file.hpp"

namespace vit {

// Best fit, longest first. The samples are the same in every epoch and on every layout, and only their order is drawn.
class PackedSamples {
 public:
  PackedSamples(std::vector<Conversation> conversations, Index length);  // which each of them fits in

  Index size() const { return std::ssize(starts_) - 1; }
  std::span<const Conversation> operator[](Index sample) const {
    return std::span(conversations_).subspan(starts_[sample], starts_[sample + 1] - starts_[sample]);
  }
  const std::vector<Conversation>& conversations() const { return conversations_; }

  Index targets() const;
  Index positions() const;

 private:
  std::vector<Conversation> conversations_;  // sample by sample
  std::vector<Index> starts_{0};
};

}  // namespace vit
