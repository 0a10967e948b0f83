#include "lib/data/images/image.hpp"

#include <bit>
#include <cmath>

#include "lib/data/images/decoders.hpp"

namespace vit {
namespace {

// Three channels of bytes, in any order in memory. Turning one changes its strides and moves nothing.
template <class Byte>
struct View {
  Byte* data;
  Index width;
  Index height;
  Index x_stride;
  Index y_stride;
  Index channel_stride;

  static View planar(Byte* data, Index width, Index height) { return {data, width, height, 1, width, width * height}; }

  Byte& at(Index channel, Index y, Index x) const {
    return data[channel * channel_stride + y * y_stride + x * x_stride];
  }
  View transposed() const { return {data, height, width, y_stride, x_stride, channel_stride}; }
  View mirrored() const { return {&at(0, 0, width - 1), width, height, -x_stride, y_stride, channel_stride}; }
  View part(const Box& box) const {
    return {&at(0, box.y.begin, box.x.begin), box.x.size(), box.y.size(), x_stride, y_stride, channel_stride};
  }
  View upside_down() const { return transposed().mirrored().transposed(); }
};
using Source = View<const std::uint8_t>;
using Target = View<std::uint8_t>;

Source upright(const DecodedImage& image) {
  Source view{image.bytes.data(), image.width, image.height, 3, 3 * image.width, 1};
  if (image.orientation > 4) view = view.transposed();
  const int turn = (image.orientation - 1) % 4;
  if (turn == 1 || turn == 2) view = view.mirrored();
  return turn >= 2 ? view.upside_down() : view;
}

double filter(Resample resample, double distance) {
  const double x = std::abs(distance);
  if (resample == Resample::bilinear) return std::max(0.0, 1 - x);
  if (x < 1) return (1.5 * x - 2.5) * x * x + 1;  // Keys' cubic, with a = -1/2
  return x < 2 ? (((x - 5) * x + 8) * x - 4) * -0.5 : 0;
}

constexpr int kOne = 1 << 22;  // of a weight. A byte takes 8 more bits, and overshoot and the sign one each

// The source pixels of one target pixel.
struct Taps {
  Index first;
  std::vector<int> weights;
};

// The filter widens when the image shrinks, so that every source pixel counts.
Taps taps_of(Index x, Index from_width, Index to_width, Resample resample) {
  const double scale = static_cast<double>(from_width) / static_cast<double>(to_width);
  const double stretch = std::max(scale, 1.0);
  const double reach = (resample == Resample::bilinear ? 1 : 2) * stretch;
  const double centre = (static_cast<double>(x) + 0.5) * scale;
  const Range span = Range{std::lround(centre - reach), std::lround(centre + reach)}.overlap({0, from_width});
  const auto weight = [&](Index i) { return filter(resample, (static_cast<double>(i) - centre + 0.5) / stretch); };
  double sum = 0;
  for (Index i = span.begin; i < span.end; ++i) sum += weight(i);
  Taps taps{span.begin, std::vector<int>(span.size())};
  for (Index i = 0; i < span.size(); ++i)
    taps.weights[i] = static_cast<int>(std::lround(weight(span.begin + i) / sum * kOne));
  return taps;
}

// Resizes each row to `width`, and keeps the middle of it. The views are copies, or each byte stored might have changed
// them.
void resize_rows(const Source from, Index width, const Target to, Resample resample) {
  const Index left = (width - to.width) / 2;
  const bool same = from.width == width;
  std::vector<Taps> taps(same ? 0 : to.width);
  for (Index x = 0; x < std::ssize(taps); ++x) taps[x] = taps_of(left + x, from.width, width, resample);
  for (Index y = 0; y < to.height; ++y) {
    for (Index x = 0; x < to.width; ++x) {
      if (same) {
        for (Index channel = 0; channel < 3; ++channel) to.at(channel, y, x) = from.at(channel, y, left + x);
        continue;
      }
      std::array sums{kOne / 2, kOne / 2, kOne / 2};
      for (Index i = taps[x].first; const int weight : taps[x].weights) {
        for (Index channel = 0; channel < 3; ++channel) sums[channel] += weight * from.at(channel, y, i);
        ++i;
      }
      for (Index channel = 0; channel < 3; ++channel) to.at(channel, y, x) = std::clamp(sums[channel] / kOne, 0, 255);
    }
  }
}

// Rows first and then columns, with bytes in between.
void resize_to(const Source& from, Index width, Index height, const Target& to, Resample resample) {
  if (from.height == height && height == to.height) return resize_rows(from, width, to, resample);
  std::vector<std::uint8_t> between(3 * to.width * from.height);
  resize_rows(from, width, Target::planar(between.data(), to.width, from.height), resample);
  resize_rows(Source::planar(between.data(), to.width, from.height).transposed(), height, to.transposed(), resample);
}

// The part of an image that is used, and the size that it is resized to before its centre is cut out.
struct Framing {
  Box box;
  Index width;
  Index height;

