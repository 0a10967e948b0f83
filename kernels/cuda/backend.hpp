#pragma once

#include <array>
#include <memory>
#include <string>
#include <vector>

#include "kernels/backend.hpp"
#include "kernels/cuda/rules.hpp"

struct CUstream_st;  // NOLINT(readability-identifier-naming): what cudaStream_t points to

namespace vit {

inline constexpr const char* kGpuMemoryAdvice =
    "Raise parallel.num_microbatches, set parallel.recompute or precision: bf16, or spread the model over more GPUs; "
    "`vit_train describe` shows where the memory goes";

struct Gpu {
  int ordinal = 0;  // among the visible ones
  std::string name;
  std::array<Index, 2> identity{};  // its UUID, which is the same in every process
  Index free_bytes = 0;
  bool has_bf16 = false;  // from sm_80 on
};

// Makes visible GPU number `place`, wrapping around, this thread's. Throws std::runtime_error with the cause if there
// is none that this build can use.
Gpu select_gpu(int place);

struct CudaOptions {
  // All ranks call it together, and each gets all their texts, joined in the order of the ranks.
  using AllGather = std::function<std::string(const std::string& own)>;

  bool tf32 = false;
  bool graphs = true;
  bool cudnn = true;
  bool deterministic = false;  // attention's backward then uses no atomics
  bool autotunes = false;
  AllGather all_gather;  // for autotuning, unless this rank is alone
  bool profile = false;  // marks operations for NVTX, and waits for each, so that the host can time them
  int sharers = 1;       // processes on the GPU
  Index most_workspace = Index{1} << 30U;  // bytes, for attention, convolutions and padded matmuls
  Index large_matmul = cuda::kLargeMatmul;
};

// How a kind of work reaches the GPU.
struct Route {
  std::string work;
  std::string runs_on;
  std::string reason;  // why not on the first choice; empty if it is that
  bool slow = false;   // a library is missing, or has refused what it should take

  std::string text() const { return work + " runs on " + runs_on + (reason.empty() ? "" : ", because " + reason); }
};

// Operations go to one stream. A second carries traffic, in the order in which it is given.
class CudaBackend : public Backend {
 public:
  // `enqueue` fills the second stream, which first waits for the operations so far. Returns a ticket for `join`.
  virtual int fork(const std::function<void(CUstream_st*)>& enqueue) = 0;

  // Later operations wait for that traffic. The host does not.
  virtual void join(int ticket) = 0;

  // While it lives, `check` is called again and again as the host waits for the GPU, with `true` when a wait begins.
  using Check = std::function<void(bool begins)>;
  virtual void while_waiting(std::weak_ptr<Check> check) = 0;

  // From now on, `listener` hears of each route the first time that it is taken.
  virtual void on_route(std::function<void(const Route&)> listener) = 0;

  // What our own kernels have read and written so far, outside attention and the matmuls themselves. The replay of a
  // graph adds nothing.
  virtual double pass_bytes() const = 0;
};

// For the GPU that was selected.
std::unique_ptr<CudaBackend> make_cuda_backend(const CudaOptions& options);

// Whether NCCL can be loaded.
bool has_nccl();

}  // namespace vit
