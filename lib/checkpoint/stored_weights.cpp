#include "lib/checkpoint/stored_weights.hpp"

#include <fmt/format.h>

#include <algorithm>
#include <numeric>
#include <set>

#include "lib/base/text.hpp"
#include "lib/checkpoint/directory.hpp"
#include "lib/checkpoint/shard_reader.hpp"
#include "lib/config/run_files.hpp"
#include "lib/parallel/adapter_spec.hpp"

namespace vit {
namespace {

[[noreturn]] void refuse_extra(const std::string& path, const std::string& name) {
  throw InputError(
      fmt::format("{}: tensor {} has no place in the model that the config describes", path, printable(name)));
}

// PEFT, torch.compile and PyTorch's wrappers for several GPUs each put a part into the names of a model's tensors.
std::string unwrapped(const std::string& name) {
  std::string plain = "." + name;
  for (const std::string_view part :
       {".base_model.model.", "._orig_mod.", ".module.", "._fsdp_wrapped_module.", "._checkpoint_wrapped_module."}) {
    for (std::size_t at = 0; (at = plain.find(part, at)) != std::string::npos;) plain.erase(at, part.size() - 1);
  }
  return plain.substr(1);
}

class HubWeights final : public StoredWeights {
 public:
  HubWeights(SafetensorsFolder files, const TensorNames& names) : files_(std::move(files)) {
    std::vector<std::string> stored = files_.names();
    for (std::string& name : stored) name = in_file_.try_emplace(unwrapped(name), name).first->first;
    if (std::ranges::none_of(stored, [&](const std::string& name) { return name.starts_with(names.backbone); }))
      missing_prefix_ = names.backbone;
    const auto is_respelled = [&](const std::string& name) {
      return std::ranges::any_of(names.respelled,
                                 [&](const auto& pair) { return name.find(pair.second) != std::string::npos; });
    };
    if (std::ranges::any_of(stored, is_respelled)) spelling_ = names;
    for (const auto& [name, in_file] : in_file_) add_slices(name, in_file);
  }

  std::string path() const override { return files_.path(); }

  std::optional<Index> size(const std::string& name) const override {
    const std::optional<Shape> shape = files_.shape(stored_name(name));
    if (!shape) return std::nullopt;
    // Unsigned, since a file can claim any shape.
    return static_cast<Index>(std::accumulate(shape->begin(), shape->end(), std::uint64_t{1}, std::multiplies<>()));
  }

  bool holds(const ParameterSpec& spec) const override {
    return size(spec.hub.parts.empty() ? spec.name : spec.hub.parts[0].tensor).has_value();
  }

  void expect(const StageParameters& stages, const NameFilter& is_unused) const override {
    std::set<std::string> wanted;
    for (auto [name, shape] : hub_tensors(stages)) {
      const Slice slice = slice_of(name);
      if (slice.experts > 0) shape = {slice.experts, slice.parts * shape[0], shape[1]};
      files_.expect(*wanted.insert(slice.tensor).first, shape);
    }
    for (const std::string& name : files_.names()) {
      const std::string plain = unwrapped(name);
      if (!wanted.contains(name) && !is_unused(plain) && !is_unused(missing_prefix_ + plain))
        refuse_extra(path(), name);
    }
  }

  std::vector<float> read(const ParameterSpec& spec, Range rows, Range cols) override {
    std::vector<float> shard(rows.size() * cols.size());
    const HubMapping mapping(spec);
    std::map<const std::string*, Slice> slices;
    for (const auto& [tensor, first, in_shard] : mapping.runs(rows, cols)) {
      const auto [slice, is_new] = slices.try_emplace(tensor);
      if (is_new) slice->second = slice_of(*tensor);
      files_.read(slice->second.tensor, slice->second.first + first,
                  std::span(shard).subspan(in_shard.begin, in_shard.size()));
    }
    return mapping.from_file_order(shard, rows, cols);
  }

 private:
  // Where a tensor lies in the files. That may be within one that has all of a layer's experts.
  struct Slice {
    std::string tensor;
    Index first = 0;
    Index experts = 0;
    Index parts = 1;  // matrices of each expert, one above the other
  };

  void add_slices(const std::string& name, const std::string& in_file) {
    constexpr Index kLargestSide = Index{1} << 21U;
    const Shape shape = files_.shape(in_file).value_or(Shape{});
    const bool has_gates = name.ends_with(".experts.gate_up_proj");
    if (shape.size() != 3 || (!has_gates && !name.ends_with(".experts.down_proj"))) return;
    if (std::ranges::min(shape) < 1 || std::ranges::max(shape) > kLargestSide || shape[0] > 4096) return;
    const std::vector<std::string> parts =
        has_gates ? std::vector<std::string>{"gate_proj", "up_proj"} : std::vector<std::string>{"down_proj"};
    for (Index i = 0, count = std::ssize(parts); i < shape[0] * count; ++i) {
      slices_[fmt::format("{}.{}.{}.weight", name.substr(0, name.rfind('.')), i / count, parts[i % count])] = {
          in_file, i * shape[1] / count * shape[2], shape[0], count};
    }
  }

