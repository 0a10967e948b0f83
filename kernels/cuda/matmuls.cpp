#include "kernels/cuda/matmuls.hpp"

#include <utility>

#include "kernels/cuda/rules.hpp"

namespace vit::cuda {
namespace {

constexpr Index kMostBiases = Index{1} << 20U;

bool is_aligned(const Tensor& tensor, std::uintptr_t bytes) {
  return reinterpret_cast<std::uintptr_t>(tensor.data) % bytes == 0;
}

bool suits_library(const MatMul& op) { return op.a.size() > 0 && op.out.size() > 0 && op.out.cols <= kMostBiases; }

// In cuBLASLt's terms: `aux` is GELU's input, and `out` is its result or the gradient.
struct GeluOperands {
  GeluForm form;
  Tensor aux;
  Tensor out;
};

std::optional<GeluOperands> gelu_of(const MatMul& op) {
  if (const auto* gelu = std::get_if<Gelu>(&op.epilogue)) return {{gelu->form, op.out, gelu->y}};
  if (const auto* backward = std::get_if<GeluBackward>(&op.epilogue))
    return {{backward->form, backward->saved, op.out}};
  return std::nullopt;
}

// What may be fused into the matmul, for its route, or null.
const char* name_of_epilogue(const MatMul& op) {
  if (op.b_sums.given()) return "a bias gradient";
  if (gelu_of(op)) return std::holds_alternative<Gelu>(op.epilogue) ? "GELU" : "GELU's backward";
  return adds_in_place(op) ? "a residual addition" : nullptr;
}

}  // namespace

Matmuls::Matmuls(Launcher& launcher, const CudaOptions& options, int major)
    : launcher_(launcher),
      large_(options.large_matmul),
      library_(launcher.stream(), options.tf32 && major >= 8),
      vector_(allocate(kMostBiases * size_of(DType::f32))) {}

const char* Matmuls::why_not_fused(const MatMul& op) const {
  constexpr const char* kIrregular = "its operands are unaligned or differ in type";
  const std::optional<GeluOperands> gelu = gelu_of(op);
  if (const char* reason = gelu ? why_no_gelu_epilogue(gelu->form, gelu->aux.dtype) : nullptr) return reason;
  if (needs_padding(op, large_)) return "the matmul runs on padded copies";
  if (op.b_sums.given()) return op.bias.given() || op.out.dtype != DType::f32 ? kIrregular : nullptr;
  if (!gelu) return nullptr;
  const auto& [form, aux, out] = *gelu;
  const bool regular = aux.dtype == op.a.dtype && out.dtype == aux.dtype && aux.stride % 8 == 0 && is_aligned(aux, 16);
  return regular && !op.accumulate && (!op.bias.given() || std::holds_alternative<Gelu>(op.epilogue)) ? nullptr
                                                                                                      : kIrregular;
}

bool Matmuls::can_fuse(const MatMul& op) const {
  return suits_library(op) && name_of_epilogue(op) != nullptr && why_not_fused(op) == nullptr;
}

int Matmuls::run(MatMul op, MatmulChoice choice) {
  if (const char* work = suits_library(op) ? name_of_epilogue(op) : nullptr) {
    const char* reason = why_not_fused(op);
    if (reason == nullptr && !choice.fuses) reason = "that is faster on this GPU";
    const int offers = reason != nullptr ? 0 : run_fused(op, choice.offer);
    if (offers > 0) {
      launcher_.note({work, "cuBLASLt's epilogue"});
      return offers;
    }
    launcher_.note({work, "a pass of its own", reason != nullptr ? reason : "cuBLASLt has no algorithm with it"});
  }
  // A copy can read a result of the operands' type.
  if (const auto* copy = std::get_if<DropoutAdd>(&op.epilogue); copy != nullptr && !op.accumulate) {
    if (op.out.dense() && op.out.data != copy->to.data) op.out.dtype = op.a.dtype;
  }
  const int offers = needs_padding(op, large_) ? multiply_padded(op, choice.offer) : multiply(op, 1, choice.offer);
  if (op.b_sums.given()) launcher_.pass(ColumnSum{op.b, op.b_sums});
  run_epilogue(op.epilogue, op.out, [this](const auto& epilogue) { launcher_.pass(epilogue); });
  return offers;
}

// The epilogue for a bias's gradient overwrites its vector.
int Matmuls::run_fused(MatMul op, int offer) {
  if (adds_in_place(op)) {
    op.out = std::get<DropoutAdd>(op.epilogue).to;
    op.accumulate = true;
    return needs_padding(op, large_) ? 0 : library_.run(call_for(op), offer);
  }
  LtCall call = call_for(op);
  if (const std::optional<GeluOperands> gelu = gelu_of(op)) {
    call.epilogue = !std::holds_alternative<Gelu>(op.epilogue) ? CUBLASLT_EPILOGUE_DGELU
                    : op.bias.given()                          ? CUBLASLT_EPILOGUE_GELU_AUX_BIAS
                                                               : CUBLASLT_EPILOGUE_GELU_AUX;
    call.out = gelu->out;
    call.aux = gelu->aux;
    return library_.run(call, offer);
  }
  const bool overwrites = op.b_sums_are_zero && is_aligned(op.b_sums, kAlignment);
  call.epilogue = CUBLASLT_EPILOGUE_BGRADA;
  call.bias = overwrites ? op.b_sums : Tensor{vector_.get(), DType::f32, 1, op.out.cols};
  const int offers = library_.run(call, offer);
  if (offers > 0 && !overwrites) launcher_.pass(DropoutAdd{.from = call.bias, .to = op.b_sums, .plus = op.b_sums});
  return offers;
}

int Matmuls::multiply(const MatMul& op, Index count, int offer) {
  if (!suits_library(op)) {
    if (op.out.cols > kMostBiases) launcher_.note({"a matmul", "a plain kernel", "it has over 2^20 columns", true});
    launch(launcher_.stream(), op, count);
    return 0;
  }
  if (const int offers = library_.run(call_for(op, count), offer); offers > 0) {
    launcher_.note({"a matmul", "cuBLASLt"});
    return offers;
  }
  MatMul unbiased = op;
  unbiased.bias = {};
  if (const int offers = op.bias.given() ? library_.run(call_for(unbiased), offer) : 0; offers > 0) {
    launcher_.note({"a bias", "a pass of its own", "cuBLASLt has no algorithm with it"});
    launcher_.pass(DropoutAdd{.from = op.bias.repeated(op.out.rows), .to = op.out, .plus = op.out});
    return offers;
  }
  launcher_.note({"a matmul", "a plain kernel", "cuBLASLt has no algorithm for it", true});
  launch(launcher_.stream(), op, count);
  return 0;
}

// Multiplies aligned copies that are padded with zeros. If they are too large for the workspace, each half of the
// activations' rows goes on its own.
int Matmuls::multiply_padded(const MatMul& op, int offer) {
  constexpr Index kLeastRows = 128;
  PaddedOperands copies(op);
  const bool sums_rows = op.transpose_a;
  if (copies.bytes() > launcher_.workspace().limit() && op.a.rows >= 2 * kLeastRows &&
      (!sums_rows || (!op.transpose_b && op.out.dtype == DType::f32 && !op.bias.given()))) {
    const Index cut = round_up(op.a.rows / 2, 8);
    int offers = 0;
    for (const Range rows : {Range{0, cut}, Range{cut, op.a.rows}}) {
      MatMul half = op;
      half.a = op.a.row_range(rows);
      (sums_rows ? half.b : half.out) = (sums_rows ? op.b : op.out).row_range(rows);
      half.accumulate = op.accumulate || (sums_rows && rows.begin > 0);
      offers = multiply_padded(half, offer);
    }
    return offers;
  }
  launcher_.note({"a large unaligned matmul", "padded copies"});
  launcher_.workspace().take({&copies.a, &copies.b, &copies.out});
  MatMul padded = op;
  for (const auto& [operand, copy] : {std::pair{&padded.a, copies.a}, {&padded.b, copies.b}}) {
    if (copy.given()) launcher_.pass(Copy{.from = std::exchange(*operand, copy), .to = copy});
  }
  if (!copies.out.given()) return multiply(padded, 1, offer);
  padded.out = copies.out;
  padded.accumulate = false;
  const int offers = multiply(padded, 1, offer);
  launcher_.pass(DropoutAdd{.from = padded.out, .to = op.out, .plus = op.accumulate ? op.out : Tensor{}});
  return offers;
}

// The epilogue wants the bias aligned, as wide as the output and in its type.
LtCall Matmuls::call_for(const MatMul& op, Index count) {
  LtCall call{op.a, op.b, op.out, op.transpose_a, op.transpose_b, op.accumulate, count};
  if (!op.bias.given()) return call;
  call.epilogue = CUBLASLT_EPILOGUE_BIAS;
  call.bias = op.rounded_bias.given() && op.out.dtype != DType::f32 ? op.rounded_bias : op.bias;
  if (call.bias.dtype == op.out.dtype && call.bias.cols == op.out.cols && is_aligned(call.bias, kAlignment))
    return call;
  call.bias = {vector_.get(), op.out.dtype, 1, op.out.cols};
  launcher_.pass(Copy{.from = op.bias, .to = call.bias});
  return call;
}

}  // namespace vit::cuda
