// How much of a host's memory a job may have.
#pragma once

#include "lib/platform/cgroup.hpp"

namespace vit {

// Throws InputError if `ulimit`, the control group or the host allows less than these bytes, which this process, all
// ranks in its control group and all ranks on its host are going to need.
void require_memory(Index own, Index in_cgroup, Index on_host);

Index host_ram_bytes();
Index peak_resident_bytes();  // of this process

}  // namespace vit
