#include "tests/plan/pmpi_shim.hpp"

#define OMPI_SKIP_MPICXX
#include <mpi.h>

#include <utility>

namespace {

vit::test::Recorded recorded;
bool in_round = false;

}  // namespace

// NOLINTBEGIN(readability-identifier-naming, readability-inconsistent-declaration-parameter-name): MPI's names
int MPI_Isend(const void* data, int count, MPI_Datatype type, int to, int tag, MPI_Comm comm, MPI_Request* request) {
  int size = 0;
  PMPI_Type_size(type, &size);
  recorded.bytes += std::int64_t{count} * size;
  if (!std::exchange(in_round, true)) ++recorded.rounds;
  return PMPI_Isend(data, count, type, to, tag, comm, request);
}

int MPI_Testall(int count, MPI_Request* requests, int* done, MPI_Status* statuses) {
  in_round = false;
  return PMPI_Testall(count, requests, done, statuses);
}
// NOLINTEND(readability-identifier-naming, readability-inconsistent-declaration-parameter-name)

void vit::test::start_recording_mpi() {
  recorded = {};
  in_round = false;
}

vit::test::Recorded vit::test::recorded_mpi() { return recorded; }
