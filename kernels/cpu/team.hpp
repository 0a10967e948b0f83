// The OpenMP threads that the kernels and oneDNN share.
#pragma once

namespace vit::cpu {

// Starts as many of the `wanted` threads as OpenMP's settings allow, makes that the size of every later team, and
// returns it. oneDNN divides its work by the size that was asked for, so a smaller team would leave some of it undone.
int start_team(int wanted);

// Throws unless oneDNN's `cpu_runtime` is OpenMP or none. Any other starts threads of its own, or runs work later.
void require_openmp_runtime(unsigned cpu_runtime);

}  // namespace vit::cpu
