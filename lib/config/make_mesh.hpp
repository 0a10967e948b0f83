#pragma once

#include <optional>

#include "lib/config/config.hpp"
#include "lib/mesh/mesh.hpp"

namespace vit {

// The mesh that `config.parallel` asks for. Without a rank count, it is the smallest that the degrees allow.
Mesh make_mesh(const Config& config, std::optional<int> ranks);

}  // namespace vit
