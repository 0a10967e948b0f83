#include "lib/data/images/augment.hpp"

#include <cmath>
#include <numbers>

#include "lib/data/images/effects.hpp"

namespace vit {
namespace {

// Strictly between 0 and 1.
double uniform(std::uint32_t word) { return (word + 0.5) * 0x1p-32; }

double random_cosine(std::uint32_t word) { return std::cos(2 * std::numbers::pi * uniform(word)); }

// Box and Muller.
double normal(std::uint32_t first, std::uint32_t second) {
  return std::sqrt(-2 * std::log(uniform(first))) * random_cosine(second);
}

// Beta(alpha, alpha). The same polar method gives Student's t with 2 alpha degrees of freedom, of which this is a
// function, so no draw is rejected.
double symmetric_beta(double alpha, std::uint32_t first, std::uint32_t second) {
  const double t = std::sqrt(std::expm1(-std::log(uniform(first)) / alpha)) * random_cosine(second);
  return (1 + std::sin(std::atan(t))) / 2;
}

// Calls visit(place in [channel, y, x]).
template <class Visit>
void for_each_byte(const Box& box, Index size, const Visit& visit) {
  for (Index channel = 0; channel < 3; ++channel) {
    for (Index y = box.y.begin; y < box.y.end; ++y) {
      for (Index x = box.x.begin; x < box.x.end; ++x) visit((channel * size + y) * size + x);
    }
  }
}

}  // namespace

bool Augmenter::uses(Augment kind) const { return std::find(kinds_.begin(), kinds_.end(), kind) != kinds_.end(); }

bool Augmenter::needs_host() const {
  return uses(Augment::random_resized_crop) || uses(Augment::rand_augment) || uses(Augment::erase) ||
         uses(Augment::mixup) || uses(Augment::cutmix);
}

RandomStream Augmenter::stream(Purpose purpose, Index part) const {
  return {static_cast<std::uint64_t>(config_.seed), purpose, static_cast<std::uint32_t>(part)};
}

// Szegedy et al., as torchvision has it: a share of the area, whose sides are at most 4 to 3. If ten draws do not fit,
// it is the largest such box in the centre.
ChooseBox Augmenter::resized_crop(Index step, Index position) const {
  if (!uses(Augment::random_resized_crop)) return {};
  return [this, step, position](Index image_width, Index image_height) -> Box {
    constexpr Index kAttempts = 10;
    const std::vector<double>& scale = config_.data.crop_scale;
    for (Index attempt = 0; attempt < kAttempts; ++attempt) {
      const RandomWords words = stream(Purpose::resized_crop, attempt).draw(step, position);
      const double area =
          std::lerp(scale[0], scale[1], uniform(words[0])) * static_cast<double>(image_width * image_height);
      const double aspect = std::pow(4.0 / 3, 2 * uniform(words[1]) - 1);
      const Index width = std::lround(std::sqrt(area * aspect));
      const Index height = std::lround(std::sqrt(area / aspect));
      if (std::min(width, height) < 1 || width > image_width || height > image_height) continue;
      const Index top = pick(words[2], image_height - height + 1);
      const Index left = pick(words[3], image_width - width + 1);
      return {{top, top + height}, {left, left + width}};
    }
    const auto centred = [](Index side, Index other) {
      const Index length = std::min(side, (4 * other + 1) / 3);
      return Range{(side - length) / 2, (side - length) / 2 + length};
    };
    return {centred(image_height, image_width), centred(image_width, image_height)};
  };
}

Crop Augmenter::framing(Index step, Index position) const {
  const RandomWords words = stream(Purpose::augment).draw(step, position);
  const Index padding = uses(Augment::crop) ? config_.data.crop_padding : 0;
  const auto shift = [&](std::uint32_t word) {
    return static_cast<std::int32_t>(pick(word, 2 * padding + 1) - padding);
  };
  return {.shift_x = shift(words[0]),
          .shift_y = shift(words[1]),
          .flip = static_cast<std::int32_t>(uses(Augment::flip) ? pick(words[2], 2) : 0)};
}

void Augmenter::alter(Index step, Index position, std::uint8_t* pixels) const {
  frame(framing(step, position), pixels);
  if (uses(Augment::rand_augment)) rand_augment(step, position, pixels);
  if (uses(Augment::erase)) erase(step, position, pixels);
}

// As ExtractPatches does it.
void Augmenter::frame(const Crop& framing, std::uint8_t* pixels) const {
  const Index side = size();
  const std::vector<std::uint8_t> stored(pixels, pixels + 3 * side * side);
  const auto inside = [&](Index shift) { return Range{-shift, side - shift}.overlap({0, side}); };
  const Index offset = framing.shift_y * side + framing.shift_x;
  std::fill_n(pixels, stored.size(), 0);
  for_each_byte({inside(framing.shift_y), inside(framing.shift_x)}, side,
                [&](Index i) { pixels[i] = stored[i + offset]; });
  for (Index row = 0; framing.flip != 0 && row < 3 * side; ++row)
    std::reverse(pixels + row * side, pixels + (row + 1) * side);
}

// Cubuk et al., in the form that DeiT's recipe uses: each operation is skipped half of the time, and its magnitude is
// a little noisy.
void Augmenter::rand_augment(Index step, Index position, std::uint8_t* pixels) const {
  for (Index op = 0; op < config_.data.rand_augment_ops; ++op) {
    const RandomWords words = stream(Purpose::rand_augment, op).draw(step, position);
    if (pick(words[0], 2) == 0) continue;
    const double magnitude =
        std::clamp(config_.data.rand_augment_magnitude + normal(words[2], words[3]) / 2, 0.0, 10.0);
    const double sign = words[0] % 2 == 0 ? 1 : -1;
    apply_effect(static_cast<Effect>(pick(words[1], kEffects)), sign * magnitude / 10, size(), pixels);
  }
}

// Zhong et al.: noise over 2% to a third of the image, in a box whose sides are at most 10 to 3.
void Augmenter::erase(Index step, Index position, std::uint8_t* pixels) const {
  constexpr Index kAttempts = 10;
  const RandomWords first = stream(Purpose::erase).draw(step, position);
  if (uniform(first[0]) >= config_.data.erase_prob) return;
  for (Index attempt = 1; attempt <= kAttempts; ++attempt) {
    const RandomWords words = stream(Purpose::erase, attempt).draw(step, position);
    const double area = std::lerp(0.02, 1.0 / 3, uniform(words[0])) * static_cast<double>(size() * size());
    const double aspect = std::pow(0.3, 2 * uniform(words[1]) - 1);
    const Index height = std::lround(std::sqrt(area * aspect));
    const Index width = std::lround(std::sqrt(area / aspect));
    if (std::max(height, width) >= size()) continue;
    const Index top = pick(words[2], size() - height + 1);
    const Index left = pick(words[3], size() - width + 1);
    const RandomStream noise{std::uint64_t{first[1]} << 32U | first[2], Purpose::erase};
    RandomWords bytes{};
    Index count = 0;
    return for_each_byte({{top, top + height}, {left, left + width}}, size(), [&](Index i) {
      if (count % 16 == 0) bytes = noise.draw(0, count);
      pixels[i] = static_cast<std::uint8_t>(bytes[count / 4 % 4] >> (count % 4 * 8));
      ++count;
    });
  }
}

// Mixup is from Zhang et al., and CutMix from Yun et al. Partners are mutual, so a rank that has both reads each once.
Mix Augmenter::choose_mix(Index step, Index position, Index batch_size) const {
  Mix mix{.partner = batch_size - 1 - position};
  if ((!uses(Augment::mixup) && !uses(Augment::cutmix)) || mix.partner == position) return mix;
  const RandomWords words = stream(Purpose::mix).draw(step, position);
  if (uses(Augment::mixup) && (!uses(Augment::cutmix) || pick(words[0], 2) == 0)) {
    mix.share = static_cast<float>(symmetric_beta(config_.data.mixup_alpha, words[1], words[2]));
    return mix;
  }
  const double area = symmetric_beta(config_.data.cutmix_alpha, words[1], words[2]);
  const Index side = std::lround(std::sqrt(area) * static_cast<double>(size()));
  const auto around = [&](std::uint32_t word) {
    const Index start = pick(word, size()) - side / 2;
    return Range{start, start + side}.overlap({0, size()});
  };
  const RandomWords centre = stream(Purpose::mix, 1).draw(step, position);
  mix.box = {around(centre[0]), around(centre[1])};
  mix.share = static_cast<float>(mix.box->y.size() * mix.box->x.size()) / static_cast<float>(size() * size());
  return mix;
}

void Augmenter::mix(const Mix& mix, const std::uint8_t* own, const std::uint8_t* partner, std::uint8_t* out) const {
  const Index bytes = 3 * size() * size();
  if (mix.box) {
    std::copy_n(own, bytes, out);
    return for_each_byte(*mix.box, size(), [&](Index i) { out[i] = partner[i]; });
  }
  constexpr int kOne = 1 << 16;
  const auto weight = static_cast<int>(std::lround(mix.share * kOne));
  for (Index i = 0; i < bytes; ++i) out[i] = (own[i] * (kOne - weight) + partner[i] * weight + kOne / 2) / kOne;
}

}  // namespace vit
