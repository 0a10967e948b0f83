#pragma once

#include <set>
#include <string>

#include "kernels/cuda/backend.hpp"
#include "kernels/cuda/kernels.hpp"
#include "kernels/cuda/workspace.hpp"
#include "kernels/work.hpp"

namespace vit::cuda {

// Why a library does not take an operation.
struct Refusal {
  std::string reason;
  bool slow = false;  // as in Route
};

// What all operations on the compute stream share: the workspace, and the record of routes and passes.
class Launcher {
 public:
  Launcher(cudaStream_t stream, Index most_workspace);

  cudaStream_t stream() const { return stream_; }
  Workspace& workspace() { return workspace_; }

  // Runs an operation as a pass of ours over memory.
  void pass(const auto& op) {
    pass_bytes_ += work_of(op).bytes;
    launch(stream_, op);
  }
  void pass(const ColumnSum& op, const Tensor& more_sums = {});
  void pass(const SumSquares& op);
  void pass(const LookupBackward& op);
  void pass(const SortPairs& op);
  void pass(const LayerNormBackward& op);
  double pass_bytes() const { return pass_bytes_; }

  void note(const Route& route);
  void set_quiet(bool quiet) { quiet_ = quiet; }  // for routes that are only tried
  void on_route(std::function<void(const Route&)> listener) { listeners_.push_back(std::move(listener)); }

 private:
  Tally* tally() const { return reinterpret_cast<Tally*>(tally_.get()); }

  cudaStream_t stream_;
  Workspace workspace_;
  Buffer tally_ = allocate(sizeof(Tally));
  double pass_bytes_ = 0;
  bool quiet_ = false;
  std::set<std::string> routes_;
  std::vector<std::function<void(const Route&)>> listeners_;
};

}  // namespace vit::cuda
