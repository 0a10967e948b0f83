#include "kernels/work.hpp"

#include "kernels/causal_mask.hpp"

namespace vit {
namespace {

template <class... Tensors>
double bytes(const Tensors&... tensors) {
  return static_cast<double>((tensors.bytes() + ...));
}

// The FLOPs of one of attention's matmuls. Masked pairs of a query and a key do not count.
double flops(const AttentionShape& shape) {
  return 2.0 * static_cast<double>(shape.samples.size() * shape.query_heads()) *
         static_cast<double>(visible_pairs(shape) * shape.head_dim);
}

// The bytes of Q, K and V.
double bytes_in(const Attention& op) {
  const AttentionShape& shape = op.shape;
  const auto of_heads = [](const HeadView& view) { return view.tensor.rows * size_of(view.tensor.dtype); };
  return static_cast<double>((shape.group * of_heads(op.qkv.q) + of_heads(op.qkv.k) + of_heads(op.qkv.v)) *
                             shape.heads.size() * shape.head_dim);
}

double bytes_of(const Update& op) { return 2 * bytes(op.weight, op.grad, op.ema) + bytes(op.rounded); }

Work work(const Upload& op) { return {"upload", 0, bytes(op.to)}; }
Work work(const Download& op) { return {"download", 0, bytes(op.from)}; }
Work work(const Zero& op) { return {"zero", 0, bytes(op.to)}; }
Work work(const ExtractPatches& op) { return {"patches", 0, bytes(op.patches)}; }
Work work(const Lookup& op) { return {"lookup", 0, 2 * bytes(op.y)}; }
Work work(const WeightsChanged& /*op*/) { return {"weights changed"}; }
Work work(const ColumnSum& op) { return {"column sum", 0, bytes(op.x)}; }
Work work(const ReluPool& op) { return {"ReLU and pooling", 0, bytes(op.x, op.y, op.winners)}; }
Work work(const ReluPoolBackward& op) { return {"ReLU and pooling backward", 0, bytes(op.dy, op.winners, op.dx)}; }
Work work(const Gelu& op) { return {"GELU", 0, bytes(op.x, op.y)}; }
Work work(const GeluBackward& op) { return {"GELU backward", 0, bytes(op.saved, op.grad, op.grad)}; }
Work work(const SwiGlu& op) { return {"SwiGLU", 0, bytes(op.x, op.y)}; }
Work work(const SwiGluBackward& op) { return {"SwiGLU backward", 0, bytes(op.x, op.dy, op.dx)}; }
Work work(const RowMoments& op) { return {"row moments", 0, bytes(op.x)}; }
Work work(const LayerNormSums& op) { return {"LayerNorm sums", 0, bytes(op.dy, op.x_hat)}; }
Work work(const Attention& op) { return {"attention", 2 * flops(op.shape), bytes_in(op) + bytes(op.out)}; }
Work work(const MergeAttention& op) { return {"merge attention", 0, bytes(op.more_out, op.out, op.out)}; }
Work work(const SummariseLogits& op) { return {"summarise logits", 0, bytes(op.logits)}; }
Work work(const CrossEntropy& op) { return {"cross-entropy", 0, bytes(op.logits, op.d_logits)}; }
Work work(const SumSquares& op) { return {"gradient norm", 0, bytes(op.grad)}; }
Work work(const AdamW& op) { return {"AdamW", 0, bytes_of(op.update) + 2 * bytes(op.mean, op.square)}; }
Work work(const Sgd& op) { return {"SGD", 0, bytes_of(op.update) + 2 * bytes(op.velocity)}; }
Work work(const Nesterov& op) { return {"Muon's momentum", 0, 2 * bytes(op.update.grad, op.mean)}; }
Work work(const Multiply& op) { return {"multiply", 0, bytes(op.a, op.to) + (op.b.stride == 0 ? 0 : bytes(op.b))}; }

Work work(const Copy& op) { return {"copy", 0, bytes(op.from, op.to)}; }
Work work(const DropoutAdd& op) {
  return {op.dropout.active() || op.drop_path.active() ? "dropout" : "add", 0, bytes(op.from, op.to, op.plus)};
}

// Each element of dy is added to one of the table's gradient, which is read and written.
Work work(const LookupBackward& op) {
  return {"lookup backward", 0, bytes(op.dy) + static_cast<double>(2 * op.dy.size() * size_of(op.d_table.dtype))};
}

Work work(const LayerNorm& op) {
  return {op.kind == NormKind::rms ? "RMSNorm" : "LayerNorm", 0, bytes(op.x, op.x_hat, op.y)};
}

Work work(const LayerNormBackward& op) {
  return {op.kind == NormKind::rms ? "RMSNorm backward" : "LayerNorm backward", 0,
          bytes(op.dy, op.x_hat, op.dx, op.dx, op.branch.to)};
}

Work work(const Rope& op) {
  const HeadView& keys = op.from.k;
  const Index moved = keys.tensor.rows * keys.key_heads() * op.heads() * op.angles.cols;
  return {op.inverse ? "RoPE backward" : "RoPE", 0,
          static_cast<double>(2 * moved * size_of(keys.tensor.dtype)) + bytes(op.angles)};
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

// Of the sorted rows that are likely to be used.
double used_bytes(const Routing& routing, const Tensor& sorted) {
  return static_cast<double>(routing.expected_rows * sorted.cols * size_of(sorted.dtype));
}

Work work(const ChooseExperts& op) { return {"choose experts", 0, bytes(op.scores, op.scores, op.routes)}; }
Work work(const CountRoutes& op) { return {"count routes", 0, bytes(op.chosen.scores, op.counts)}; }
Work work(const ChooseExpertsBackward& op) {
  return {"choose experts backward", 0, bytes(op.chosen.scores, op.d_logits)};
}
Work work(const SortPairs& op) { return {"sort by expert", 0, 2 * bytes(op.routing.routes)}; }
Work work(const Dispatch& op) { return {"dispatch", 0, 2 * used_bytes(op.routing, op.sorted)}; }
Work work(const Combine& op) { return {"combine", 0, used_bytes(op.routing, op.sorted) + bytes(op.tokens)}; }
Work work(const GatedSwiGlu& op) { return {"SwiGLU", 0, 3 * used_bytes(op.routing, op.y)}; }
Work work(const GatedSwiGluBackward& op) { return {"SwiGLU backward", 0, 5 * used_bytes(op.forward.routing, op.dy)}; }

Work work(const GroupedMatMul& op) {
  const Tensor& weights = op.transpose_a ? op.out : op.b;
  return {op.transpose_a ? "grouped matmul, weight gradient" : "grouped matmul",
          2.0 * static_cast<double>(op.routing.expected_rows * op.a.cols) * static_cast<double>(op.out.cols),
          used_bytes(op.routing, op.a) + used_bytes(op.routing, op.transpose_a ? op.b : op.out) + bytes(weights)};
}

// An epilogue adds its own operands. The result that it reads never has to reach memory.
Work work(const MatMul& op) {
  double written = bytes(op.out);
  run_epilogue(op.epilogue, op.out, [&](const auto& epilogue) { written = work(epilogue).bytes - bytes(op.out); });
  if (std::holds_alternative<Gelu>(op.epilogue)) written += bytes(op.out);  // which backward needs
  return {op.transpose_a   ? "matmul, weight gradient"
          : op.transpose_b ? "matmul, input gradient"
                           : "matmul, forward",
          2.0 * static_cast<double>(op.a.size()) * static_cast<double>(op.out.cols), bytes(op.a, op.b) + written};
}

}  // namespace

Work work_of(const Op& op) {
  return std::visit([](const auto& chosen) { return work(chosen); }, op);
}

}  // namespace vit
