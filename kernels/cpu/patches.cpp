#include "kernels/cpu/kernels.hpp"
#include "kernels/cpu/memory.hpp"

namespace vit::cpu {
namespace {

// Fills [channel, y, x].
void cut_patch(const ExtractPatches& op, const Sample& sample, Index patch, float* out) {
  const Index size = op.image_size;
  const Index top = patch / (size / op.patch_size) * op.patch_size;
  const Index left = patch % (size / op.patch_size) * op.patch_size;
  for (Index channel = 0; channel < 3; ++channel) {
    const float scale = 1 / (255 * op.std[channel]);
    const float offset = -op.mean[channel] / op.std[channel];
    for (Index y = top; y < top + op.patch_size; ++y) {
      for (Index x = left; x < left + op.patch_size; ++x) {
        *out++ = static_cast<float>(image_byte(op, sample, channel, y, x)) * scale + offset;
      }
    }
  }
}

}  // namespace

void extract_patches(const ExtractPatches& op, Range rows) {
  static thread_local Workspace workspace;
  const Tensor patch = workspace.matrix(1, 3 * op.patch_size * op.patch_size);
  const Tensor wanted = patch.col_range({op.first_feature, op.first_feature + op.patches.cols});
  for (Index r = rows.begin; r < rows.end; ++r) {
    const Index number = op.numbers.begin + r % op.numbers.size();
    if (number < 0) {
      std::fill_n(patch.row(0), patch.cols, 0.0F);
    } else {
      cut_patch(op, op.samples[r / op.numbers.size()], number, patch.row(0));
    }
    copy({.from = wanted, .to = op.patches.row_range({r, r + 1})}, {0, 1});
  }
}

}  // namespace vit::cpu
