#pragma once

#include <optional>

#include "lib/config/config.hpp"
#include "lib/mesh/mesh.hpp"

namespace vit {

// The mesh that `config.parallel` asks for. Without a rank count, it is the smallest that the parallel sizes allow.
Mesh make_mesh(const Config& config, std::optional<int> ranks);

// What the mesh really is, if tp_size is too small or too odd for every axis of the mode to split something.
std::optional<std::string> grid_advice(const Config& config, const Mesh& mesh);

}  // namespace vit
