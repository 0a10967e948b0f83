#include "lib/data/images/effects.hpp"

#include <array>
#include <cmath>
#include <numbers>
#include <span>
#include <vector>

namespace vit {
namespace {

using Bytes = std::span<std::uint8_t>;
using OwnBytes = std::vector<std::uint8_t>;

template <class Function>
void map_bytes(Bytes bytes, const Function& function) {
  std::array<std::uint8_t, 256> table{};
  for (int value = 0; value < 256; ++value) table[value] = std::clamp(static_cast<int>(function(value)), 0, 255);
  for (std::uint8_t& byte : bytes) byte = table[byte];
}

void auto_contrast(Bytes plane) {
  const auto [darkest, lightest] = std::minmax_element(plane.begin(), plane.end());
  if (*darkest == *lightest) return;
  const double scale = 255.0 / (*lightest - *darkest);
  const double offset = *darkest * scale;
  map_bytes(plane, [&](int value) { return value * scale - offset; });
}

void equalize(Bytes plane) {
  std::array<Index, 257> below{};  // how many bytes are below each value
  for (const std::uint8_t byte : plane) ++below[byte + 1];
  for (int value = 1; value < 256; ++value) below[value] += below[value - 1];
  const Index step = below[*std::max_element(plane.begin(), plane.end())] / 255;
  if (step > 0) map_bytes(plane, [&](int value) { return (below[value] + step / 2) / step; });
}

OwnBytes grey(Bytes image) {
  const std::size_t area = image.size() / 3;
  OwnBytes out(image.size());
  for (std::size_t i = 0; i < area; ++i) {
    out[i] = out[area + i] = out[2 * area + i] =
        (19595 * image[i] + 38470 * image[area + i] + 7471 * image[2 * area + i] + 32768) / 65536;  // ITU-R 601
  }
  return out;
}

OwnBytes mean_grey(Bytes image) {
  double sum = 0;
  for (const std::uint8_t byte : grey(image)) sum += byte;
  return OwnBytes(image.size(), std::lround(sum / static_cast<double>(image.size())));
}

// A pixel counts five times as much as each of its eight neighbours. The border stays.
OwnBytes smoothed(Bytes image, Index size) {
  OwnBytes out(image.begin(), image.end());
  for (Index row = 0; row < 3 * size; ++row) {
    if (row % size == 0 || row % size == size - 1) continue;
    for (Index i = row * size + 1; i < (row + 1) * size - 1; ++i) {
      int sum = 4 * image[i];
      for (const Index middle : {i - size, i, i + size}) sum += image[middle - 1] + image[middle] + image[middle + 1];
      out[i] = (sum + 6) / 13;
    }
  }
  return out;
}

// Moves the image away from a duller one, or towards it.
void enhance(Bytes image, const OwnBytes& dull, double level) {
  const auto factor = static_cast<float>(1 + 0.9 * level);
  for (std::size_t i = 0; i < image.size(); ++i) {
    const float value = static_cast<float>(dull[i]) + factor * static_cast<float>(image[i] - dull[i]);
    image[i] = static_cast<std::uint8_t>(std::clamp(value, 0.0F, 255.0F));
  }
}

// The point (x, y) shows what was at (m0 x + m1 y + m2, m3 x + m4 y + m5), interpolated, or grey from outside.
void warp(Bytes image, Index size, const std::array<double, 6>& m) {
  const OwnBytes from(image.begin(), image.end());
  std::fill(image.begin(), image.end(), 128);
  struct Between {
    Index low;
    Index high;
    double part;
  };
  const auto between = [&](double place) {
    const Index high = std::lround(place);  // a pixel's centre is at a half
    return Between{std::max<Index>(high - 1, 0), std::min(high, size - 1), place + 0.5 - static_cast<double>(high)};
  };
  for (Index row = 0; row < size; ++row) {
    for (Index col = 0; col < size; ++col) {
      const double x = static_cast<double>(col) + 0.5;
      const double y = static_cast<double>(row) + 0.5;
      const double from_x = m[0] * x + m[1] * y + m[2];
      const double from_y = m[3] * x + m[4] * y + m[5];
      if (std::min(from_x, from_y) < 0 || std::max(from_x, from_y) >= static_cast<double>(size)) continue;
      const Between across = between(from_x);
      const Between down = between(from_y);
      for (Index channel = 0; channel < 3; ++channel) {
        const auto in_row = [&](Index from_row) {
          const std::uint8_t* bytes = &from[(channel * size + from_row) * size];
          return bytes[across.low] + (bytes[across.high] - bytes[across.low]) * across.part;
        };
        const double top = in_row(down.low);
        image[(channel * size + row) * size + col] =
            static_cast<std::uint8_t>(top + (in_row(down.high) - top) * down.part);
      }
    }
  }
}

void rotate(Bytes image, Index size, double degrees) {
  const double cos = std::cos(degrees * std::numbers::pi / 180);
  const double sin = std::sin(degrees * std::numbers::pi / 180);
  const double centre = static_cast<double>(size) / 2;
  warp(image, size, {cos, -sin, centre * (1 - cos + sin), sin, cos, centre * (1 - sin - cos)});
}

}  // namespace

void apply_effect(Effect effect, double level, Index size, std::uint8_t* pixels) {
  const Bytes image(pixels, 3 * size * size);
  const auto each_plane = [&](void (*change)(Bytes)) {
    for (Index channel = 0; channel < 3; ++channel) change(image.subspan(channel * size * size, size * size));
  };
  const auto up_to = [&](int most) { return static_cast<int>(std::abs(level) * most); };
  const double distance = 0.45 * level * static_cast<double>(size);
  switch (effect) {
    case Effect::auto_contrast: return each_plane(auto_contrast);
    case Effect::equalize: return each_plane(equalize);
    case Effect::invert: return map_bytes(image, [](int value) { return 255 - value; });
    case Effect::posterize: return map_bytes(image, [&](int value) { return value - value % (16 << up_to(4)); });
    case Effect::solarize:
      return map_bytes(image, [&](int value) { return value < 256 - up_to(256) ? value : 255 - value; });
    case Effect::solarize_add:
      return map_bytes(image, [&](int value) { return value < 128 ? value + up_to(110) : value; });
    case Effect::colour: return enhance(image, grey(image), level);
    case Effect::contrast: return enhance(image, mean_grey(image), level);
    case Effect::brightness: return enhance(image, OwnBytes(image.size()), level);
    case Effect::sharpness: return enhance(image, smoothed(image, size), level);
    case Effect::rotate: return rotate(image, size, 30 * level);
    case Effect::shear_x: return warp(image, size, {1, 0.3 * level, 0, 0, 1, 0});
    case Effect::shear_y: return warp(image, size, {1, 0, 0, 0.3 * level, 1, 0});
    case Effect::translate_x: return warp(image, size, {1, 0, distance, 0, 1, 0});
    case Effect::translate_y: return warp(image, size, {1, 0, 0, 0, 1, distance});
  }
}

}  // namespace vit
