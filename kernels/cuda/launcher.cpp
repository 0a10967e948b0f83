#include "kernels/cuda/launcher.hpp"

namespace vit::cuda {

Launcher::Launcher(cudaStream_t stream, Index most_workspace) : stream_(stream), workspace_(most_workspace) {
  launch(stream, Zero{{tally_.get(), DType::u8, 1, sizeof(Tally)}});
}

void Launcher::pass(const ColumnSum& op, const Tensor& more_sums) {
  pass_bytes_ += work_of(op).bytes;
  launch(stream_, op, tally(), more_sums);
}

void Launcher::pass(const SumSquares& op) {
  pass_bytes_ += work_of(op).bytes;
  launch(stream_, op, tally());
}

void Launcher::pass(const LookupBackward& op) {
  pass_bytes_ += work_of(op).bytes;
  launch(stream_, op, workspace_);
}

void Launcher::pass(const SortPairs& op) {
  pass_bytes_ += work_of(op).bytes;
  launch(stream_, op, workspace_);
}

void Launcher::pass(const LayerNormBackward& op) {
  if (op.dy.size() == 0) return;
  Tensor terms = shape_of_terms(op);
  Tensor sums{nullptr, DType::f32, op.dy.rows, 2};
  terms.data = workspace_.take(terms.bytes() + sums.bytes());
  LayerNormBackward complete = op;
  if (!op.sums.given() && op.dy.cols > kWidestNorm) {
    sums.data = terms.data + terms.bytes();
    pass(LayerNormSums{op.dy, op.x_hat, op.gain, sums});
    complete.sums = sums;
  }
  pass_bytes_ += work_of(op).bytes + static_cast<double>(terms.bytes());
  launch(stream_, complete, terms);
  if (op.d_gain.given()) pass(ColumnSum{terms, op.d_gain}, op.d_bias);
}

void Launcher::note(const Route& route) {
  if (quiet_ || !routes_.insert(route.text()).second) return;
  for (const auto& listener : listeners_) listener(route);
}

}  // namespace vit::cuda