  Framing(Index from_width, Index from_height, const Resize& resize, const ChooseBox& choose)
      : box(choose ? choose(from_width, from_height) : Box{{0, from_height}, {0, from_width}}),
        width(choose ? resize.size : resize.before_crop()),
        height(width) {
    if (choose || resize.mode == CropMode::squash) return;
    const Index shorter = std::min(from_width, from_height);
    width = width * from_width / shorter;
    height = height * from_height / shorter;
  }

  // The most that a JPEG decoder can shrink the image by, and leave the box no smaller than it is going to be.
  int shrink() const {
    return static_cast<int>(
        std::bit_floor<std::uint64_t>(std::clamp<Index>(std::min(box.x.size() / width, box.y.size() / height), 1, 8)));
  }

  void apply(const Source& image, const Resize& resize, std::uint8_t* pixels, int shrunk = 1) const {
    const auto scaled = [&](Range range) { return Range{range.begin / shrunk, ceil_div(range.end, shrunk)}; };
    resize_to(image.part({scaled(box.y), scaled(box.x)}), width, height,
              Target::planar(pixels, resize.size, resize.size), resize.resample);
  }
};

Framing framing_of(const DecodedImage& image, const Resize& resize, const ChooseBox& choose) {
  const bool turned = image.orientation > 4;
  return {turned ? image.height : image.width, turned ? image.width : image.height, resize, choose};
}

}  // namespace

Index Resize::before_crop() const { return std::lround(static_cast<double>(size) / crop_pct); }

void load_image(const Extent& file, const Resize& resize, const ChooseBox& choose, std::uint8_t* pixels) {
  if (resize.draft && is_jpeg(file.text({0, kSignatureBytes}))) {
    const Framing framing = framing_of(decode_image(file, Decode::header), resize, choose);
    const DecodedImage image = decode_image(file, Decode::pixels, framing.shrink());
    const Source view = upright(image);
    if (framing.box.x.end > view.width * framing.shrink() || framing.box.y.end > view.height * framing.shrink())
      file.refuse("the file has changed while it was read");
    return framing.apply(view, resize, pixels, framing.shrink());
  }
  const DecodedImage image = decode_image(file, Decode::pixels);
  framing_of(image, resize, choose).apply(upright(image), resize, pixels);
}

void resize_image(const std::uint8_t* from, Index from_size, const Resize& resize, const ChooseBox& choose,
                  std::uint8_t* pixels) {
  if (!choose && resize.size == from_size && resize.before_crop() == from_size)
    return static_cast<void>(std::copy_n(from, 3 * from_size * from_size, pixels));
  Framing(from_size, from_size, resize, choose).apply(Source::planar(from, from_size, from_size), resize, pixels);
}

void check_image(const Extent& file, Check check) {
  // A JPEG or a PNG that lacks its format's last bytes is cut short, or has something harmless after them.
  const std::string end = file.text({file.size() - 8, file.size()});
  const bool seems_whole = end.ends_with("\xFF\xD9") || end.starts_with("IEND");
  constexpr int kCheapest = 8;  // a JPEG's data is all read at any scale
  decode_image(file, check == Check::quick && seems_whole ? Decode::header : Decode::pixels, kCheapest);
}

}  // namespace vit
