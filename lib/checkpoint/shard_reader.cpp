#include "lib/checkpoint/shard_reader.hpp"

#include <fmt/format.h>

#include "lib/checkpoint/directory.hpp"
#include "lib/checkpoint/safetensors.hpp"
#include "lib/parallel/transpose.hpp"

namespace vit {

ShardReader::ShardReader(std::string checkpoint, Manifest manifest)
    : checkpoint_(std::move(checkpoint)), manifest_(std::move(manifest)) {
  const std::string folder = checkpoint_ + "/" + kFrozenFolder;
  const std::string file = folder + "/" + kManifestFile;
  if (stamp_of(file))
    frozen_ = std::make_unique<ShardReader>(folder, parse_manifest(read_text(file, kLargestText), file));
}

const Manifest::Entry* ShardReader::find(const std::string& name) const {
  const auto found = manifest_.parameters.find(name);
  return found != manifest_.parameters.end() ? &found->second : frozen_ ? frozen_->find(name) : nullptr;
}

std::vector<float> ShardReader::read(const ParameterSpec& spec, Range shard_rows, Range shard_cols,
                                     const std::string& slot_name) {
  const auto lacking = [&] {
    return InputError(fmt::format("{}/{}: it lacks the {} of {}, in the shape [{}, {}]", checkpoint_, kManifestFile,
                                  slot_name, spec.name, spec.rows.size(), spec.cols.size()));
  };
  if (!manifest_.parameters.contains(spec.name) && frozen_)
    return frozen_->read(spec, shard_rows, shard_cols, slot_name);
  if (!manifest_.parameters.contains(spec.name)) throw lacking();
  const Manifest::Entry& entry = manifest_.parameters.at(spec.name);
  const Index slot = std::ranges::find(entry.slots, slot_name) - entry.slots.begin();
  if (slot == std::ssize(entry.slots) || entry.rows != spec.rows.size() || entry.cols != spec.cols.size())
    throw lacking();

  // Rows and columns are those of the file from here on.
  if (entry.by_column) std::swap(shard_rows, shard_cols);
  std::vector<float> shard(shard_rows.size() * shard_cols.size());
  Index filled = 0;
  for (Manifest::Piece piece : entry.pieces) {
    if (entry.by_column) std::swap(piece.rows, piece.cols);
    const Range rows = shard_rows.overlap(piece.rows);
    const Range cols = shard_cols.overlap(piece.cols);
    for (Index row = rows.begin; row < rows.end && !cols.empty(); ++row) {
      const Index from = (row - piece.rows.begin) * piece.cols.size() + cols.begin - piece.cols.begin;
      const Index to = (row - shard_rows.begin) * shard_cols.size() + cols.begin - shard_cols.begin;
      part(piece.part).read(piece.offset + slot * piece.size() + from, std::span(shard).subspan(to, cols.size()));
      filled += cols.size();
    }
  }
  if (filled != std::ssize(shard)) throw lacking();
  if ((slot_name == "weight" || slot_name == "average") && !all_finite(shard))
    throw InputError(fmt::format("{}: tensor {} has a value that is not finite", checkpoint_, spec.name));
  if (entry.by_column) shard = transpose(shard, shard_rows.size(), shard_cols.size());
  return shard;
}

PartReader& ShardReader::part(Index number) {
  constexpr std::size_t kMostOpenFiles = 256;
  if (const auto found = parts_.find(number); found != parts_.end()) return found->second;
  if (parts_.size() == kMostOpenFiles) parts_.clear();
  return parts_.try_emplace(number, part_path(checkpoint_, number), manifest_.parts[number]).first->second;
}

}  // namespace vit
