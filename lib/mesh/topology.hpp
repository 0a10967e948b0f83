#pragma once

#include <vector>

#include "lib/mesh/mesh.hpp"

namespace vit {

using Hosts = std::vector<Index>;  // for each rank, a number that stands for its host

// Where a job's ranks run.
struct Placement {
  bool on_gpus = false;
  Hosts hosts;              // empty if there is only one
  Index logit_rows = 8192;  // how many a GPU computes at once in a language model's head, unless its memory is short
};

// Hosts that are filled one after another, as mpirun and srun do by default.
inline Hosts fill_hosts(int ranks, int ranks_per_host) {
  Hosts hosts(ranks);
  for (int rank = 0; rank < ranks; ++rank) hosts[rank] = rank / ranks_per_host;
  return hosts;
}

// Whether some group over `axes` has members on two hosts.
inline bool crosses_hosts(const Mesh& mesh, const Axes& axes, const Hosts& hosts) {
  for (int rank = 0; rank < mesh.ranks(); ++rank) {
    int first = rank;
    for (const Axis axis : axes) first -= Place(mesh, rank).coordinate(axis) * mesh.stride(axis);
    if (hosts[rank] != hosts[first]) return true;
  }
  return false;
}

}  // namespace vit
