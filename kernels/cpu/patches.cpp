#include "kernels/cpu/kernels.hpp"
#include "kernels/cpu/memory.hpp"

namespace vit::cpu {
namespace {

// Fills a row of [channel, y, x] for each of one image's patches. A stem's patches are single pixels, so no patch may
// cost a division.
void cut_patches(const ExtractPatches& op, const Crop& crop, Range numbers, const Tensor& patches) {
  const Index side = op.patch_size;
  const Index grid = op.image_size / side;
  const Index first = std::clamp<Index>(0, numbers.begin, numbers.end);  // that is not negative
  std::fill_n(patches.row(0), (first - numbers.begin) * patches.cols, 0.0F);
  for (Index channel = 0; channel < 3; ++channel) {
    const float scale = 1 / (255 * op.std[channel]);
    const float offset = -op.mean[channel] / op.std[channel];
    Index top = first / grid * side;
    Index left = first % grid * side;
    for (Index number = first; number < numbers.end; ++number) {
      float* out = patches.row(number - numbers.begin) + channel * side * side;
      for (Index y = top; y < top + side; ++y) {
        for (Index x = left; x < left + side; ++x) {
          *out++ = static_cast<float>(image_byte(op, crop, channel, y, x)) * scale + offset;
        }
      }
      left = left + side < grid * side ? left + side : 0;
      if (left == 0) top += side;
    }
  }
}

}  // namespace

void extract_patches(const ExtractPatches& op, Range rows) {
  static thread_local Workspace workspace;
  const Index each = op.numbers.size();
  for (Index r = rows.begin; r < rows.end;) {
    const Index count = std::min(rows.end - r, each - r % each);
    const Index first = op.numbers.begin + r % each;
    const Tensor patches = workspace.matrix(count, 3 * op.patch_size * op.patch_size);
    cut_patches(op, op.crops[r / each], {first, first + count}, patches);
    copy({.from = patches.col_range({op.first_feature, op.first_feature + op.patches.cols}),
          .to = op.patches.row_range({r, r + count})},
         {0, count});
    r += count;
  }
}

}  // namespace vit::cpu
