// Stands between the test program and MPI, and works out traffic from the calls alone. It knows nothing of lib/.
#pragma once

#include <cstdint>

namespace vit::test {

struct Recorded {
  std::int64_t bytes = 0;  // in this rank's MPI_Isend calls
  int rounds = 0;          // runs of those calls with no test for completion between them
};

// Forgets all calls so far.
void start_recording_mpi();

Recorded recorded_mpi();

}  // namespace vit::test
