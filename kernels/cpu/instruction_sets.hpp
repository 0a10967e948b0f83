// What this CPU offers beyond Highway's targets. The answers are oneDNN's, so ONEDNN_MAX_CPU_ISA limits them.
#pragma once

namespace vit::cpu {

bool has_avx512_bf16() noexcept;
bool has_amx();

}  // namespace vit::cpu
