// One copy of derived data, such as an unpacked archive, for all of a job's ranks on a host.
#pragma once

#include <functional>
#include <memory>

#include "lib/base/file.hpp"
#include "lib/comm/world.hpp"

namespace vit {

// All ranks call this, and throw together. Of a host's ranks that give the same `key`, the first runs `fill` on a file
// in memory, and the others open that file. An MPI window would lie in /dev/shm, which containers limit to 64 MiB.
std::shared_ptr<const File> shared_file(const World& world, Index key, const std::function<void(File&)>& fill);

}  // namespace vit
