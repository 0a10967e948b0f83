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

cudnnDataType_t type_of(DType dtype) {
  return dtype == DType::f32 ? CUDNN_DATA_FLOAT : dtype == DType::f16 ? CUDNN_DATA_HALF : CUDNN_DATA_BFLOAT16;
}

Images describe_images(DType dtype, const std::vector<int>& dims) {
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
      cudnnSetTensorNdDescriptor(images, type_of(dtype), static_cast<int>(dims.size()), dims.data(), strides.data()));
  return owner;
}

Filter describe_filter(DType dtype, const std::vector<int>& dims) {
  cudnnFilterDescriptor_t filter = nullptr;
  described(cudnnCreateFilterDescriptor(&filter));
  Filter owner(filter);
  described(cudnnSetFilterNdDescriptor(filter, type_of(dtype), CUDNN_TENSOR_NHWC, static_cast<int>(dims.size()),
                                       dims.data()));
  return owner;
}

Slide describe_slide(const ConvGeometry& window, cudnnMathType_t math) {
  const std::vector<int> padding = dims_of(window, window.padding);
  cudnnConvolutionDescriptor_t slide = nullptr;
  described(cudnnCreateConvolutionDescriptor(&slide));
  Slide owner(slide);
  described(cudnnSetConvolutionNdDescriptor(slide, static_cast<int>(padding.size()), padding.data(),
                                            dims_of(window, window.stride).data(), dims_of(window, {1, 1, 1}).data(),
                                            CUDNN_CROSS_CORRELATION, CUDNN_DATA_FLOAT));
  described(cudnnSetConvolutionMathType(slide, math));
  return owner;
}

struct Plan {
  Images x;
  Filter w;
  Images y;
  Slide slide;
  Tensor filter;  // the weight or its gradient as cuDNN has it: [out x taps, in]
  Tensor images;  // y or dX in the operands' type, which is all that cuDNN writes, if the result has another
  void* workspace = nullptr;
  std::size_t workspace_bytes = 0;
};

class Engine {
 public:
  Engine(Launcher& launcher, bool tf32) : launcher_(launcher), tf32_(tf32) {}

  std::optional<Refusal> run(const Convolve& op) {
    if (!applies(op)) return Refusal{"a tensor is unaligned or has 2^31 elements", true};
    const auto [found, is_new] =
        plans_.try_emplace({op.result, op.window, op.x.rows, op.x.cols, op.y.cols, op.x.dtype, op.w.dtype, op.y.dtype});
    std::optional<Plan>& plan = found->second;
    if (is_new) plan = make_plan(op);
    if (!plan) return Refusal{"cuDNN has no kernel for it whose workspace fits", true};

    Convolve staged = op;
    Tensor& written = op.result == Result::y ? staged.y : staged.x;
    const Tensor result = plan->images.given() ? std::exchange(written, plan->images) : written;
    if (op.result != Result::dw) launch(launcher_.stream(), SwapChannels{op.w, plan->filter});
    if (!accepted(convolve(staged, *plan))) {
      plan.reset();
      return run(op);
    }
    if (op.result == Result::dw) launch(launcher_.stream(), SwapChannels{plan->filter, op.w, true});
    if (op.bias.given()) {
      launch(launcher_.stream(), DropoutAdd{.from = op.bias.repeated(result.rows), .to = result, .plus = written});
    } else if (plan->images.given()) {
      launch(launcher_.stream(), Copy{.from = written, .to = result});
    }
    return std::nullopt;
  }

 private:
  // For f32, cuDNN's default arithmetic allows TF32.
  std::optional<Plan> make_plan(const Convolve& op) {
    if (!handle_) handle_ = start_cudnn(launcher_.stream());
    const ConvGeometry& window = op.window;
    const DType dtype = op.result == Result::dw ? op.x.dtype : op.w.dtype;
    const Index samples = op.x.rows / window.inputs();
    const ConvGeometry::Sizes output{window.output(0), window.output(1), window.output(2)};
    Plan plan{describe_images(dtype, dims_of(window, window.input, {samples, op.x.cols})),
              describe_filter(dtype, dims_of(window, window.kernel, {op.y.cols, op.x.cols})),
              describe_images(dtype, dims_of(window, output, {samples, op.y.cols})),
              describe_slide(window, dtype != DType::f32 ? CUDNN_TENSOR_OP_MATH
                                     : tf32_             ? CUDNN_DEFAULT_MATH
                                                         : CUDNN_FMA_MATH)};
    if (!accepted(size_workspace(op.result, plan))) return std::nullopt;
    if (std::cmp_greater(plan.workspace_bytes, launcher_.workspace().limit())) return std::nullopt;
    plan.filter = {nullptr, dtype, op.y.cols * window.taps(), op.x.cols};
    if (const Tensor& result = op.result == Result::y ? op.y : op.x; result.dtype != dtype)
      plan.images = {nullptr, dtype, result.rows, result.cols};
    plan.workspace = launcher_.workspace().take({&plan.filter, &plan.images}, static_cast<Index>(plan.workspace_bytes));
    return plan;
  }

  cudnnStatus_t size_workspace(Result result, Plan& plan) const {
    auto& [x, w, y, slide, filter, images, workspace, bytes] = plan;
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
    const auto& [x, w, y, slide, filter, images, workspace, bytes] = plan;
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
  std::map<std::tuple<Result, ConvGeometry, Index, Index, Index, DType, DType, DType>, std::optional<Plan>> plans_;
};

}  // namespace

Convolutions make_convolutions(Launcher& launcher, bool tf32) {
  return [engine = std::make_shared<Engine>(launcher, tf32)](const Convolve& op) { return engine->run(op); };
}

}  // namespace vit::cuda

#else

vit::cuda::Convolutions vit::cuda::make_convolutions(Launcher& /*launcher*/, bool /*tf32*/) { return {}; }

#endif
