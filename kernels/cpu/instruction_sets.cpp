#include "kernels/cpu/instruction_sets.hpp"

#include <dnnl.h>

namespace vit::cpu {
namespace {

bool supports(dnnl_cpu_isa_t isa) {
  static const auto present = static_cast<unsigned>(dnnl_get_effective_cpu_isa());  // holds the bits of older sets
  return (present & static_cast<unsigned>(isa)) == static_cast<unsigned>(isa);
}

}  // namespace

bool has_avx512_bf16() noexcept { return supports(dnnl_cpu_isa_avx512_core_bf16); }
bool has_amx() { return supports(dnnl_cpu_isa_avx512_core_amx); }

}  // namespace vit::cpu
