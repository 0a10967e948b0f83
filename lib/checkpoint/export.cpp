#include "lib/checkpoint/export.hpp"

#include <filesystem>
#include <nlohmann/json.hpp>

#include "lib/base/error.hpp"
#include "lib/base/json.hpp"
#include "lib/checkpoint/hub_layout.hpp"
#include "lib/config/run_files.hpp"

namespace vit {
namespace {

namespace fs = std::filesystem;

constexpr const char* kStepKey = "vit_train_step";
constexpr Index kLargestJson = Index{256} << 20U;

// In the order in which they are replaced.
std::vector<const char*> known_files() {
  std::vector<const char*> names{kWeightsFile, kPreprocessorFile, kGenerationFile};
  names.insert(names.end(), kTokenizerFiles.begin(), kTokenizerFiles.end());
  names.insert(names.end(), {kModelFile, kScoreFile});
  return names;
}

std::string with_step(const std::string& text, Index step) {
  auto json = nlohmann::ordered_json::parse(text);
  json[kStepKey] = step;
  return json.dump(2) + "\n";
}

// Calls visit(spec, its position among its stage's parameters, place) for one copy of every shard of the model.
template <class Visit>
void for_each_shard(const StageParameters& stages, const Mesh& mesh, const Visit& visit) {
  for (int stage = 0; stage < std::ssize(stages); ++stage) {
    const Place first(mesh, mesh.first_rank_of_stage(stage));
    for (std::size_t i = 0; i < stages[stage].size(); ++i) {
      const ParameterSpec& spec = stages[stage][i];
      if (spec.is_copy) continue;
      for (const int rank : first.members(spec.split())) visit(spec, i, Place(mesh, rank));
    }
  }
}

}  // namespace

void export_model(const std::string& folder, const HubFiles& files, Index step, const StageParameters& stages,
                  Context& context, const World& world) {
  const Mesh& mesh = context.place.mesh();
  const auto own_shard = [&](std::size_t i) {
    const Parameter& parameter = context.parameters.all()[i];
    return HubMapping(parameter.spec)
        .to_file_order(context.parameters.download(parameter.value), parameter.rows, parameter.cols);
  };
  if (world.rank() != 0) {
    return for_each_shard(stages, mesh, [&](const ParameterSpec& /*spec*/, std::size_t i, const Place& place) {
      if (place.rank() == world.rank()) world.send(0, own_shard(i));
    });
  }

  const fs::path partial = folder + ".partial";
  fs::remove_all(partial);
  fs::create_directories(partial);
  SafetensorsWriter file(partial / kWeightsFile, hub_tensors(stages));
  for_each_shard(stages, mesh, [&](const ParameterSpec& spec, std::size_t i, const Place& place) {
    const Range rows = place.shard(spec.rows);
    const Range cols = place.shard(spec.cols);
    std::vector<float> shard = place.rank() == 0 ? own_shard(i) : std::vector<float>(rows.size() * cols.size());
    if (place.rank() != 0) world.receive(place.rank(), shard);
    if (!all_finite(shard))
      throw std::runtime_error("tensor " + spec.name + " has a value that is not finite, so no model is written");
    const HubMapping mapping(spec);
    for (const auto& [tensor, first, in_shard] : mapping.runs(rows, cols)) {
      file.write(*tensor, first, std::span(shard).subspan(in_shard.begin, in_shard.size()));
    }
  });
  file.sync();
  for (const auto& [name, text] : files)
    write_durably(partial / name, name == kModelFile ? with_step(text, step) : text);
  if (fs::exists(folder)) {
    // The other files differ only in the step and the score, so the first rename replaces the model.
    for (const char* name : known_files()) {
      if (!fs::exists(partial / name)) continue;
      fs::rename(partial / name, fs::path(folder) / name);
      sync_folder(folder);
    }
    fs::remove(partial);
  } else {
    sync_folder(partial);
    fs::rename(partial, folder);
  }
  sync_folder(fs::absolute(folder).parent_path());
}

Index exported_step(const std::string& folder, const HubFiles& files) try {
  const auto read = [&](const std::string& name) { return read_text(fs::path(folder) / name, kLargestJson); };
  const nlohmann::json json = parse_json_object(read(kModelFile), kModelFile);
  if (!json.contains(kStepKey) || !json[kStepKey].is_number_integer()) return 0;
  for (const auto& [name, text] : files) {
    const std::string found = read(name);
    if (name.ends_with(".json") ? !nlohmann::json::accept(found) : found.size() < text.size()) return 0;
  }
  const SafetensorsReader weights(fs::path(folder) / kWeightsFile);
  return json[kStepKey].get<Index>();
} catch (const IoError&) {
  throw;
} catch (const InputError&) {
  return 0;
}

void remove_model(const std::string& folder) {
  for (const char* name : known_files()) fs::remove(fs::path(folder) / name);
  std::error_code not_empty;
  fs::remove(folder, not_empty);
}

}  // namespace vit
