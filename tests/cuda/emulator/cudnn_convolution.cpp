// A double of cuDNN's convolutions on channels-last tensors. Before sm_80 it turns down three spatial dimensions,
// so that the fallback runs: y when it is asked for the workspace, and the gradients only when they are to run.
#include <cudnn.h>

#include <algorithm>
#include <array>
#include <bit>
#include <cstring>
#include <limits>
#include <vector>

#include "tests/cuda/emulator/machine.hpp"

using namespace vit::emulator;

namespace {

// Dimensions are [samples, channels, positions...], or [out, in, taps...] for a filter.
struct Shape {
  Number type = Number::f32;
  std::vector<int> dims;

  std::int64_t positions() const {
    std::int64_t product = 1;
    for (std::size_t dim = 2; dim < dims.size(); ++dim) product *= dims[dim];
    return product;
  }
  std::int64_t size() const { return positions() * dims[0] * dims[1]; }

  void set(cudnnDataType_t given, int count, const int* sizes) {
    static const std::map<cudnnDataType_t, Number> numbers{
        {CUDNN_DATA_FLOAT, Number::f32}, {CUDNN_DATA_HALF, Number::f16}, {CUDNN_DATA_BFLOAT16, Number::bf16}};
    type = numbers.at(given);
    require(type != Number::bf16 || setting("EMULATED_ARCH", 90) >= 80, "a convolution in bf16 needs sm_80");
    require(count == 4 || count == 5, "a convolution's operand needs four or five dimensions");
    dims.assign(sizes, sizes + count);
    require(std::ranges::min(dims) > 0, "a convolution's operand is empty");
    require(size() <= std::numeric_limits<int>::max(), "a convolution's operand has 2^31 elements");
  }
};

}  // namespace

// NOLINTBEGIN(readability-identifier-naming): the real header names these
struct cudnnTensorStruct : Shape {};
struct cudnnFilterStruct : Shape {};

struct cudnnConvolutionStruct {
  std::vector<int> padding;
  std::vector<int> stride;
  bool mirrored = false;
  cudnnMathType_t math = CUDNN_DEFAULT_MATH;
};
// NOLINTEND(readability-identifier-naming)

namespace {

constexpr std::size_t kWorkspaceBytes = 4096;

enum Operand : std::uint8_t { x, w, y };

struct Problem {
  std::array<Shape, 3> shapes;  // by Operand
  cudnnConvolutionStruct slide;
  Operand written;
  bool deterministic;  // whether the manual says so of the algorithm, for channels-last filters

  // Returns whether it is supported.
  bool validate() const {
    const auto& [xs, ws, ys] = std::array{shapes[x].dims, shapes[w].dims, shapes[y].dims};
    require(deterministic, "a convolution's algorithm does not repeat, or does not take channels-last filters");
    require(shapes[x].type == shapes[w].type && shapes[y].type == shapes[w].type, "a convolution's types differ");
    require(shapes[w].type == Number::f32 || slide.math != CUDNN_FMA_MATH, "a 16-bit convolution shuns tensor cores");
    require(xs.size() == slide.stride.size() + 2 && ws.size() == xs.size() && ys.size() == xs.size(),
            "a convolution's descriptors differ in their number of dimensions");
    require(xs[0] == ys[0] && xs[1] == ws[1] && ys[1] == ws[0], "a convolution's samples or channels do not agree");
    for (std::size_t dim = 2; dim < xs.size(); ++dim) {
      const int room = xs[dim] + 2 * slide.padding[dim - 2] - ws[dim];
      require(room >= 0 && ys[dim] == 1 + room / slide.stride[dim - 2], "a convolution's output has the wrong size");
    }
    return xs.size() == 4 || setting("EMULATED_ARCH", 90) >= 80;
  }

