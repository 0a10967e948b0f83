#include "lib/checkpoint/export.hpp"

#include <array>
#include <filesystem>
#include <nlohmann/json.hpp>

#include "lib/checkpoint/published.hpp"
#include "lib/config/model_folder.hpp"
#include "lib/io/error.hpp"
#include "lib/io/json.hpp"
#include "lib/model/vit.hpp"

namespace vit {
namespace {

namespace fs = std::filesystem;

constexpr const char* kStepKey = "vit_train_step";
constexpr std::array kFiles{kWeightsFile, kPreprocessorFile, kModelFile};
constexpr Index kLargestJson = Index{256} << 20U;

std::string model_json(const Config& config, Index step) {
  const ModelConfig& model = config.model;
  nlohmann::ordered_json json{{"architectures", {"ViTForImageClassification"}},
                              {"model_type", "vit"},
                              {"image_size", model.image_size},
                              {"patch_size", model.patch_size},
                              {"num_channels", 3},
                              {"hidden_size", model.hidden_size},
                              {"num_hidden_layers", model.num_hidden_layers},
                              {"num_attention_heads", model.num_attention_heads},
                              {"intermediate_size", model.intermediate_size},
                              {"qkv_bias", true},
                              {"hidden_act", config.show("model.hidden_act")},
                              {"layer_norm_eps", model.layer_norm_eps},
                              {"initializer_range", model.initializer_range},
                              {"hidden_dropout_prob", model.hidden_dropout_prob},
                              {"attention_probs_dropout_prob", model.attention_probs_dropout_prob}};
  if (!model.stem_channels.empty()) {
    json.erase("architectures");
    json["model_type"] = kStemModelType;
    json["note"] = "a ViT with a convolutional stem, which has no Hugging Face equivalent";
    json["stem_channels"] = model.stem_channels;
  }
  std::map<std::string, std::string> id2label;
  std::map<std::string, Index> label2id;
  const std::vector<std::string> names = all_label_names(config);
  for (Index label = 0; label < model.num_labels; ++label) {
    id2label[std::to_string(label)] = names[label];
    label2id[names[label]] = label;
  }
  json["id2label"] = nlohmann::json(id2label);
  json["label2id"] = nlohmann::json(label2id);
  json[kStepKey] = step;
  return json.dump(2, ' ', false, nlohmann::json::error_handler_t::replace) + "\n";
}

// What makes transformers' image processor give the pixels that the model was trained on.
std::string preprocessor_json(const Config& config) {
  const nlohmann::ordered_json json{
      {"image_processor_type", "ViTImageProcessor"},
      {"do_resize", true},
      {"size", {{"height", config.model.image_size}, {"width", config.model.image_size}}},
      {"resample", config.data.resample == Resample::bilinear ? 2 : 3},  // Pillow's numbers
      {"do_rescale", true},
      {"rescale_factor", 1.0 / 255},
      {"do_normalize", true},
      {"image_mean", config.data.mean},
      {"image_std", config.data.std}};
  return json.dump(2) + "\n";
}

// Calls visit(spec, its position among its stage's parameters, place) for one copy of every shard of the model.
template <class Visit>
void for_each_shard(const Config& config, const Mesh& mesh, const Visit& visit) {
  const auto stages = list_parameters(config, mesh);
  for (int stage = 0; stage < std::ssize(stages); ++stage) {
    const Place first(mesh, mesh.first_rank_of_stage(stage));
    for (std::size_t i = 0; i < stages[stage].size(); ++i) {
      const ParameterSpec& spec = stages[stage][i];
      for (const int rank : first.members(spec.split())) visit(spec, i, Place(mesh, rank));
    }
  }
}

}  // namespace

void export_model(const std::string& folder, const Config& config, Index step, Context& context, const World& world) {
  const Mesh& mesh = context.place.mesh();
  const auto own_shard = [&](std::size_t i) {
    const Parameter& parameter = context.parameters.all()[i];
    return PublishedForm(parameter.spec, config.model)
        .to_file_order(context.parameters.download(parameter.value), parameter.rows, parameter.cols);
  };
  if (world.rank() != 0) {
    return for_each_shard(config, mesh, [&](const ParameterSpec& /*spec*/, std::size_t i, const Place& place) {
      if (place.rank() == world.rank()) world.send(0, own_shard(i));
    });
  }

  const fs::path partial = folder + ".partial";
  fs::remove_all(partial);
  fs::create_directories(partial);
  SafetensorsWriter file(partial / kWeightsFile, published_tensors(config, mesh));
  for_each_shard(config, mesh, [&](const ParameterSpec& spec, std::size_t i, const Place& place) {
    const Range rows = place.shard(spec.rows);
    const Range cols = place.shard(spec.cols);
    std::vector<float> shard = place.rank() == 0 ? own_shard(i) : std::vector<float>(rows.size() * cols.size());
    if (place.rank() != 0) world.receive(place.rank(), shard);
    if (!all_finite(shard))
      throw std::runtime_error("tensor " + spec.name + " has a value that is not finite, so no model is written");
    const PublishedForm form(spec, config.model);
    for (const auto& [tensor, first, in_shard] : form.runs(rows, cols)) {
      file.write(form.names()[tensor], first, std::span(shard).subspan(in_shard.begin, in_shard.size()));
    }
  });
  file.sync();
  write_durably(partial / kPreprocessorFile, preprocessor_json(config));
  write_durably(partial / kModelFile, model_json(config, step));
  if (fs::exists(folder)) {
    // The JSON files differ only in the step, so the first rename replaces the model, and the last records it.
    for (const char* name : kFiles) {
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

Index exported_step(const std::string& folder) try {
  const auto read_json = [&](const char* name) {
    const std::string path = fs::path(folder) / name;
    return parse_json_object(read_text(path, kLargestJson), path);
  };
  const nlohmann::json json = read_json(kModelFile);
  if (!json.contains(kStepKey) || !json[kStepKey].is_number_integer()) return 0;
  read_json(kPreprocessorFile);
  const SafetensorsReader weights(fs::path(folder) / kWeightsFile);
  return json[kStepKey].get<Index>();
} catch (const IoError&) {
  throw;
} catch (const InputError&) {
  return 0;
}

void remove_model(const std::string& folder) {
  for (const char* name : kFiles) fs::remove(fs::path(folder) / name);
  std::error_code not_empty;
  fs::remove(folder, not_empty);
}

}  // namespace vit
