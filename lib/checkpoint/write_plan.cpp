#include "lib/checkpoint/write_plan.hpp"

#include "lib/checkpoint/shard_reader.hpp"

namespace vit {

Manifest make_write_plan(const StageParameters& stages, const Mesh& mesh, const SlotNames& slots_of) {
  Manifest plan{.slots = slots_of({}), .parts = std::vector<Manifest::Part>(mesh.ranks())};
  for (int stage = 0; stage < std::ssize(stages); ++stage) {
    for (const ParameterSpec& spec : stages[stage]) {
      if (spec.is_copy) continue;
      Manifest::Entry& entry =
          plan.parameters[spec.name] = {spec.rows.size(), spec.cols.size(), {}, slots_of(spec.training)};
      for (const int holder : Place(mesh, mesh.first_rank_of_stage(stage)).members(spec.split())) {
        const Place place(mesh, holder);
        const std::vector<int> replicas = place.members(spec.replicated());
        const int writer = *std::min_element(replicas.begin(), replicas.end(),
                                             [&](int a, int b) { return plan.parts[a].values < plan.parts[b].values; });
        const Manifest::Piece piece{place.shard(spec.rows), place.shard(spec.cols), writer, plan.parts[writer].values};
        if (piece.size() > 0) entry.pieces.push_back(piece);
        plan.parts[writer].values += piece.size() * std::ssize(entry.slots);
      }
    }
  }
  return plan;
}

std::vector<Tensor> tensors_to_write(const Manifest& plan, int rank, const Parameters& parameters,
                                     std::span<const Slot> slots) {
  std::map<Index, std::size_t> by_offset;
  for (std::size_t i = 0; i < parameters.all().size(); ++i) {
    for (const Manifest::Piece& piece : plan.parameters.at(parameters.all()[i].spec.name).pieces) {
      if (piece.part == rank) by_offset[piece.offset] = i;
    }
  }
  std::vector<Tensor> share;
  for (const auto& [offset, i] : by_offset) {
    for (const Slot& slot : slots) {
      if (slot.shards[i].given()) share.push_back(slot.shards[i].reshaped(1, slot.shards[i].size()));
    }
  }
  return share;
}

void load_shards(const std::string& checkpoint, const Manifest& manifest, Parameters& parameters,
                 std::span<const Slot> slots, Backend& backend) {
  ShardReader reader(checkpoint, manifest);
  for (std::size_t i = 0; i < parameters.all().size(); ++i) {
    const Parameter& parameter = parameters.all()[i];
    const auto read = [&](const Slot& slot) {
      return reader.read(parameter.spec, parameter.rows, parameter.cols, slot.name);
    };
    parameters.set(parameter, read(slots.front()));  // the weights have rounded copies too
    for (const Slot& slot : slots.subspan(1)) {
      if (slot.shards[i].given()) backend.run(Upload{read(slot).data(), slot.shards[i]});
    }
  }
}

}  // namespace vit
