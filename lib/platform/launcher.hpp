// What mpirun, srun or another launcher has told this process through its environment.
#pragma once

#include "kernels/range.hpp"

namespace vit {

// These are known before MPI starts.
bool has_launcher();
bool is_under_mpirun();
Index launched_ranks();  // 1 without a launcher
Index launched_rank();   // 0 without one
bool is_requeued();      // by SLURM
int mpirun_pid();        // of mpirun, or of its daemon on another host; 0 without one

// Throws InputError if a launcher has started, or SLURM has set aside, another number of tasks than the world has
// ranks.
void require_launcher_agrees(int world_size);

// Whether this is one of several tasks that MPI has not joined, and not the first. They would all report one error.
bool is_stray_task(int world_size);

}  // namespace vit
