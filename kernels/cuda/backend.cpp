#include "kernels/cuda/backend.hpp"

#include <fmt/format.h>
#if __has_include(<nvtx3/nvToolsExt.h>)
#include <nvtx3/nvToolsExt.h>
#else  // conda-forge has it in a package of its own
#define nvtxRangePushA(name) static_cast<void>(name)
#define nvtxRangePop() static_cast<void>(0)
#endif

#include <optional>
#include <utility>

#include "kernels/cuda/autotuner.hpp"
#include "kernels/cuda/batched_attention.hpp"
#include "kernels/cuda/convolutions.hpp"
#include "kernels/cuda/fused_attention.hpp"
#include "kernels/cuda/libraries.hpp"
#include "kernels/cuda/queue.hpp"

namespace vit::cuda {
namespace {

std::optional<Refusal> why_no_cudnn(const CudaOptions& options) {
  if (!options.cudnn) return Refusal{"cuda.cudnn is false"};
  const std::string cause = load(Library::cudnn);
  return cause.empty() ? std::nullopt : std::optional(Refusal{"cuDNN cannot be loaded (" + cause + ")", true});
}

class GpuBackend final : public CudaBackend {
 public:
  explicit GpuBackend(const CudaOptions& options)
      : options_(options),
        properties_(properties()),
        launcher_(queue_.stream(), options.most_workspace),
        matmuls_(launcher_, options, properties_.major),
        autotuner_(queue_, launcher_, matmuls_, properties_.major),
        no_cudnn_(why_no_cudnn(options)),
        fused_(launcher_, options),
        convolutions_(no_cudnn_ ? Convolutions{} : make_convolutions(launcher_, options.tf32)) {}

  std::string description() const override {
    return fmt::format("cuda, {} (sm_{}{}), CUDA {}.{}{}{}", properties_.name, properties_.major, properties_.minor,
                       CUDART_VERSION / 1000, CUDART_VERSION % 1000 / 10, no_cudnn_ ? "" : ", " + cudnn_name(),
                       options_.graphs ? ", graphs" : "");
  }

  bool accelerates(Precision precision) const override {
    return properties_.major >= 8 || precision == Precision::fp32 || precision == Precision::fp16;
  }

  Buffer allocate(Index bytes) override {
    Buffer buffer = cuda::allocate(bytes);
    launch(queue_.stream(), Zero{{buffer.get(), DType::u8, 1, bytes}});
    return buffer;
  }

  Index room_for_data() const override { return std::min(free_bytes() / 4 / options_.sharers, Index{4} << 30U); }

  void run(const Op& op) override {
    if (!options_.profile) return issue(op);
    nvtxRangePushA(work_of(op).name);
    issue(op);
    queue_.finish();
    nvtxRangePop();
  }

  // The first run lets the libraries choose, load and connect, which they cannot do in a capture.
  CapturedGraph captured_graph() override {
    if (!options_.graphs) return Backend::captured_graph();
    return [this, graph = std::make_shared<Graph>(), warm = false](const std::function<void()>& work) mutable {
      if (!std::exchange(warm, true)) return work();
      if (!*graph) *graph = queue_.capture(work);
      queue_.play(*graph);
    };
  }

  void autotune(const std::function<void()>& step) override {
    options_.autotunes ? autotuner_.tune(step, options_.all_gather) : step();
  }

  bool convolves(DType operands) const override { return operands != DType::bf16 || properties_.major >= 8; }

  int fork(const std::function<void(cudaStream_t)>& enqueue) override { return queue_.fork(enqueue); }

  void join(int ticket) override {
    queue_.join(ticket);
    if (options_.profile) queue_.finish();
  }

  void while_waiting(std::weak_ptr<Check> check) override { queue_.while_waiting(std::move(check)); }
  bool prefetches() const override { return true; }
  void prefetch(const void* from, Index bytes) override { queue_.prefetch(from, bytes); }
  void take_prefetched(const Tensor& to) override { queue_.take_prefetched(to.data, to.bytes()); }
  void on_route(std::function<void(const Route&)> listener) override { launcher_.on_route(std::move(listener)); }
  double pass_bytes() const override { return launcher_.pass_bytes(); }

 private:
  void issue(const Op& op) {
    std::visit([this](const auto& chosen) { this->execute(chosen); }, op);
  }

  void execute(const auto& op) { launcher_.pass(op); }
  void execute(const Upload& op) { queue_.upload(op.from, op.to.data, op.to.bytes()); }
  void execute(const Download& op) { queue_.download(op.from.data, op.to, op.from.bytes()); }
  void execute(const MatMul& op) { autotuner_.run(op); }
  void execute(const Attention& op) { attend(op, op.shape, "attention"); }
  void execute(const AttentionBackward& op) { attend(op, op.forward.shape, "attention's backward"); }
  static void execute(const WeightsChanged& /*op*/) {}

  void execute(const GroupedMatMul& op) {
    if (op.out.size() == 0 || op.routing.experts.empty()) return;
    const char* reason = properties_.major < 8 ? "CUTLASS's needs sm_80"
                         : !has_cutlass()      ? "this vit_train was built without CUTLASS"
                                               : why_no_grouped_kernel(op);
    launcher_.note({"a grouped matmul", reason != nullptr ? "a plain kernel" : "CUTLASS",
                    reason != nullptr ? reason : "", reason != nullptr});
    if (reason != nullptr) return launch(queue_.stream(), op);
    multiply_with_cutlass(queue_.stream(), describe_groups(queue_.stream(), op, launcher_.workspace()));
  }

  void execute(const Convolve& op) {
    if (op.x.size() == 0 || op.w.size() == 0 || op.y.size() == 0) return launch(queue_.stream(), op);
    const std::optional<Refusal> refusal = no_cudnn_ ? no_cudnn_ : convolutions_(op);
    if (!refusal) return launcher_.note({"a convolution", "cuDNN"});
    launcher_.note({"a convolution", "a plain kernel", refusal->reason, refusal->slow});
    launch(queue_.stream(), op);
  }

  // Before sm_80 there are no tensor cores for bf16, and cuBLASLt is sure to take it widened.
  void attend(const auto& op, const AttentionShape& shape, const char* work) {
    if (shape.samples.empty() || shape.heads.empty() || shape.queries.empty() || shape.keys.empty()) return;
    const AttentionHeads heads(op);
    const DType dtype = heads.q.first.dtype;
    const char* reason = why_no_fused_attention(shape, dtype);
    const std::optional<Refusal> refusal = reason != nullptr       ? Refusal{reason}
                                           : properties_.major < 8 ? Refusal{"cuDNN has none before sm_80"}
                                           : no_cudnn_             ? no_cudnn_
                                                                   : fused_.run(heads);
    if (!refusal) return launcher_.note({work, "cuDNN"});
    launcher_.note({work, "batched matmuls", refusal->reason, refusal->slow});
    run_batched_attention(launcher_, matmuls_, heads,
                          dtype == DType::bf16 && properties_.major < 8 ? DType::f32 : dtype);
  }

  CudaOptions options_;
  cudaDeviceProp properties_;
  Queue queue_;
  Launcher launcher_;
  Matmuls matmuls_;
  Autotuner autotuner_;
  std::optional<Refusal> no_cudnn_;
  FusedAttention fused_;
  Convolutions convolutions_;
};

}  // namespace
}  // namespace vit::cuda

std::unique_ptr<vit::CudaBackend> vit::make_cuda_backend(const CudaOptions& options) {
  return std::make_unique<cuda::GpuBackend>(options);
}
