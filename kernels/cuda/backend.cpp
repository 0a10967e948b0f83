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

#include "kernels/cuda/convolutions.hpp"
#include "kernels/cuda/fused_attention.hpp"
#include "kernels/cuda/kernels.hpp"
#include "kernels/cuda/products.hpp"
#include "kernels/cuda/queue.hpp"
#include "kernels/work.hpp"

namespace vit::cuda {
namespace {

bool same(const Tensor& a, const Tensor& b) {
  return a.data == b.data && a.dtype == b.dtype && a.rows == b.rows && a.cols == b.cols && a.stride == b.stride;
}

bool overlap(const Tensor& a, const Tensor& b) {
  return a.data < b.row<std::byte>(b.rows) && b.data < a.row<std::byte>(a.rows);
}

class GpuBackend final : public CudaBackend {
 public:
  explicit GpuBackend(const CudaOptions& options)
      : options_(options),
        properties_(properties()),
        products_(queue_.stream(), options.tf32 && properties_.major >= 8),
        fused_(options.cudnn ? make_fused_attention(queue_.stream()) : FusedAttention{}),
        convolutions_(options.cudnn ? make_convolutions(queue_.stream(), options.tf32) : Convolutions{}),
        tally_(zeros(sizeof(Tally))) {}

  std::string description() const override {
    return fmt::format("cuda, {} (sm_{}{}), CUDA {}.{}{}{}{}", properties_.name, properties_.major, properties_.minor,
                       CUDART_VERSION / 1000, CUDART_VERSION % 1000 / 10, fused_.library.empty() ? "" : ", ",
                       fused_.library, options_.graphs ? ", graphs" : "");
  }

  bool accelerates(Precision precision) const override {
    return properties_.major >= 8 || precision == Precision::fp32 || precision == Precision::fp16;
  }

  Buffer allocate(Index bytes) override { return zeros(bytes); }

  Index room_for_data() const override { return std::min(free_bytes() / 4 / options_.sharers, Index{4} << 30U); }

  void run(const Op& op) override {
    if (playing_) return;
    if (!options_.profile) return issue(op);
    nvtxRangePushA(work_of(op).name);
    issue(op);
    queue_.finish();
    nvtxRangePop();
  }

  // The first run lets the libraries choose, load and connect, which they cannot do in a capture.
  Routine routine() override {
    if (!options_.graphs) return Backend::routine();
    return [this, graph = std::make_shared<Graph>(), warm = false](const std::function<void()>& work) mutable {
      if (!std::exchange(warm, true)) return work();
      flush();
      if (*graph) return play(*graph, work);
      *graph = queue_.capture([&] {
        work();
        flush();
      });
      queue_.play(*graph);
    };
  }

  int fork(const std::function<void(cudaStream_t)>& enqueue) override {
    flush();
    return playing_ ? -1 : queue_.fork(enqueue);
  }

  void join(int ticket) override {
    flush();
    if (!playing_) queue_.join(ticket);
    if (options_.profile) queue_.finish();
  }

  void while_waiting(std::weak_ptr<Check> check) override { queue_.while_waiting(std::move(check)); }

 private:
  Buffer zeros(Index bytes) {
    Buffer buffer = cuda::allocate(bytes);
    launch(queue_.stream(), Zero{{buffer.get(), DType::u8, 1, bytes}});
    return buffer;
  }

  // While the GPU runs the graph, the host goes through the work for what it counts, and issues nothing.
  void play(const Graph& graph, const std::function<void()>& work) {
    queue_.play(graph);
    playing_ = true;
    work();
    playing_ = false;
  }

  // An operation that may start a fused pair is held back until the next one shows whether it does. In a profile that
  // would count its time as the next one's.
  void issue(const Op& op) {
    if (fuse(op)) return;
    flush();
    const auto* product = std::get_if<MatMul>(&op);
    if (!options_.profile && (std::holds_alternative<Copy>(op) || (product != nullptr && product->bias.given()))) {
      held_ = op;
    } else {
      std::visit([this](const auto& chosen) { this->execute(chosen); }, op);
    }
  }

  void flush() {
    if (held_) std::visit([this](const auto& chosen) { this->execute(chosen); }, *std::exchange(held_, std::nullopt));
  }

  // Residual + dropout + LayerNorm, and bias + GELU. Returns whether it ran `next` together with the held operation.
  bool fuse(const Op& next) {
    if (!held_) return false;
    const auto* residual = std::get_if<Copy>(&*held_);
    const auto* norm = std::get_if<LayerNorm>(&next);
    auto* product = std::get_if<MatMul>(&*held_);
    const auto* gelu = std::get_if<Gelu>(&next);
    if (residual != nullptr && norm != nullptr && same(residual->to, norm->x)) {
      for (const Tensor& written : {norm->unit, norm->inv_std, norm->y}) {
        if (overlap(written, residual->from) || overlap(written, residual->plus)) return false;
      }
      launch(queue_.stream(), *norm, *residual);
    } else if (product != nullptr && gelu != nullptr && same(product->out, gelu->x)) {
      const Tensor bias = std::exchange(product->bias, {});
      execute(*product);
      launch(queue_.stream(), *gelu, bias);
    } else {
      return false;
    }
    held_.reset();
    return true;
  }

  void execute(const auto& op) { launch(queue_.stream(), op); }
  void execute(const Upload& op) { queue_.upload(op.from, op.to.data, op.to.bytes()); }
  void execute(const Download& op) { queue_.download(op.from.data, op.to, op.from.bytes()); }
  void execute(const ColumnSum& op) { launch(queue_.stream(), op, tally()); }
  void execute(const SumSquares& op) { launch(queue_.stream(), op, tally()); }
  void execute(const Attention& op) { attend(op, op.shape); }
  void execute(const AttentionBackward& op) { attend(op, op.forward.shape); }
  static void execute(const WeightsChanged& /*op*/) {}

  void execute(const MatMul& op) {
    products_.run(op);
    if (op.b_sums.given()) execute(ColumnSum{op.b, op.b_sums});
    run_epilogue(op.epilogue, op.out, [this](const auto& epilogue) { this->execute(epilogue); });
  }

  void execute(const LayerNormBackward& op) {
    launch(queue_.stream(), op, tally());
    if (op.branch.to.given()) execute(op.branch.reading(op.dx));
  }

  void execute(const Convolve& op) {
    if (!convolutions_ || !convolutions_(op)) launch(queue_.stream(), op);
  }

  void attend(const auto& op, const AttentionShape& shape) {
    if (shape.samples.empty() || shape.heads.empty() || shape.queries.empty() || shape.keys.empty()) return;
    const AttentionHeads heads(op);
    if (!fused_.run || !fused_.run(heads)) launch_attention(queue_.stream(), heads);
  }

  Tally* tally() const { return reinterpret_cast<Tally*>(tally_.get()); }

  CudaOptions options_;
  cudaDeviceProp properties_;
  Queue queue_;
  Products products_;
  FusedAttention fused_;
  Convolutions convolutions_;
  Buffer tally_;
  std::optional<Op> held_;
  bool playing_ = false;
};

}  // namespace
}  // namespace vit::cuda

std::unique_ptr<vit::CudaBackend> vit::make_cuda_backend(const CudaOptions& options) {
  return std::make_unique<cuda::GpuBackend>(options);
}
