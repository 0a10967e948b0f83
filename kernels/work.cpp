#include "kernels/work.hpp"

namespace vit {
namespace {

template <class... Tensors>
double bytes(const Tensors&... tensors) {
  return static_cast<double>((tensors.bytes() + ...));
}

// Of one of attention's products.
double flops(const AttentionShape& shape) {
  return 2.0 * static_cast<double>(shape.samples.size() * shape.heads.size()) *
         static_cast<double>(shape.queries.size() * shape.keys.size() * shape.head_dim);
}

// Q, K and V.
double bytes_in(const Attention& op) {
  return static_cast<double>((op.queries.rows + 2 * op.keys.rows) * op.out.cols * size_of(op.keys.dtype));
}

double bytes_of(const Update& op) { return 2 * bytes(op.weight, op.grad, op.average) + bytes(op.rounded); }

Work work(const Upload& op) { return {"upload", 0, bytes(op.to)}; }
Work work(const Download& op) { return {"download", 0, bytes(op.from)}; }
Work work(const Zero& op) { return {"zero", 0, bytes(op.to)}; }
Work work(const ExtractPatches& op) { return {"patches", 0, bytes(op.patches)}; }
Work work(const WeightsChanged& /*op*/) { return {"weights changed"}; }
Work work(const ColumnSum& op) { return {"column sum", 0, bytes(op.x)}; }
Work work(const ReluPool& op) { return {"ReLU and pooling", 0, bytes(op.x, op.y, op.winners)}; }
Work work(const ReluPoolBackward& op) { return {"ReLU and pooling backward", 0, bytes(op.dy, op.winners, op.dx)}; }
Work work(const Gelu& op) { return {"GELU", 0, bytes(op.x, op.y)}; }
Work work(const GeluBackward& op) { return {"GELU backward", 0, bytes(op.saved, op.grad, op.grad)}; }
Work work(const RowMoments& op) { return {"row moments", 0, bytes(op.x)}; }
Work work(const LayerNorm& op) { return {"LayerNorm", 0, bytes(op.x, op.unit, op.y)}; }
Work work(const LayerNormSums& op) { return {"LayerNorm sums", 0, bytes(op.dy, op.unit)}; }
Work work(const Attention& op) { return {"attention", 2 * flops(op.shape), bytes_in(op) + bytes(op.out)}; }
Work work(const MergeAttention& op) { return {"merge attention", 0, bytes(op.more_out, op.out, op.out)}; }
Work work(const SummariseLogits& op) { return {"summarise logits", 0, bytes(op.logits)}; }
Work work(const CrossEntropy& op) { return {"cross-entropy", 0, bytes(op.logits, op.d_logits)}; }
Work work(const SumSquares& op) { return {"gradient norm", 0, bytes(op.grad)}; }
Work work(const AdamW& op) { return {"AdamW", 0, bytes_of(op.update) + 2 * bytes(op.mean, op.square)}; }
Work work(const Sgd& op) { return {"SGD", 0, bytes_of(op.update) + 2 * bytes(op.velocity)}; }

Work work(const Copy& op) {
  return {op.dropout.active() || op.drop_path.active() ? "dropout" : "copy", 0, bytes(op.from, op.to, op.plus)};
}

Work work(const LayerNormBackward& op) {
  return {"LayerNorm backward", 0, bytes(op.dy, op.unit, op.dx, op.dx, op.branch.to)};
}

Work work(const AttentionBackward& op) {
  return {"attention backward", 4 * flops(op.forward.shape),
          2 * bytes_in(op.forward) + bytes(op.forward.out, op.d_out)};
}

Work work(const Convolve& op) {
  constexpr std::array kNames{"convolution, forward", "convolution, input gradient", "convolution, weight gradient"};
  return {kNames.at(static_cast<std::size_t>(op.result)),
          2.0 * static_cast<double>(op.y.rows) * static_cast<double>(op.w.size()), bytes(op.x, op.w, op.y)};
}

// An epilogue adds its own operands. The result that it reads never has to reach memory.
Work work(const MatMul& op) {
  double written = bytes(op.out);
  run_epilogue(op.epilogue, op.out, [&](const auto& epilogue) { written = work(epilogue).bytes - bytes(op.out); });
  if (std::holds_alternative<Gelu>(op.epilogue)) written += bytes(op.out);  // which backward needs
  return {op.transpose_a   ? "product, weight gradient"
          : op.transpose_b ? "product, input gradient"
                           : "product, forward",
          2.0 * static_cast<double>(op.a.size()) * static_cast<double>(op.out.cols), bytes(op.a, op.b) + written};
}

}  // namespace

Work work_of(const Op& op) {
  return std::visit([](const auto& chosen) { return work(chosen); }, op);
}

}  // namespace vit
