// Each result has one fixed algorithm, the implicit matmul that cuDNN's manual lists as deterministic for
// channels-last tensors. cuDNN names dimensions in the order [samples, channels, positions...], however they lie.
#include "kernels/cuda/convolutions.hpp"

#ifdef VIT_CUDNN

#include <limits>
#include <map>
#include <optional>
#include <tuple>
#include <utility>

#include "kernels/cuda/cudnn.hpp"

namespace vit::cuda {
namespace {

using Result = Convolve::Result;
using Images = Owned<cudnnTensorDescriptor_t, cudnnDestroyTensorDescriptor>;
using Filter = Owned<cudnnFilterDescriptor_t, cudnnDestroyFilterDescriptor>;
using Slide = Owned<cudnnConvolutionDescriptor_t, cudnnDestroyConvolutionDescriptor>;

constexpr auto kForY = CUDNN_CONVOLUTION_FWD_ALGO_IMPLICIT_PRECOMP_GEMM;
constexpr auto kForDx = CUDNN_CONVOLUTION_BWD_DATA_ALGO_1;
constexpr auto kForDw = CUDNN_CONVOLUTION_BWD_FILTER_ALGO_1;

void described(cudnnStatus_t status) { check(status, "describe a convolution"); }

bool accepted(cudnnStatus_t status) {
  if (CUDNN_STATUS_CATEGORY(status) == CUDNN_STATUS_NOT_SUPPORTED) return false;
  check(status, "convolve");
  return true;
}

// cuDNN counts in `int`, and reads 16 bytes at a time. It sees only a copy of the weight.
bool applies(const Convolve& op) {
  const auto fits = [](const Tensor& t) { return t.size() <= std::numeric_limits<int>::max(); };
  const auto aligned = [](const Tensor& t) { return reinterpret_cast<std::uintptr_t>(t.data) % 16 == 0; };
  return fits(op.x) && fits(op.w) && fits(op.y) && aligned(op.x) && aligned(op.y);
}

// `leading`, and then the spatial sizes. cuDNN takes two or three of those.
std::vector<int> dims_of(const ConvGeometry& window, const ConvGeometry::Sizes& sizes,
                         std::vector<Index> leading = {}) {
  const bool flat = window.input[0] == 1 && window.padding[0] == 0;
  leading.insert(leading.end(), sizes.begin() + (flat ? 1 : 0), sizes.end());
  return {leading.begin(), leading.end()};
}

Images describe_images(const std::vector<int>& dims) {
  std::vector<int> strides(dims.size(), 1);
  strides[0] = dims[1];
  for (std::size_t dim = dims.size() - 1; dim >= 2; --dim) {
    strides[dim] = strides[0];
    strides[0] *= dims[dim];
  }
  cudnnTensorDescriptor_t images = nullptr;
  described(cudnnCreateTensorDescriptor(&images));
  Images owner(images);
  described(
      cudnnSetTensorNdDescriptor(images, CUDNN_DATA_FLOAT, static_cast<int>(dims.size()), dims.data(), strides.data()));
  return owner;
}

Filter describe_filter(const std::vector<int>& dims) {
  cudnnFilterDescriptor_t filter = nullptr;
  described(cudnnCreateFilterDescriptor(&filter));
  Filter owner(filter);
  described(cudnnSetFilterNdDescriptor(filter, CUDNN_DATA_FLOAT, CUDNN_TENSOR_NHWC, static_cast<int>(dims.size()),
                                       dims.data()));
  return owner;
}

// cuDNN's default arithmetic allows TF32.
Slide describe_slide(const ConvGeometry& window, bool tf32) {
  const std::vector<int> padding = dims_of(window, window.padding);
  cudnnConvolutionDescriptor_t slide = nullptr;
  described(cudnnCreateConvolutionDescriptor(&slide));
  Slide owner(slide);
  described(cudnnSetConvolutionNdDescriptor(slide, static_cast<int>(padding.size()), padding.data(),
                                            dims_of(window, window.stride).data(), dims_of(window, {1, 1, 1}).data(),
                                            CUDNN_CROSS_CORRELATION, CUDNN_DATA_FLOAT));
  described(cudnnSetConvolutionMathType(slide, tf32 ? CUDNN_DEFAULT_MATH : CUDNN_FMA_MATH));
  return owner;
}

struct Plan {
  Images x;
  Filter w;
  Images y;
  Slide slide;
  Tensor filter;  // the weight or its gradient as cuDNN has it: [out x taps, in]
  void* workspace = nullptr;
  std::size_t workspace_bytes = 0;
};

class Engine {
 public:
  Engine(Launcher& launcher, bool tf32) : launcher_(launcher), tf32_(tf32) {}

