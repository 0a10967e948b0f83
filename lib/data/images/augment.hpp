// What happens to a training image before the model sees it. Every choice is drawn from the step and the image's
// position in the global batch.
#pragma once

#include <cstdint>

#include "kernels/ops.hpp"
#include "lib/data/images/image.hpp"

namespace vit {

// How an image takes in another of its batch. With no share it stays as it is.
struct Mix {
  Index partner = 0;       // its position
  float share = 0;         // the partner's, of the pixels and of the target
  std::optional<Box> box;  // what CutMix takes from it; mixup blends all pixels
};

class Augmenter {
 public:
  Augmenter(const Config& config, std::vector<Augment> kinds) : config_(config), kinds_(std::move(kinds)) {}

  // A crop and a flip alone are left to the backend, which does them as it cuts patches.
  bool needs_host() const;

  ChooseBox resized_crop(Index step, Index position) const;  // empty without that augmentation

  // Only the shifts and the flip are set.
  Crop framing(Index step, Index position) const;

  // Crop, flip, RandAugment and erasing, in that order, on [channel, y, x].
  void alter(Index step, Index position, std::uint8_t* pixels) const;

  Mix choose_mix(Index step, Index position, Index batch_size) const;
  void mix(const Mix& mix, const std::uint8_t* own, const std::uint8_t* partner, std::uint8_t* out) const;

 private:
  bool uses(Augment kind) const;
  Index size() const { return config_.model.image_size; }
  RandomStream stream(Purpose purpose, Index part = 0) const;
  void frame(const Crop& framing, std::uint8_t* pixels) const;
  void rand_augment(Index step, Index position, std::uint8_t* pixels) const;
  void erase(Index step, Index position, std::uint8_t* pixels) const;

  const Config& config_;
  std::vector<Augment> kinds_;
};

}  // namespace vit
