// The emulated GPU, as the libraries' doubles see it. Environment variables describe it:
//   EMULATED_GPUS=64  EMULATED_ARCH=90  EMULATED_MIB=4096  EMULATED_DRIVER=99000 (0 for none)
//   EMULATED_CUDNN=91900          its version; by default, that of the headers
//   EMULATED_MISSING=nccl,cudnn   libraries that cannot be loaded, or cutlass
//   EMULATED_REFUSES=cudnn_plans  what the libraries turn down: cudnn_plans, cublas_epilogues, cublas_heuristics,
//                                 cublas_first_algorithms or cublas_algorithms
//   EMULATED_SLOW=epilogues       cuBLASLt's epilogues take longer than a pass of their own
//   EMULATED_DRY=1                work is checked but not done, and the GPU's memory reads as zeros; for large shapes
//   EMULATED_LINK_FAILS=1         NCCL reports that a peer is lost
//   EMULATED_PATIENCE=120         seconds until a wait in NCCL counts as a deadlock
//   EMULATED_REPORT=1             prints at exit how often each kind of work was issued
#pragma once

#include <cuda_runtime_api.h>

#include <cstdint>
#include <functional>
#include <map>
#include <random>
#include <string>

namespace vit::emulator {

int setting(const char* name, int fallback);
bool lists(const char* name, const std::string& word);
std::mt19937& random();
void count(const std::string& kind, std::int64_t more = 1);

// A breach of a library's contract ends the process, so that no fallback can hide it.
[[noreturn]] void reject(const std::string& breach);
inline void require(bool holds, const char* breach) {
  if (!holds) reject(breach);
}

// ---- Memory. The host faults if it touches the device's, except while queued work runs.

using Allocations = std::map<const char*, std::size_t>;  // their bytes
bool is_within(const Allocations& allocations, const void* pointer, std::size_t bytes);

void* allocate_on_device(std::size_t bytes);  // full of NaN; null if there is no room
void free_on_device(void* pointer);
std::size_t bytes_in_use();
void open_device_memory(bool open);
void require_on_device(const void* pointer, std::size_t bytes, const char* what);  // within one allocation

enum class Number : std::uint8_t { f32, f16, bf16 };
inline std::size_t size_of(Number type) { return type == Number::f32 ? 4 : 2; }
float read(Number type, const void* base, std::int64_t index);
void write(Number type, void* base, std::int64_t index, float value);

// ---- Streams. Work runs only when the host waits, and then in an order that only events constrain.

void enqueue(cudaStream_t stream, const std::string& kind, std::function<void()> work);
void count_issued(const std::string& kind);  // as captured_KIND during a capture
void spend(double more);  // milliseconds on the clock that events read, besides a little for each piece of work
bool others_are_busy(cudaStream_t stream);
void require_no_capture(const char* call);
void finish_all();

}  // namespace vit::emulator