  std::optional<Refusal> run(const Convolve& op) {
    if (!applies(op)) return Refusal{"a tensor is unaligned or has 2^31 elements", true};
    const auto [found, is_new] =
        plans_.try_emplace({op.result, op.window, op.x.rows, op.x.cols, op.y.cols, op.rounded});
    std::optional<Plan>& plan = found->second;
    if (is_new) plan = make_plan(op);
    if (!plan) return Refusal{"cuDNN has no kernel for it whose workspace fits", true};

    if (op.result != Result::dw) launch(launcher_.stream(), SwapChannels{op.w, plan->filter});
    if (!accepted(convolve(op, *plan))) {
      plan.reset();
      return run(op);
    }
    if (op.result == Result::dw) launch(launcher_.stream(), SwapChannels{plan->filter, op.w, true});
    if (op.bias.given())
      launch(launcher_.stream(), Copy{.from = op.bias.repeated(op.y.rows), .to = op.y, .plus = op.y});
    return std::nullopt;
  }

 private:
  std::optional<Plan> make_plan(const Convolve& op) {
    if (!handle_) handle_ = start_cudnn(launcher_.stream());
    const ConvGeometry& window = op.window;
    const Index samples = op.x.rows / window.inputs();
    const ConvGeometry::Sizes output{window.output(0), window.output(1), window.output(2)};
    Plan plan{describe_images(dims_of(window, window.input, {samples, op.x.cols})),
              describe_filter(dims_of(window, window.kernel, {op.y.cols, op.x.cols})),
              describe_images(dims_of(window, output, {samples, op.y.cols})),
              describe_slide(window, tf32_ || op.rounded)};
    if (!accepted(size_workspace(op.result, plan))) return std::nullopt;
    if (std::cmp_greater(plan.workspace_bytes, launcher_.workspace().limit())) return std::nullopt;
    const Index filter_bytes = round_up(op.w.bytes(), kAlignment);
    std::byte* memory = launcher_.workspace().take(filter_bytes + static_cast<Index>(plan.workspace_bytes));
    plan.filter = {memory, DType::f32, op.y.cols * window.taps(), op.x.cols};
    plan.workspace = memory + filter_bytes;
    return plan;
  }

  cudnnStatus_t size_workspace(Result result, Plan& plan) const {
    auto& [x, w, y, slide, filter, workspace, bytes] = plan;
    cudnnHandle_t handle = handle_.get();
    if (result == Result::y)
      return cudnnGetConvolutionForwardWorkspaceSize(handle, x.get(), w.get(), slide.get(), y.get(), kForY, &bytes);
    if (result == Result::dx) {
      return cudnnGetConvolutionBackwardDataWorkspaceSize(handle, w.get(), y.get(), slide.get(), x.get(), kForDx,
                                                          &bytes);
    }
    return cudnnGetConvolutionBackwardFilterWorkspaceSize(handle, x.get(), y.get(), slide.get(), w.get(), kForDw,
                                                          &bytes);
  }

  cudnnStatus_t convolve(const Convolve& op, const Plan& plan) const {
    const auto& [x, w, y, slide, filter, workspace, bytes] = plan;
    const float alpha = 1;
    const float beta = 0;
    if (op.result == Result::y) {
      return cudnnConvolutionForward(handle_.get(), &alpha, x.get(), op.x.data, w.get(), filter.data, slide.get(),
                                     kForY, workspace, bytes, &beta, y.get(), op.y.data);
    }
    if (op.result == Result::dx) {
      return cudnnConvolutionBackwardData(handle_.get(), &alpha, w.get(), filter.data, y.get(), op.y.data, slide.get(),
                                          kForDx, workspace, bytes, &beta, x.get(), op.x.data);
    }
    return cudnnConvolutionBackwardFilter(handle_.get(), &alpha, x.get(), op.x.data, y.get(), op.y.data, slide.get(),
                                          kForDw, workspace, bytes, &beta, w.get(), filter.data);
  }

  Launcher& launcher_;
  bool tf32_;
  CudnnHandle handle_;  // from the first convolution on
  std::map<std::tuple<Result, ConvGeometry, Index, Index, Index, bool>, std::optional<Plan>> plans_;
};

}  // namespace

Convolutions make_convolutions(Launcher& launcher, bool tf32) {
  return [engine = std::make_shared<Engine>(launcher, tf32)](const Convolve& op) { return engine->run(op); };
}

}  // namespace vit::cuda

#else

vit::cuda::Convolutions vit::cuda::make_convolutions(Launcher& /*launcher*/, bool /*tf32*/) { return {}; }

#endif
