#include "lib/checkpoint/write_plan.hpp"

#include <fmt/format.h>

#include "lib/checkpoint/part.hpp"
#include "lib/checkpoint/safetensors.hpp"

namespace vit {
namespace {

class ShardReader {
 public:
  ShardReader(const std::string& checkpoint, const Manifest& manifest) : checkpoint_(checkpoint), manifest_(manifest) {}

  std::vector<float> read(const Parameter& parameter, const std::string& slot_name) {
    const ParameterSpec& spec = parameter.spec;
    const auto lacking = [&] {
      return InputError(fmt::format("{}/{}: it lacks the {} of {}, in the shape [{}, {}]", checkpoint_, kManifestFile,
                                    slot_name, spec.name, spec.rows.size(), spec.cols.size()));
    };
    const Index slot = std::find(manifest_.slots.begin(), manifest_.slots.end(), slot_name) - manifest_.slots.begin();
    if (slot == std::ssize(manifest_.slots) || !manifest_.parameters.contains(spec.name)) throw lacking();
    const Manifest::Entry& entry = manifest_.parameters.at(spec.name);
    if (entry.rows != spec.rows.size() || entry.cols != spec.cols.size()) throw lacking();

    std::vector<float> shard(parameter.value.size());
    Index filled = 0;
    for (const Manifest::Piece& piece : entry.pieces) {
      const Range rows = parameter.rows.overlap(piece.rows);
      const Range cols = parameter.cols.overlap(piece.cols);
      for (Index row = rows.begin; row < rows.end && !cols.empty(); ++row) {
        const Index from = (row - piece.rows.begin) * piece.cols.size() + cols.begin - piece.cols.begin;
        const Index to = (row - parameter.rows.begin) * parameter.cols.size() + cols.begin - parameter.cols.begin;
        part(piece.part).read(piece.offset + slot * piece.size() + from, std::span(shard).subspan(to, cols.size()));
        filled += cols.size();
      }
    }
    if (filled != std::ssize(shard)) throw lacking();
    if (slot == 0 && !all_finite(shard))
      throw InputError(fmt::format("{}: tensor {} has a value that is not finite", checkpoint_, spec.name));
    return shard;
  }

 private:
  static constexpr std::size_t kMostOpenFiles = 256;

  PartReader& part(Index number) {
    if (const auto found = parts_.find(number); found != parts_.end()) return found->second;
    if (parts_.size() == kMostOpenFiles) parts_.clear();
    return parts_.try_emplace(number, part_path(checkpoint_, number), manifest_.parts[number]).first->second;
  }

  const std::string& checkpoint_;
  const Manifest& manifest_;
  std::map<Index, PartReader> parts_;
};

}  // namespace

Manifest make_write_plan(const StageParameters& stages, const Mesh& mesh, const std::vector<std::string>& slots) {
  Manifest plan{.slots = slots, .parts = std::vector<Manifest::Part>(mesh.ranks())};
  for (int stage = 0; stage < std::ssize(stages); ++stage) {
    for (const ParameterSpec& spec : stages[stage]) {
      if (spec.is_copy) continue;
      Manifest::Entry& entry = plan.parameters[spec.name] = {spec.rows.size(), spec.cols.size(), {}};
      for (const int holder : Place(mesh, mesh.first_rank_of_stage(stage)).members(spec.split())) {
        const Place place(mesh, holder);
        const std::vector<int> replicas = place.members(spec.replicated());
        const int writer = *std::min_element(replicas.begin(), replicas.end(),
                                             [&](int a, int b) { return plan.parts[a].values < plan.parts[b].values; });
        const Manifest::Piece piece{place.shard(spec.rows), place.shard(spec.cols), writer, plan.parts[writer].values};
        if (piece.size() > 0) entry.pieces.push_back(piece);
        plan.parts[writer].values += piece.size() * std::ssize(slots);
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
    for (const Slot& slot : slots) share.push_back(slot.shards[i].reshaped(1, slot.shards[i].size()));
  }
  return share;
}

void load_shards(const std::string& checkpoint, const Manifest& manifest, Parameters& parameters,
                 std::span<const Slot> slots, Backend& backend) {
  ShardReader reader(checkpoint, manifest);
  for (std::size_t i = 0; i < parameters.all().size(); ++i) {
    const Parameter& parameter = parameters.all()[i];
    parameters.set(parameter, reader.read(parameter, slots.front().name));  // the weights have rounded copies too
    for (const Slot& slot : slots.subspan(1)) {
      const std::vector<float> shard = reader.read(parameter, slot.name);
      backend.run(Upload{shard.data(), slot.shards[i]});
    }
  }
}

}  // namespace vit
