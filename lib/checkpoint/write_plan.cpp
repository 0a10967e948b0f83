#include "lib/checkpoint/write_plan.hpp"

namespace vit {

Manifest make_write_plan(const StageParameters& stages, const Mesh& mesh, const SlotNames& slots_of) {
  Manifest plan{.slots = slots_of({}), .parts = std::vector<Manifest::Part>(mesh.ranks())};
  for (int stage = 0; stage < std::ssize(stages); ++stage) {
    for (const ParameterSpec& spec : stages[stage]) {
      if (spec.is_copy || slots_of(spec.training).empty()) continue;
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

std::vector<std::size_t> parameters_to_write(const Manifest& plan, int rank, const Parameters& parameters) {
  std::map<Index, std::size_t> by_offset;
  for (std::size_t i = 0; i < parameters.all().size(); ++i) {
    const auto entry = plan.parameters.find(parameters.all()[i].spec.name);
    if (entry == plan.parameters.end()) continue;
    for (const Manifest::Piece& piece : entry->second.pieces) {
      if (piece.part == rank) by_offset[piece.offset] = i;
    }
  }
  std::vector<std::size_t> places(by_offset.size());
  std::ranges::transform(by_offset, places.begin(), &decltype(by_offset)::value_type::second);
  return places;
}

void load_shards(ShardReader& reader, Parameters& parameters, std::span<const Slot> slots, Backend& backend) {
  for (std::size_t i = 0; i < parameters.all().size(); ++i) {
    const Parameter& parameter = parameters.all()[i];
    for (const Slot& slot : slots) {
      if (!slot.shards[i].given()) continue;
      const std::vector<float> values = reader.read(parameter.spec, parameter.rows, parameter.cols, slot.name);
      &slot == slots.data() ? parameters.set(parameter, values) : backend.run(Upload{values.data(), slot.shards[i]});
    }
  }
}

}  // namespace vit
