// A model folder's files. An input is tried as each JSON file, as model.safetensors, and as that file's header alone.
#include "lib/checkpoint/safetensors.hpp"
#include "tests/fuzz/target.hpp"
#include "tests/support/helpers.hpp"

namespace vit::fuzz {
namespace {

constexpr const char* kHeader =
    R"({"__metadata__":{"format":"pt"},"a":{"dtype":"F32","shape":[2,3],"data_offsets":[0,24]},)"
    R"("b":{"dtype":"F16","shape":[],"data_offsets":[24,26]}})";

std::string with_header(const std::string& header) {
  const auto length = std::ssize(header);
  return std::string(reinterpret_cast<const char*>(&length), sizeof length) + header + std::string(64, '\0');
}

// A tensor that has the expected shape can be read whole.
void read_weights(const std::string& path) {
  const SafetensorsReader file(path);
  for (const std::string& name : file.names()) {
    if (test::input_error([&] { file.expect(name, {2, 3}); }) != "(no error)") continue;
    std::vector<float> values(6);
    require(test::input_error([&] { file.read(name, 0, values); }) == "(no error)", "an expected tensor can be read");
  }
}

}  // namespace

std::vector<std::string> seeds() {
  return {
      kHeader,
      with_header(kHeader),
      R"({"model_type": "vit", "qkv_bias": true, "num_channels": 3, "hidden_size": 48, "hidden_act": "gelu",
              "layer_norm_eps": 1e-12, "id2label": {"0": "caf\u00e9", "1": "b"}, "architectures": ["ViT"]})",
      R"({"model_type": "gpt2", "n_embd": 48, "n_head": 4, "n_inner": null, "vocab_size": 101, "embd_pdrop": 0.1,
              "activation_function": "gelu_new", "scale_attn_weights": true, "eos_token_id": 100})",
      R"({"model_type": "llama", "hidden_size": 48, "num_attention_heads": 4, "num_key_value_heads": 2,
              "pad_token_id": -1, "rope_theta": 5e5, "rope_scaling": {"rope_type": "llama3", "factor": 8,
              "low_freq_factor": 1, "high_freq_factor": 4, "original_max_position_embeddings": 64}})",
      R"({"image_mean": [0.5, 0.4, 0.3], "image_std": 0.2, "resample": 3, "rescale_factor": 0.5, "do_rescale": true})",
      R"({"weight_map": {"a": "part", "b": "part"}})"};
}

void try_input(const std::string& bytes) {
  static const test::TempFolder folder;
  folder.write("config.json", bytes);
  folder.write("preprocessor_config.json", bytes);
  folder.write("model.safetensors.index.json", bytes);
  folder.write("part", with_header(kHeader));
  std::filesystem::remove(folder.path() + "/model.safetensors");
  const std::vector<std::string> errors{
      test::input_error([&] { load_config(std::nullopt, {"model.init_from=" + folder.path()}); }),
      test::input_error([&] { SafetensorsFolder(folder.path()).shape("a"); }),
      test::input_error([&] { read_weights(folder.write("model.safetensors", bytes)); }),
      test::input_error([&] { read_weights(folder.write("model.safetensors", with_header(bytes))); })};
  for (const std::string& error : errors)
    require(error == "(no error)" || test::has(error, folder.path()), "a refusal names the file: " + error);
  if (std::count(errors.begin(), errors.end(), "(no error)") == 0) throw InputError(errors[0]);
}

}  // namespace vit::fuzz
