#include "lib/data/tokens/packing.hpp"

#include <algorithm>
#include <numeric>
#include <set>

namespace vit {

PackedSamples::PackedSamples(std::vector<Conversation> conversations, Index length) {
  std::ranges::sort(conversations, {}, [](const Conversation& one) { return std::pair(-one.tokens, one.first); });
  std::vector<std::vector<Conversation>> samples;
  std::set<std::pair<Index, Index>> rooms;  // each sample's free positions, and its number
  for (const Conversation& one : conversations) {
    const auto fit = rooms.lower_bound({one.positions(), 0});
    const auto [room, sample] =
        fit != rooms.end() ? rooms.extract(fit).value() : std::pair(length, std::ssize(samples));
    if (sample == std::ssize(samples)) samples.emplace_back();
    samples[sample].push_back(one);
    rooms.emplace(room - one.positions(), sample);
  }

  // Without shuffling, they then come about in the order of the file, and not in that of their lengths.
  for (std::vector<Conversation>& sample : samples) std::ranges::sort(sample, {}, &Conversation::first);
  std::ranges::sort(samples, {}, [](const auto& sample) { return sample[0].first; });
  for (const std::vector<Conversation>& sample : samples) {
    conversations_.insert(conversations_.end(), sample.begin(), sample.end());
    starts_.push_back(std::ssize(conversations_));
  }
}

Index PackedSamples::targets() const {
  return std::transform_reduce(conversations_.begin(), conversations_.end(), Index{0}, std::plus(),
                               [](const Conversation& one) { return one.targets; });
}

Index PackedSamples::positions() const {
  return std::transform_reduce(conversations_.begin(), conversations_.end(), Index{0}, std::plus(),
                               [](const Conversation& one) { return one.positions(); });
}

}  // namespace vit