  Slice slice_of(const std::string& name) const {
    const auto found = slices_.find(stored_name(name));
    return found != slices_.end() ? found->second : Slice{stored_name(name)};
  }

  std::string stored_name(const std::string& ours) const {
    std::string name = spelling_.respell(ours);
    if (name.starts_with(missing_prefix_)) name.erase(0, missing_prefix_.size());
    return in_file_.contains(name) ? in_file_.at(name) : name;
  }

  SafetensorsFolder files_;
  std::map<std::string, std::string> in_file_;  // each tensor's name there, by its unwrapped name
  std::string missing_prefix_;
  TensorNames spelling_;
  std::map<std::string, Slice> slices_;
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
        if (!wanted.contains(name) && !is_unused(name) && !name.ends_with(kLoadEnding)) refuse_extra(path(), name);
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

// A base model with what LoRA has trained: adapters, and whole parameters that take the place of the base's.
class AdaptedWeights final : public StoredWeights {
 public:
  AdaptedWeights(const StoredAdapter& adapter, const TensorNames& names)
      : adapter_(adapter), base_(open_weights(adapter.base, names)), trained_(open_adapter(adapter.folder, names)) {}

  std::string path() const override { return base_->path(); }

  std::optional<Index> size(const std::string& name) const override {
    return trained_->size(name) ? trained_->size(name) : base_->size(name);
  }

  // A head or a table that has trained may have another shape than the base's.
  void expect(const StageParameters& stages, const NameFilter& is_unused) const override {
    StageParameters of_base(1);
    StageParameters replaced(1);
    StageParameters trained(1);
    for (const auto& stage : stages) {
      for (const ParameterSpec& spec : stage) {
        if (trained_->holds(spec)) trained[0].push_back(spec);
        (trained_->holds(spec) && !spec.block ? replaced : of_base)[0].push_back(spec);
        for (const AdapterSpec& adapter : adapters_in(spec))
          trained[0].insert(trained[0].end(), {adapter.a, adapter.b});
      }
    }
    trained_->expect(trained, [&](const std::string& name) { return is_spare_copy(name) || is_unused(name); });
    std::map<std::string, Shape> names = hub_tensors(replaced);
    for (const ParameterSpec& spec : replaced[0]) names[spec.name];
    base_->expect(of_base, [&](const std::string& name) { return names.contains(name) || is_unused(name); });
  }

  std::vector<float> read(const ParameterSpec& spec, Range rows, Range cols) override {
    std::vector<float> shard = (trained_->holds(spec) ? trained_ : base_)->read(spec, rows, cols);
    if (!adapter_.merges) return shard;
    for (const AdapterSpec& adapter : adapters_in(spec))
      merge_adapter(adapter, adapter_.scale, std::bind_front(&StoredWeights::read, trained_.get()), rows, cols, shard);
    return shard;
  }

 private:
  std::vector<AdapterSpec> adapters_in(const ParameterSpec& weight) const {
    std::vector<AdapterSpec> adapters = adapters_of(weight, adapter_.rank);
    std::erase_if(adapters, [this](const AdapterSpec& adapter) { return !trained_->holds(adapter.a); });
    return adapters;
  }

  StoredAdapter adapter_;
  std::unique_ptr<StoredWeights> base_;
  std::unique_ptr<StoredWeights> trained_;
};

}  // namespace

std::string TensorNames::respell(std::string name) const {
  for (const auto& [ours, theirs] : respelled) {
    if (const std::size_t at = name.find(ours); at != std::string::npos) name.replace(at, ours.size(), theirs);
  }
  return name;
}

std::unique_ptr<StoredWeights> open_weights(const std::string& folder, const TensorNames& names,
                                            const std::optional<StoredAdapter>& adapter) {
  if (adapter) return std::make_unique<AdaptedWeights>(*adapter, names);
  if (is_checkpoint(folder)) return std::make_unique<CheckpointWeights>(folder);
  return std::make_unique<HubWeights>(SafetensorsFolder(folder), names);
}

std::unique_ptr<StoredWeights> open_adapter(const std::string& folder, const TensorNames& names) {
  if (is_checkpoint(folder)) return std::make_unique<CheckpointWeights>(folder);
  return std::make_unique<HubWeights>(SafetensorsFolder(folder, kAdapterWeightsFile), names);
}

}  // namespace vit
