#include "lib/checkpoint/export.hpp"

#include <fmt/format.h>

#include <filesystem>
#include <nlohmann/json.hpp>
#include <numeric>

#include "lib/base/error.hpp"
#include "lib/base/json.hpp"
#include "lib/checkpoint/hub_layout.hpp"
#include "lib/config/run_files.hpp"

namespace vit {
namespace {

namespace fs = std::filesystem;

constexpr const char* kStepKey = "vit_train_step";
constexpr const char* kIndexFile = "model.safetensors.index.json";
constexpr const char* kAside = ".replaced";
constexpr Index kLargestJson = Index{256} << 20U;

std::string with_step(const std::string& text, Index step, DType dtype) {
  auto json = nlohmann::ordered_json::parse(text);
  if (dtype == DType::bf16) json["dtype"] = json["torch_dtype"] = "bfloat16";  // as transformers 5 and 4 call it
  json[kStepKey] = step;
  return json.dump(2) + "\n";
}

// One file, or several with an index, named as transformers names them.
class WeightFiles {
 public:
  WeightFiles(const fs::path& folder, const std::map<std::string, Shape>& tensors, const OutputConfig& output,
              const char* single_file) {
    std::vector<std::map<std::string, Shape>> shards(1);
    Index total = 0;
    for (Index filled = 0; const auto& [name, shape] : tensors) {
      const Index bytes = std::accumulate(shape.begin(), shape.end(), size_of(output.dtype), std::multiplies<>());
      if (filled > 0 && filled + bytes > output.max_shard_bytes) {
        shards.emplace_back();
        filled = 0;
      }
      shards.back()[name] = shape;
      homes_[name] = shards.size() - 1;
      filled += bytes;
      total += bytes;
    }
    nlohmann::json index{{"metadata", {{"total_size", total}}}};
    for (const auto& shard : shards) {
      const std::string file = shards.size() == 1
                                   ? single_file
                                   : fmt::format("model-{:05}-of-{:05}.safetensors", files_.size() + 1, shards.size());
      files_.emplace_back(folder / file, shard, output.dtype);
      for (const auto& [name, shape] : shard) index["weight_map"][name] = file;
    }
    if (shards.size() > 1) write_durably(folder / kIndexFile, index.dump(2) + "\n");
  }

  void write(const std::string& name, Index first, std::span<const float> values) {
    files_[homes_.at(name)].write(name, first, values);
  }

  void sync() {
    for (SafetensorsWriter& file : files_) file.sync();
  }

