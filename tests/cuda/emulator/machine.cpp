#include "tests/cuda/emulator/machine.hpp"

#include <cuda_bf16.h>
#include <cuda_fp16.h>
#include <sanitizer/asan_interface.h>
#include <sys/mman.h>

#include <array>
#include <cstdlib>
#include <cstring>
#include <iostream>
#include <map>

#include "kernels/cuda/libraries.hpp"

namespace vit::emulator {
namespace {

constexpr std::size_t kAddressSpace = std::size_t{1} << 36U;
constexpr std::size_t kGap = 256;  // between allocations
constexpr std::size_t kHugePage = std::size_t{2} << 20U;

struct Counts : std::map<std::string, std::int64_t> {
  ~Counts() {
    if (setting("EMULATED_REPORT", 0) == 0) return;
    std::string line = "emulated:";
    for (const auto& [kind, number] : *this) line += " " + kind + "=" + std::to_string(number);
    std::cerr << line + "\n";
  }
} counts;

struct Memory {
  char* base =
      static_cast<char*>(mmap(nullptr, kAddressSpace, PROT_NONE, MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0));
  Allocations allocations;
  std::size_t in_use = 0;

  // Every wait opens and closes all pages, which is quicker when they are few.
  Memory() {
    base += -reinterpret_cast<std::uintptr_t>(base) % kHugePage;
    if (setting("EMULATED_DRY", 0) == 0) madvise(base, kAddressSpace - kHugePage, MADV_HUGEPAGE);
  }

  std::size_t extent() const {
    return allocations.empty()
               ? 0
               : (allocations.rbegin()->first - base + allocations.rbegin()->second + 2 * kGap - 1) / kGap * kGap;
  }
} memory;

}  // namespace

int setting(const char* name, int fallback) {
  const char* text = std::getenv(name);
  return text != nullptr ? std::stoi(text) : fallback;
}

bool lists(const char* name, const std::string& word) {
  const char* text = std::getenv(name);
  return text != nullptr && std::strstr(text, word.c_str()) != nullptr;
}

std::mt19937& random() {
  static std::mt19937 generator(setting("VIT_TEST_SEED", 1));
  return generator;
}

void count(const std::string& kind, std::int64_t more) { counts[kind] += more; }

void reject(const std::string& breach) {
  std::cerr << "the emulated GPU rejects this: " + breach + "\n";
  std::abort();
}

void* allocate_on_device(std::size_t bytes) {
  if (memory.in_use + bytes > static_cast<std::size_t>(setting("EMULATED_MIB", 4096)) << 20U) return nullptr;
  char* pointer = memory.base + memory.extent();
  memory.allocations[pointer] = bytes;
  memory.in_use += bytes;
  open_device_memory(true);
  ASAN_UNPOISON_MEMORY_REGION(pointer, bytes);
  ASAN_POISON_MEMORY_REGION(pointer + bytes, kGap);
  if (setting("EMULATED_DRY", 0) == 0)
    std::memset(pointer, 0xFF, std::min(bytes, std::size_t{1} << 20U));  // enough to be noticed
  open_device_memory(false);
  return pointer;
}

void free_on_device(void* pointer) {
  const auto found = memory.allocations.find(static_cast<const char*>(pointer));
  require(found != memory.allocations.end(), "cudaFree of what cudaMalloc did not return");
  ASAN_POISON_MEMORY_REGION(pointer, found->second);
  memory.in_use -= found->second;
  memory.allocations.erase(found);
}

std::size_t bytes_in_use() { return memory.in_use; }

void open_device_memory(bool open) {
  const std::size_t bytes = (memory.extent() + kHugePage - 1) / kHugePage * kHugePage;
  require(mprotect(memory.base, bytes, open ? PROT_READ | PROT_WRITE : PROT_NONE) == 0, "mprotect failed");
}

bool is_within(const Allocations& allocations, const void* pointer, std::size_t bytes) {
  const auto* first = static_cast<const char*>(pointer);
  const auto next = allocations.upper_bound(first);
  return next != allocations.begin() && first + bytes <= std::prev(next)->first + std::prev(next)->second;
}

void require_on_device(const void* pointer, std::size_t bytes, const char* what) {
  if (!is_within(memory.allocations, pointer, bytes))
    reject(std::string(what) + " is not within one allocation of device memory");
}

float read(Number type, const void* base, std::int64_t index) {
  if (type == Number::f32) return static_cast<const float*>(base)[index];
  if (type == Number::f16) return __half2float(static_cast<const __half*>(base)[index]);
  return __bfloat162float(static_cast<const __nv_bfloat16*>(base)[index]);
}

void write(Number type, void* base, std::int64_t index, float value) {
  switch (type) {
    case Number::f32: static_cast<float*>(base)[index] = value; break;
    case Number::f16: static_cast<__half*>(base)[index] = __float2half_rn(value); break;
    case Number::bf16: static_cast<__nv_bfloat16*>(base)[index] = __float2bfloat16_rn(value); break;
  }
}

}  // namespace vit::emulator

std::string vit::cuda::load(Library library) {
  const std::string name = std::array{"cublas_lt", "cudnn", "nccl"}[static_cast<int>(library)];
  return emulator::lists("EMULATED_MISSING", name) ? name + " is missing" : "";
}
