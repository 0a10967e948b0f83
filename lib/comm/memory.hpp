// How much of a host's memory a job may have.
#pragma once

#include "lib/comm/cgroup.hpp"
#include "lib/comm/world.hpp"

namespace vit {

// Throws InputError on all ranks if they need more than some host, control group or `ulimit` allows.
void check_host_memory(const World& world, Index bytes);

Index host_ram_bytes();

}  // namespace vit