  // Negative in the padding.
  std::int64_t input_at(std::int64_t output, std::int64_t tap) const {
    if (slide.mirrored) tap = shapes[w].positions() - 1 - tap;
    std::int64_t input = 0;
    std::int64_t scale = 1;
    for (std::size_t dim = shapes[x].dims.size() - 1; dim >= 2; --dim) {
      const std::int64_t at =
          output % shapes[y].dims[dim] * slide.stride[dim - 2] - slide.padding[dim - 2] + tap % shapes[w].dims[dim];
      if (at < 0 || at >= shapes[x].dims[dim]) return -1;
      input += at * scale;
      scale *= shapes[x].dims[dim];
      output /= shapes[y].dims[dim];
      tap /= shapes[w].dims[dim];
    }
    return input;
  }

  // Each term joins an element of each operand. The product of two of them is added to the third.
  std::vector<float> compute(const std::array<const void*, 3>& data) const {
    const bool tf32 = slide.math != CUDNN_FMA_MATH && setting("EMULATED_ARCH", 90) >= 80;
    const std::uint32_t dropped = tf32 ? 0x1FFFU : 0;
    const int ins = shapes[w].dims[1];
    const int outs = shapes[w].dims[0];
    const std::int64_t taps = shapes[w].positions();
    const std::int64_t outputs = shapes[y].positions();
    std::vector<float> sums(shapes[written].size());
    const auto add = [&](const std::array<std::int64_t, 3>& at) {
      const auto value = [&](int operand) {
        const auto bits = std::bit_cast<std::uint32_t>(read(shapes[w].type, data[operand], at[operand]));
        return std::bit_cast<float>((bits + (dropped + 1) / 2) & ~dropped);
      };
      sums[at[written]] += value((written + 1) % 3) * value((written + 2) % 3);
    };
    for (std::int64_t row = 0; row < shapes[y].dims[0] * outputs; ++row) {
      for (std::int64_t tap = 0; tap < taps; ++tap) {
        const std::int64_t input = input_at(row % outputs, tap);
        if (input < 0) continue;
        const std::int64_t x_row = row / outputs * shapes[x].positions() + input;
        for (int out = 0; out < outs; ++out) {
          for (int in = 0; in < ins; ++in) add({x_row * ins + in, (out * taps + tap) * ins + in, row * outs + out});
        }
      }
    }
    return sums;
  }
};

bool repeats(cudnnConvolutionFwdAlgo_t algo) { return algo == CUDNN_CONVOLUTION_FWD_ALGO_IMPLICIT_PRECOMP_GEMM; }
bool repeats(cudnnConvolutionBwdDataAlgo_t algo) { return algo == CUDNN_CONVOLUTION_BWD_DATA_ALGO_1; }
bool repeats(cudnnConvolutionBwdFilterAlgo_t algo) { return algo == CUDNN_CONVOLUTION_BWD_FILTER_ALGO_1; }

cudnnStatus_t size_workspace(const Problem& problem, std::size_t* bytes) {
  require_no_capture("planning a convolution");
  if (!problem.validate() && problem.written == y) return CUDNN_STATUS_NOT_SUPPORTED;
  *bytes = kWorkspaceBytes;
  return CUDNN_STATUS_SUCCESS;
}

cudnnStatus_t run(cudnnHandle_t handle, const Problem& problem, const std::array<const void*, 3>& data, void* result,
                  const void* alpha, const void* beta, void* workspace, std::size_t bytes) {
  if (!problem.validate()) return CUDNN_STATUS_NOT_SUPPORTED_LAYOUT;
  require(*static_cast<const float*>(alpha) == 1 && *static_cast<const float*>(beta) == 0, "blending is not emulated");
  require(bytes >= kWorkspaceBytes, "a convolution's workspace is too small");
  const auto require_usable = [](const void* pointer, std::size_t size, const char* what) {
    require_on_device(pointer, size, what);
    require(reinterpret_cast<std::uintptr_t>(pointer) % 16 == 0, "a convolution's memory is not aligned");
  };
  require_usable(workspace, bytes, "a convolution's workspace");
  for (const Operand operand : {x, w, y})
    require_usable(data[operand], problem.shapes[operand].size() * size_of(problem.shapes[w].type),
                   "a convolution's operand");
  cudaStream_t stream = nullptr;
  cudnnGetStream(handle, &stream);
  enqueue(stream, "convolution", [=] {
    std::memset(workspace, 0x7F, bytes);  // before and after, in case it overlaps an operand
    for (std::int64_t i = 0; const float sum : problem.compute(data)) write(problem.shapes[w].type, result, i++, sum);
    std::memset(workspace, 0x7F, bytes);
  });
  return CUDNN_STATUS_SUCCESS;
}

template <class T>
cudnnStatus_t create(T** descriptor) {
  *descriptor = new T;
  return CUDNN_STATUS_SUCCESS;
}

template <class T>
cudnnStatus_t destroy_descriptor(T* descriptor) {
  delete descriptor;
  return CUDNN_STATUS_SUCCESS;
}

}  // namespace

