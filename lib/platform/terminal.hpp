#pragma once

#include <cstddef>

namespace vit {

// mpirun gives each rank a terminal of its own even when it writes to a file, so this asks about mpirun's output.
bool output_is_terminal();

std::size_t terminal_width();  // 80 if it is not known

}  // namespace vit
