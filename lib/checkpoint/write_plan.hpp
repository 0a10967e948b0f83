// Which rank writes which rectangle of the state, and how a rank of any other layout finds its own among them.
#pragma once

#include <functional>
#include <span>
#include <string>
#include <vector>

#include "lib/checkpoint/manifest.hpp"
#include "lib/checkpoint/shard_reader.hpp"
#include "lib/parallel/parameters.hpp"

namespace vit {

using SlotNames = std::function<std::vector<std::string>(const Training&)>;

// A manifest with its slots, parts and parameters. Of a shard's replicas, the one with the least to write so far gets
// it.
Manifest make_write_plan(const StageParameters& stages, const Mesh& mesh, const SlotNames& slots_of);

// The parameters that a rank writes, by their places in `parameters.all()`, in the order of its part.
std::vector<std::size_t> parameters_to_write(const Manifest& plan, int rank, const Parameters& parameters);

// Fills this rank's shards of every slot. Throws InputError if what it needs is missing or damaged.
void load_shards(ShardReader& reader, Parameters& parameters, std::span<const Slot> slots, Backend& backend);

}  // namespace vit