// NOLINTBEGIN(readability-inconsistent-declaration-parameter-name)
cudnnStatus_t cudnnCreateTensorDescriptor(cudnnTensorDescriptor_t* tensor) { return create(tensor); }
cudnnStatus_t cudnnCreateFilterDescriptor(cudnnFilterDescriptor_t* filter) { return create(filter); }
cudnnStatus_t cudnnCreateConvolutionDescriptor(cudnnConvolutionDescriptor_t* slide) { return create(slide); }
cudnnStatus_t cudnnDestroyTensorDescriptor(cudnnTensorDescriptor_t tensor) { return destroy_descriptor(tensor); }
cudnnStatus_t cudnnDestroyFilterDescriptor(cudnnFilterDescriptor_t filter) { return destroy_descriptor(filter); }
cudnnStatus_t cudnnDestroyConvolutionDescriptor(cudnnConvolutionDescriptor_t slide) {
  return destroy_descriptor(slide);
}

cudnnStatus_t cudnnSetTensorNdDescriptor(cudnnTensorDescriptor_t tensor, cudnnDataType_t type, int count,
                                         const int* dims, const int* strides) {
  tensor->set(type, count, dims);
  bool packed = strides[1] == 1 && strides[count - 1] == dims[1] && strides[0] == strides[2] * dims[2];
  for (int dim = 2; dim < count - 1; ++dim) packed = packed && strides[dim] == strides[dim + 1] * dims[dim + 1];
  require(packed, "a channels-last filter needs tensors that are channels-last and fully packed");
  return CUDNN_STATUS_SUCCESS;
}

cudnnStatus_t cudnnSetFilterNdDescriptor(cudnnFilterDescriptor_t filter, cudnnDataType_t type,
                                         cudnnTensorFormat_t format, int count, const int* dims) {
  require(format == CUDNN_TENSOR_NHWC, "only channels-last filters are emulated");
  filter->set(type, count, dims);
  return CUDNN_STATUS_SUCCESS;
}

cudnnStatus_t cudnnSetConvolutionNdDescriptor(cudnnConvolutionDescriptor_t slide, int count, const int* padding,
                                              const int* stride, const int* dilation, cudnnConvolutionMode_t mode,
                                              cudnnDataType_t type) {
  require(type == CUDNN_DATA_FLOAT, "a convolution does not add up in fp32");
  for (int dim = 0; dim < count; ++dim) {
    require(padding[dim] >= 0 && stride[dim] > 0, "a convolution's padding or stride is out of range");
    require(dilation[dim] == 1, "dilation is not emulated");
  }
  *slide = {{padding, padding + count}, {stride, stride + count}, mode == CUDNN_CONVOLUTION, slide->math};
  return CUDNN_STATUS_SUCCESS;
}

cudnnStatus_t cudnnSetConvolutionMathType(cudnnConvolutionDescriptor_t slide, cudnnMathType_t math) {
  require(math != CUDNN_TENSOR_OP_MATH_ALLOW_CONVERSION, "cuDNN may convert fp32 tensors to fp16");
  slide->math = math;
  return CUDNN_STATUS_SUCCESS;
}