 private:
  std::vector<SafetensorsWriter> files_;
  std::map<std::string, std::size_t> homes_;
};

// What users have put beside the model, such as its card.
void keep_other_files(const fs::path& from, const fs::path& to) {
  if (!fs::exists(from)) return;
  for (const fs::directory_entry& entry : fs::directory_iterator(from)) {
    const fs::path name = entry.path().filename();
    if (!is_of_a_model(name) && !fs::exists(to / name))
      fs::copy(entry, to / name, fs::copy_options::recursive | fs::copy_options::copy_symlinks);
  }
}

// Calls visit(spec, its position among its stage's parameters, place) for one copy of every shard of the model.
template <class Visit>
void for_each_shard(const StageParameters& stages, const Mesh& mesh, const StoredNames& names, const Visit& visit) {
  for (int stage = 0; stage < std::ssize(stages); ++stage) {
    const Place first(mesh, mesh.first_rank_of_stage(stage));
    for (std::size_t i = 0; i < stages[stage].size(); ++i) {
      const ParameterSpec& spec = stages[stage][i];
      if (spec.is_copy || names(spec, spec.name).empty()) continue;
      for (const int rank : first.members(spec.split())) visit(spec, i, Place(mesh, rank));
    }
  }
}

void write_folder(const std::string& folder, const HubFiles& texts, const OutputConfig& output, const char* single_file,
                  const StoredNames& names, const StageParameters& stages, const Context& context,
                  const ReadShard& read, const World& world) {
  const Mesh& mesh = context.place.mesh();
  const auto own_shard = [&](std::size_t i) {
    const Parameter& parameter = context.parameters.all()[i];
    return HubMapping(parameter.spec).to_file_order(read(parameter), parameter.rows, parameter.cols);
  };
  if (world.rank() != 0) {
    return for_each_shard(stages, mesh, names, [&](const ParameterSpec& /*spec*/, std::size_t i, const Place& place) {
      if (place.rank() == world.rank()) world.send(0, own_shard(i));
    });
  }

  const std::string target = fs::is_symlink(folder) ? fs::weakly_canonical(folder).string() : folder;
  const fs::path partial = target + ".partial";
  fs::remove_all(partial);
  fs::create_directories(partial);
  std::map<std::string, Shape> tensors;
  for (const auto& stage : stages) {
    for (const ParameterSpec& spec : stage) {
      for (const auto& [tensor, shape] : HubMapping(spec).tensors()) {
        for (const std::string& name : names(spec, tensor)) tensors[name] = shape;
      }
    }
  }
  WeightFiles file(partial, tensors, output, single_file);
  for_each_shard(stages, mesh, names, [&](const ParameterSpec& spec, std::size_t i, const Place& place) {
    const Range rows = place.shard(spec.rows);
    const Range cols = place.shard(spec.cols);
    std::vector<float> shard = place.rank() == 0 ? own_shard(i) : std::vector<float>(rows.size() * cols.size());
    if (place.rank() != 0) world.receive(place.rank(), shard);
    if (!all_finite(shard))
      throw std::runtime_error("tensor " + spec.name + " has a value that is not finite, so no model is written");
    const HubMapping mapping(spec);
    for (const auto& [tensor, first, in_shard] : mapping.runs(rows, cols)) {
      for (const std::string& name : names(spec, *tensor))
        file.write(name, first, std::span(shard).subspan(in_shard.begin, in_shard.size()));
    }
  });
  file.sync();
  write_files(partial, texts);
  keep_other_files(target, partial);
  sync_folder(partial);
  swap_folders(partial, target, target + kAside);
  std::error_code ignored;  // on NFS, a file that someone is reading stays; the next export removes it
  fs::remove_all(partial, ignored);
}

}  // namespace

bool is_of_a_model(const std::string& name) {
  const std::array others{kModelFile, kPreprocessorFile, kGenerationFile, kScoreFile, "additional_chat_templates"};
  const bool has_weights = name.starts_with("model") && (name.ends_with(".safetensors") || name == kIndexFile);
  return has_weights || std::ranges::count(kTokenizerFiles, name) > 0 || std::ranges::count(others, name) > 0;
}

void export_model(const std::string& folder, HubFiles files, Index step, const OutputConfig& output,
                  const StageParameters& stages, const Context& context, const ReadShard& read, const World& world) {
  if (world.rank() == 0) files[kModelFile] = with_step(files.at(kModelFile), step, output.dtype);
  const auto names = [](const ParameterSpec& spec, const std::string& tensor) {
    return std::vector<std::string>(spec.is_of_the_model() ? 1 : 0, tensor);
  };
  write_folder(folder, files, output, kWeightsFile, names, stages, context, read, world);
}

void export_adapter(const std::string& folder, const HubFiles& files, const StoredNames& names,
                    const StageParameters& stages, const Context& context, const World& world) {
  const ReadShard read = [&](const Parameter& one) { return context.parameters.download(one.value); };
  write_folder(folder, files, {.max_shard_bytes = std::numeric_limits<Index>::max()}, kAdapterWeightsFile, names,
               stages, context, read, world);
}

void finish_export(const std::string& folder) {
  if (!fs::exists(folder + kAside)) return;
  if (!fs::exists(folder)) fs::rename(folder + ".partial", folder);
  fs::remove_all(folder + kAside);
}

Exported inspect_export(const std::string& folder, const HubFiles& files) try {
  const auto read = [&](const std::string& name) { return read_text(fs::path(folder) / name, kLargestJson); };
  const nlohmann::json json = parse_json_object(read(kModelFile), kModelFile);
  if (!json.contains(kStepKey) || !json[kStepKey].is_number_integer()) return {};
  for (const auto& [name, text] : files) {
    const std::string found = read(name);
    if (name.ends_with(".json") ? !nlohmann::json::accept(found) : found.size() < text.size()) return {};
  }
  const SafetensorsFolder weights(folder);
  return {json[kStepKey].get<Index>(), json.contains("dtype")};
} catch (const IoError&) {
  throw;
} catch (const InputError&) {
  return {};
}

void remove_model(const std::string& folder) {
  if (!fs::exists(folder)) return;
  for (const fs::path& path : std::vector<fs::path>(fs::directory_iterator(folder), {})) {
    if (is_of_a_model(path.filename())) fs::remove_all(path);
  }
  std::error_code not_empty;
  fs::remove(folder, not_empty);
}

}  // namespace vit
