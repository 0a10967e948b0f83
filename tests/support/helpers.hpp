#pragma once

#include <cstdlib>
#include <filesystem>
#include <fstream>
#include <sstream>
#include <string>

#include "lib/base/error.hpp"
#include "lib/base/file.hpp"
#include "lib/comm/world.hpp"
#include "lib/models/load_config.hpp"

namespace vit::test {

const World& world();

// VIT_TEST_DEVICE=cuda moves the kernel and layout tests to the GPU.
inline std::string test_device() {
  const char* device = std::getenv("VIT_TEST_DEVICE");
  return device != nullptr ? device : "cpu";
}

// Overrides separated by spaces. A key without a section is in `parallel`, unless it is a top-level one.
// `overrides` come first, and are taken as they are.
inline Config config_of(const std::string& words, std::vector<std::string> overrides = {}) {
  overrides.push_back("device=" + test_device());
  std::istringstream stream(words);
  for (std::string word; stream >> word;) {
    const bool complete =
        word.find('.') < word.find('=') || word.starts_with("precision=") || word.starts_with("seed=");
    overrides.push_back(complete ? word : "parallel." + word);
  }
  return load_config(std::nullopt, overrides);
}

// Nothing here divides evenly: 17 tokens, 5 heads, 5 layers, 53 MLP units, 11 samples. Weights are large enough for
// attention to be far from uniform.
inline const std::string& awkward() {
  static const std::string words =
      "data.source=generated model.patch_size=8 model.hidden_size=40 model.num_attention_heads=5 "
      "model.num_hidden_layers=5 model.intermediate_size=53 model.initializer_range=0.15 train.batch_size=11 "
      "model.hidden_dropout_prob=0.1 model.attention_probs_dropout_prob=0.2 train.label_smoothing=0.1 "
      "train.grad_clip=1 optimizer.lr=0.01 optimizer.weight_decay=0.1 ";
  return words;
}

template <class Work>
std::string input_error(const Work& work) {
  try {
    work();
  } catch (const InputError& error) {
    return error.what();
  }
  return "(no error)";
}

inline bool has(const std::string& text, const std::string& part) { return text.find(part) != std::string::npos; }

class TempFolder {
 public:
  TempFolder() : path_(std::filesystem::temp_directory_path() / "vit_test_XXXXXX") {
    if (mkdtemp(path_.data()) == nullptr) throw std::runtime_error("cannot create " + path_);
  }
  TempFolder(const TempFolder&) = delete;
  TempFolder& operator=(const TempFolder&) = delete;
  ~TempFolder() {
    std::error_code ignored;
    std::filesystem::remove_all(path_, ignored);
  }

  const std::string& path() const { return path_; }

  std::string write(const std::string& name, const std::string& bytes) const {
    std::ofstream(path_ + "/" + name, std::ios::binary) << bytes;
    return path_ + "/" + name;
  }

 private:
  std::string path_;
};

}  // namespace vit::test