cudnnStatus_t cudnnGetConvolutionForwardWorkspaceSize(cudnnHandle_t /*handle*/, cudnnTensorDescriptor_t xs,
                                                      cudnnFilterDescriptor_t ws, cudnnConvolutionDescriptor_t slide,
                                                      cudnnTensorDescriptor_t ys, cudnnConvolutionFwdAlgo_t algo,
                                                      std::size_t* bytes) {
  return size_workspace({{*xs, *ws, *ys}, *slide, y, repeats(algo)}, bytes);
}

cudnnStatus_t cudnnGetConvolutionBackwardDataWorkspaceSize(cudnnHandle_t /*handle*/, cudnnFilterDescriptor_t ws,
                                                           cudnnTensorDescriptor_t ys,
                                                           cudnnConvolutionDescriptor_t slide,
                                                           cudnnTensorDescriptor_t xs,
                                                           cudnnConvolutionBwdDataAlgo_t algo, std::size_t* bytes) {
  return size_workspace({{*xs, *ws, *ys}, *slide, x, repeats(algo)}, bytes);
}

cudnnStatus_t cudnnGetConvolutionBackwardFilterWorkspaceSize(cudnnHandle_t /*handle*/, cudnnTensorDescriptor_t xs,
                                                             cudnnTensorDescriptor_t ys,
                                                             cudnnConvolutionDescriptor_t slide,
                                                             cudnnFilterDescriptor_t ws,
                                                             cudnnConvolutionBwdFilterAlgo_t algo, std::size_t* bytes) {
  return size_workspace({{*xs, *ws, *ys}, *slide, w, repeats(algo)}, bytes);
}

cudnnStatus_t cudnnConvolutionForward(cudnnHandle_t handle, const void* alpha, cudnnTensorDescriptor_t xs,
                                      const void* x_data, cudnnFilterDescriptor_t ws, const void* w_data,
                                      cudnnConvolutionDescriptor_t slide, cudnnConvolutionFwdAlgo_t algo,
                                      void* workspace, std::size_t bytes, const void* beta, cudnnTensorDescriptor_t ys,
                                      void* y_data) {
  return run(handle, {{*xs, *ws, *ys}, *slide, y, repeats(algo)}, {x_data, w_data, y_data}, y_data, alpha, beta,
             workspace, bytes);
}

cudnnStatus_t cudnnConvolutionBackwardData(cudnnHandle_t handle, const void* alpha, cudnnFilterDescriptor_t ws,
                                           const void* w_data, cudnnTensorDescriptor_t ys, const void* y_data,
                                           cudnnConvolutionDescriptor_t slide, cudnnConvolutionBwdDataAlgo_t algo,
                                           void* workspace, std::size_t bytes, const void* beta,
                                           cudnnTensorDescriptor_t xs, void* x_data) {
  return run(handle, {{*xs, *ws, *ys}, *slide, x, repeats(algo)}, {x_data, w_data, y_data}, x_data, alpha, beta,
             workspace, bytes);
}

cudnnStatus_t cudnnConvolutionBackwardFilter(cudnnHandle_t handle, const void* alpha, cudnnTensorDescriptor_t xs,
                                             const void* x_data, cudnnTensorDescriptor_t ys, const void* y_data,
                                             cudnnConvolutionDescriptor_t slide, cudnnConvolutionBwdFilterAlgo_t algo,
                                             void* workspace, std::size_t bytes, const void* beta,
                                             cudnnFilterDescriptor_t ws, void* w_data) {
  return run(handle, {{*xs, *ws, *ys}, *slide, w, repeats(algo)}, {x_data, w_data, y_data}, w_data, alpha, beta,
             workspace, bytes);
}
// NOLINTEND(readability-inconsistent-declaration-parameter-name)
