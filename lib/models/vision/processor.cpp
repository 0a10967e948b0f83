#include "lib/models/vision/processor.hpp"

#include <fmt/format.h>

#include "lib/base/error.hpp"
#include "lib/base/text.hpp"
#include "lib/data/images/image.hpp"
#include "lib/models/common/hub_json.hpp"

namespace vit {
namespace {

using Json = nlohmann::json;

// The file's entries over the defaults of its class in transformers. Filters have Pillow's numbers.
Json with_defaults(const Json& file, const std::string& type) {
  Json json = Json::parse(R"({"do_resize": true, "size": 224, "resample": 2, "do_center_crop": false, "crop_size": 224,
      "do_rescale": true, "do_normalize": true, "image_mean": 0.5, "image_std": 0.5, "default_to_square": true})");
  json["rescale_factor"] = 1.0 / 255;
  if (type.starts_with("Beit")) json["resample"] = 3;
  if (type.starts_with("DeiT")) json.update(Json::parse(R"({"size": 256, "resample": 3, "do_center_crop": true})"));
  if (type.starts_with("Bit") || type.starts_with("CLIP")) {
    json.update(Json::parse(R"({"resample": 3, "do_center_crop": true, "default_to_square": false,
        "image_mean": [0.48145466, 0.4578275, 0.40821073], "image_std": [0.26862954, 0.26130258, 0.27577711]})"));
  }
  for (const auto& [name, value] : file.items()) {
    if (!value.is_null()) json[name] = value;
  }
  return json;
}

// A pixel is (byte x rescale_factor - mean) / std.
void add_normalisation(const Json& json, const std::string& path, std::vector<Setting>& settings) {
  const Json factor = json["do_rescale"] == false ? Json(1) : json["rescale_factor"];
  if (!factor.is_number() || factor <= 0) throw InputError(path + ": rescale_factor must be a number above 0");
  const auto add_channels = [&](const char* key, const char* name, double when_off) {
    Json values = json["do_normalize"] == false ? Json(when_off) : json[name];
    if (values.is_number()) values = Json::array({values, values, values});
    Setting setting{key, path, Setting::Form::list};
    for (const Json& value : values) {
      if (values.size() != 3 || !value.is_number())
        throw InputError(fmt::format("{}: {} must be a number, or a list of three", path, name));
      setting.items.push_back(fmt::format("{}", value.get<double>() / (255 * factor.get<double>())));
    }
    settings.push_back(setting);
  };
  add_channels("data.mean", "image_mean", 0);
  add_channels("data.std", "image_std", 1);
}

struct Size {
  double side = 0;  // 0 if it is neither a square nor a shortest edge
  bool is_shortest_edge = false;

  Size(const Json& json, bool number_is_square) {
    const auto entry = [&](const char* name) { return json.is_object() ? json.value(name, Json()) : Json(); };
    Json value = json;
    if (json.is_array() && json.size() == 2 && json[0] == json[1]) value = json[0];
    if (entry("height").is_number() && entry("height") == entry("width")) value = entry("height");
    if (entry("shortest_edge").is_number()) value = entry("shortest_edge");
    side = value.is_number() ? value.get<double>() : 0;
    is_shortest_edge = entry("shortest_edge").is_number() || (json.is_number() && !number_is_square);
  }
};

}  // namespace

Processor read_processor(const std::string& path, const std::string& fallback_type, bool has_own_crop) {
  const Json file = read_hub_json(path);
  const Json json = with_defaults(
      file, text_of(file.value("image_processor_type", file.value("feature_extractor_type", Json(fallback_type)))));
  const auto setting = [&](const char* key, const auto& value) {
    return Setting{key, path, Setting::Form::scalar, {fmt::format("{}", value)}};
  };
  Processor processor;
  add_normalisation(json, path, processor.settings);
  const Json& filter = json["resample"];
  processor.settings.push_back(setting("data.resample", filter == 2   ? "bilinear"
                                                        : filter == 3 ? "bicubic"
                                                                      : text_of(filter)));

  const Size size(json["size"], json["default_to_square"] == true);
  const bool crops = json["do_center_crop"] == true;
  const double side = crops ? Size(json["crop_size"], true).side : size.side;
  const bool is_followed = json["do_resize"] == true && side > 0 && side <= size.side;
  const bool has_other_steps = json.contains("crop_pct") || json.value("do_pad", Json()) == true;
  if (!has_own_crop && (is_followed ? has_other_steps : crops || json["do_resize"] == true)) {
    throw InputError(path +
                     ": only a resize to a square or by the shorter side, and then a crop within that, can be "
                     "followed. data.crop_pct and data.crop_mode choose the resizing in its place");
  }
  processor.image_size = is_followed ? setting("model.image_size", side) : Setting{};
  processor.settings.push_back(setting("data.crop_pct", is_followed ? side / size.side : 1));
  processor.settings.push_back(setting("data.crop_mode", is_followed && size.is_shortest_edge ? "center" : "squash"));
  return processor;
}

std::string processor_json(const Config& config) {
  using Ordered = nlohmann::ordered_json;
  const Resize resize = Resize::of(config);
  const auto square = [](Index side) { return Ordered{{"height", side}, {"width", side}}; };
  Ordered json{{"image_processor_type", "ViTImageProcessor"},
               {"do_resize", true},
               {"size", square(resize.before_crop())},
               {"resample", resize.resample == Resample::bilinear ? 2 : 3},
               {"do_rescale", true},
               {"rescale_factor", 1.0 / 255},
               {"do_normalize", true},
               {"image_mean", config.data.mean},
               {"image_std", config.data.std}};
  if (resize.mode == CropMode::center) json["size"] = Ordered{{"shortest_edge", resize.before_crop()}};
  if (json["size"] != square(resize.size))
    json.update(
        {{"image_processor_type", "BitImageProcessor"}, {"do_center_crop", true}, {"crop_size", square(resize.size)}});
  return hub_json_text(json);
}

}  // namespace vit
