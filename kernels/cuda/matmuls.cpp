#include "kernels/cuda/matmuls.hpp"

namespace vit::cuda {
namespace {

constexpr Index kMostBiases = Index{1} << 20U;
constexpr const char* kEpilogue = "cuBLASLt's epilogue";
constexpr const char* kOwnPass = "a pass of its own";
constexpr const char* kRefused = "cuBLASLt has no algorithm with it";

bool is_aligned(const Tensor& tensor, std::uintptr_t bytes) {
  return reinterpret_cast<std::uintptr_t>(tensor.data) % bytes == 0;
}

bool suits_library(const MatMul& op) { return op.a.size() > 0 && op.out.size() > 0 && op.out.cols <= kMostBiases; }

// A residual without dropout is the matmul's own accumulation. Another copy reads a result of the operands' type.
void simplify_copy(MatMul& op) {
  const auto* copy = std::get_if<Copy>(&op.epilogue);
  if (copy == nullptr || op.accumulate) return;
  const Tensor& to = copy->to;
  const bool in_place = copy->plus.data == to.data && copy->plus.stride == to.stride && copy->plus.dtype == to.dtype;
  if (in_place && !copy->dropout.active() && !copy->drop_path.active() &&
      (to.dtype == DType::f32 || to.dtype == op.a.dtype)) {
    op.out = to;
    op.accumulate = true;
    op.epilogue = {};
  } else if (op.out.dtype != op.a.dtype && op.out.dense() && op.out.data != to.data) {
    op.out.dtype = op.a.dtype;
  }
}

}  // namespace

Matmuls::Matmuls(Launcher& launcher, bool tf32, int major)
    : launcher_(launcher),
      major_(major),
      library_(launcher.stream(), tf32 && major >= 8),
      vector_(allocate(kMostBiases * size_of(DType::f32))) {}

void Matmuls::run(MatMul op) {
  simplify_copy(op);
  if (suits_library(op)) {
    const auto* gelu = std::get_if<Gelu>(&op.epilogue);
    const auto* backward = std::get_if<GeluBackward>(&op.epilogue);
    if (op.b_sums.given() && with_bias_gradient(op)) return;
    if (gelu != nullptr && with_gelu(op, gelu->form, op.out, gelu->y)) return;
    if (backward != nullptr && !op.bias.given() && with_gelu(op, backward->form, backward->saved, op.out)) return;
  }
  multiply(op);
  if (op.b_sums.given()) launcher_.pass(ColumnSum{op.b, op.b_sums});
  run_epilogue(op.epilogue, op.out, [this](const auto& epilogue) { launcher_.pass(epilogue); });
}

void Matmuls::multiply(const MatMul& op, Index count) {
  if (!suits_library(op)) {
    if (op.out.cols > kMostBiases) launcher_.note({"a matmul", "a plain kernel", "it has over 2^20 columns", true});
    return launch(launcher_.stream(), op, count);
  }
  MatMul unbiased = op;
  unbiased.bias = {};
  if (library_.run(call_for(op, count))) return launcher_.note({"a matmul", "cuBLASLt"});
  if (op.bias.given() && library_.run(call_for(unbiased))) {
    launcher_.note({"a bias", kOwnPass, kRefused});
    return launcher_.pass(Copy{.from = op.bias.repeated(op.out.rows), .to = op.out, .plus = op.out});
  }
  launcher_.note({"a matmul", "a plain kernel", "cuBLASLt has no algorithm for it", true});
  launch(launcher_.stream(), op, count);
}

// The epilogue overwrites its vector, which has the output's type.
bool Matmuls::with_bias_gradient(const MatMul& op) {
  if (op.bias.given() || op.out.dtype != DType::f32) return false;
  LtCall call = call_for(op);
  call.epilogue = CUBLASLT_EPILOGUE_BGRADA;
  call.bias = {vector_.get(), DType::f32, 1, op.out.cols};
  const bool taken = library_.run(call);
  launcher_.note({"a bias gradient", taken ? kEpilogue : kOwnPass, taken ? "" : kRefused});
  if (taken) launcher_.pass(Copy{.from = call.bias, .to = op.b_sums, .plus = op.b_sums});
  return taken;
}

// cuBLASLt's GELU is not documented to be as exact as fp32. Before Hopper it is reported to be a second kernel, and a
// slower one than ours.
bool Matmuls::with_gelu(const MatMul& op, GeluForm form, const Tensor& aux, const Tensor& out) {
  const bool forward = std::holds_alternative<Gelu>(op.epilogue);
  const char* work = forward ? "GELU" : "GELU's backward";
  const auto declines = [&](const char* reason) {
    launcher_.note({work, kOwnPass, reason});
    return false;
  };
  if (form != GeluForm::tanh) return declines("cuBLASLt has only the tanh form");
  if (aux.dtype == DType::f32 || major_ < 9) return declines("the epilogue is only for 16-bit results from sm_90 on");
  if (aux.dtype != op.a.dtype || out.dtype != aux.dtype || op.accumulate || aux.stride % 8 != 0 || !is_aligned(aux, 16))
    return declines("its operands are unaligned or differ in type");
  LtCall call = call_for(op);
  call.epilogue = !forward          ? CUBLASLT_EPILOGUE_DGELU
                  : op.bias.given() ? CUBLASLT_EPILOGUE_GELU_AUX_BIAS
                                    : CUBLASLT_EPILOGUE_GELU_AUX;
  call.out = out;
  call.aux = aux;
  if (!library_.run(call)) return declines(kRefused);
  launcher_.note({work, kEpilogue});
  return true;
}

// The epilogue wants the bias aligned, and in the output's type.
LtCall Matmuls::call_for(const MatMul& op, Index count) {
  LtCall call{op.a, op.b, op.out, op.transpose_a, op.transpose_b, op.accumulate, count};
  if (!op.bias.given()) return call;
  call.epilogue = CUBLASLT_EPILOGUE_BIAS;
  call.bias = op.bias;
  if (op.bias.dtype == op.out.dtype && is_aligned(op.bias, kAlignment)) return call;
  call.bias = {vector_.get(), op.out.dtype, 1, op.bias.cols};
  launcher_.pass(Copy{.from = op.bias, .to = call.bias});
  return call;
}

}  // namespace vit::cuda
