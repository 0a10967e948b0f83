#include "lib/checkpoint/stored_weights.hpp"

#include <fmt/format.h>

#include <algorithm>
#include <numeric>
#include <set>

#include "lib/base/text.hpp"
#include "lib/checkpoint/directory.hpp"
#include "lib/checkpoint/shard_reader.hpp"

namespace vit {
namespace {

[[noreturn]] void refuse_extra(const std::string& path, const std::string& name) {
  throw InputError(
      fmt::format("{}: tensor {} has no place in the model that the config describes", path, printable(name)));
}

// torch.compile and PyTorch's wrappers for several GPUs each put a part into the names of a model's tensors.
std::string unwrapped(const std::string& name) {
  std::string plain = "." + name;
  for (const std::string_view part :
       {"._orig_mod.", ".module.", "._fsdp_wrapped_module.", "._checkpoint_wrapped_module."}) {
    for (std::size_t at = 0; (at = plain.find(part, at)) != std::string::npos;) plain.erase(at, part.size() - 1);
  }
  return plain.substr(1);
}

class HubWeights final : public StoredWeights {
 public:
  HubWeights(const std::string& folder, const TensorNames& names) : files_(folder) {
    std::vector<std::string> stored = files_.names();
    for (std::string& name : stored) name = in_file_.try_emplace(unwrapped(name), name).first->first;
    if (std::ranges::none_of(stored, [&](const std::string& name) { return name.starts_with(names.backbone); }))
      missing_prefix_ = names.backbone;
    const auto is_respelled = [&](const std::string& name) {
      return name.find(names.respelled[0].second) != std::string::npos;
    };
    if (!names.respelled.empty() && std::ranges::any_of(stored, is_respelled)) respelled_ = names.respelled;
  }

  std::string path() const override { return files_.path(); }

  std::optional<Index> size(const std::string& name) const override {
    const std::optional<Shape> shape = files_.shape(stored_name(name));
    if (!shape) return std::nullopt;
    // Unsigned, since a file can claim any shape.
    return static_cast<Index>(std::accumulate(shape->begin(), shape->end(), std::uint64_t{1}, std::multiplies<>()));
  }

  void expect(const StageParameters& stages, const NameFilter& is_unused) const override {
    std::set<std::string> wanted;
    for (const auto& [name, shape] : hub_tensors(stages)) files_.expect(*wanted.insert(stored_name(name)).first, shape);
    for (const std::string& name : files_.names()) {
      const std::string plain = unwrapped(name);
      if (!wanted.contains(name) && !is_unused(plain) && !is_unused(missing_prefix_ + plain))
        refuse_extra(path(), name);
    }
  }

  std::vector<float> read(const ParameterSpec& spec, Range rows, Range cols) override {
    std::vector<float> shard(rows.size() * cols.size());
    const HubMapping mapping(spec);
    for (const auto& [tensor, first, in_shard] : mapping.runs(rows, cols))
      files_.read(stored_name(*tensor), first, std::span(shard).subspan(in_shard.begin, in_shard.size()));
    return mapping.from_file_order(shard, rows, cols);
  }

 private:
  std::string stored_name(std::string name) const {
    for (const auto& [ours, theirs] : respelled_) {
      if (const std::size_t at = name.find(ours); at != std::string::npos) name.replace(at, ours.size(), theirs);
    }
    if (name.starts_with(missing_prefix_)) name.erase(0, missing_prefix_.size());
    return in_file_.contains(name) ? in_file_.at(name) : name;
  }

  SafetensorsFolder files_;
  std::map<std::string, std::string> in_file_;  // each tensor's name there, by its unwrapped name
  std::string missing_prefix_;
  std::vector<std::pair<std::string, std::string>> respelled_;
};

class CheckpointWeights final : public StoredWeights {
 public:
  explicit CheckpointWeights(const std::string& folder) : folder_(folder), reader_(folder, read_manifest(folder)) {}

  std::string path() const override { return folder_; }

  std::optional<Index> size(const std::string& name) const override {
    const Manifest::Entry* entry = reader_.find(name);
    return entry == nullptr ? std::nullopt : std::optional(entry->rows * entry->cols);
  }

  // Reading finds a parameter that is missing or has another shape.
  void expect(const StageParameters& stages, const NameFilter& is_unused) const override {
    std::set<std::string> wanted;
    for (const auto& stage : stages) {
      for (const ParameterSpec& spec : stage) wanted.insert(spec.name);
    }
    for (const ShardReader* reader = &reader_; reader != nullptr; reader = reader->frozen()) {
      for (const auto& [name, entry] : reader->manifest().parameters) {
        if (!wanted.contains(name) && !is_unused(name)) refuse_extra(path(), name);
      }
    }
  }

  std::vector<float> read(const ParameterSpec& spec, Range rows, Range cols) override {
    const bool has_ema = size(spec.name) && std::ranges::count(reader_.find(spec.name)->slots, "average") > 0;
    return reader_.read(spec, rows, cols, has_ema ? "average" : "weight");
  }

 private:
  std::string folder_;
  ShardReader reader_;
};

}  // namespace

std::unique_ptr<StoredWeights> open_weights(const std::string& folder, const TensorNames& names) {
  if (is_checkpoint(folder)) return std::make_unique<CheckpointWeights>(folder);
  return std::make_unique<HubWeights>(folder, names);
}

}  // namespace vit
