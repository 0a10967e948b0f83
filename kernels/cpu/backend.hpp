#pragma once

#include <memory>

#include "kernels/backend.hpp"

namespace vit {

// Our own vector kernels, and oneDNN for what they leave, on this many OpenMP threads.
std::unique_ptr<Backend> make_cpu_backend(int threads);

}  // namespace vit
