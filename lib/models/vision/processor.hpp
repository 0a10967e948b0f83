// preprocessor_config.json, which tells transformers how to turn an image into the model's pixels.
#pragma once

#include <string>

#include "lib/config/config.hpp"

namespace vit {

struct Processor {
  std::vector<Setting> settings;  // of the `data` section
  Setting image_size;             // without a key, if the file gives none
};

// `fallback_type` is the class, such as "ViT", whose defaults fill the gaps in a file that names none. Throws
// InputError if its resizing cannot be followed, unless the config `has_own_crop`.
Processor read_processor(const std::string& path, const std::string& fallback_type, bool has_own_crop);

std::string processor_json(const Config& config);

}  // namespace vit
