#include "lib/engine/run_record.hpp"

#include <fmt/format.h>

#include <nlohmann/json.hpp>

#include "lib/base/text.hpp"
#include "lib/checkpoint/directory.hpp"
#include "lib/checkpoint/safetensors.hpp"

namespace vit {
namespace {

using Json = nlohmann::json;

Json json_of(const std::optional<Fingerprint>& files) {
  if (!files) return nullptr;
  return {{"bytes", files->bytes}, {"content", to_hex(files->content)}, {"stamps", to_hex(files->stamps)}};
}

std::optional<Fingerprint> fingerprint_in(const Json& json) {
  if (json.is_null()) return std::nullopt;
  return Fingerprint{json.at("bytes"), from_hex(json.at("content")), from_hex(json.at("stamps"))};
}

// A name that is not UTF-8 becomes a list of its bytes.
Json json_of(const std::vector<std::string>& names) {
  Json json = Json::array();
  for (const std::string& name : names)
    json.push_back(is_utf8(name) ? Json(name) : Json(std::vector<std::uint8_t>(name.begin(), name.end())));
  return json;
}

std::vector<std::string> names_in(const Json& json) {
  std::vector<std::string> names;
  for (const Json& name : json) {
    const auto bytes = name.is_string() ? std::vector<std::uint8_t>{} : name.get<std::vector<std::uint8_t>>();
    names.push_back(name.is_string() ? name.get<std::string>() : std::string(bytes.begin(), bytes.end()));
  }
  return names;
}

}  // namespace

std::string RunRecord::to_json() const {
  const Json json{{"given", config.given},      {"listing", listing ? Json(to_hex(*listing)) : Json()},
                  {"data", json_of(data)},      {"init_from", json_of(init_from)},
                  {"held_out", held_out},       {"classes", json_of(classes)},
                  {"skipped", json_of(skipped)}};
  return json.dump(2) + "\n";
}

RunRecord RunRecord::from_json(Config config, const std::string& text, const std::string& source) try {
  const Json json = Json::parse(text);
  config.given = json.at("given").get<std::set<std::string>>();
  return {.config = std::move(config),
          .listing = json.at("listing").is_null() ? std::nullopt : std::optional(from_hex(json["listing"])),
          .data = fingerprint_in(json.at("data")),
          .init_from = fingerprint_in(json.at("init_from")),
          .held_out = json.at("held_out"),
          .classes = names_in(json.at("classes")),
          .skipped = names_in(json.at("skipped"))};
} catch (const Json::exception& error) {
  throw InputError(fmt::format("{}: the file is damaged: {:.200}", source, error.what()));
} catch (const std::invalid_argument& error) {
  throw InputError(fmt::format("{}: the file is damaged: {}", source, error.what()));
}

std::vector<std::string> weight_files(const std::string& model) {
  return is_checkpoint(model) ? std::vector{model + "/" + kManifestFile} : SafetensorsFolder(model).paths();
}

RunRecord make_record(const Job& job, const std::optional<RunRecord>& earlier, const World& world, Index threads) {
  const Listing& listing = job.data->listing();
  RunRecord record{.config = job.config,
                   .listing = listing.checksum,
                   .held_out = listing.held_out,
                   .classes = listing.classes,
                   .skipped = listing.skipped};
  if (listing.files)
    record.data =
        listing.files->fingerprint(world, threads, earlier ? earlier->data.value_or(Fingerprint{}) : Fingerprint{});
  if (!earlier) {
    if (job.source.folder.empty()) return record;
    std::vector<std::string> paths;
    world.run_or_fail_on_all_ranks([&] { paths = weight_files(job.source.folder); });
    record.init_from = FileSet(paths, world).fingerprint(world, threads);
    return record;
  }
  record.init_from = earlier->init_from;
  const auto content = [](const RunRecord& one) { return one.data.value_or(Fingerprint{}).content; };
  if (!earlier->listing || (earlier->listing == record.listing && content(*earlier) == content(record))) return record;
  throw InputError(fmt::format("{}, which holds other data than the run in {} was trained on. {}",
                               job.config.quote("data.path"), job.config.output.dir, how_to_keep_weights(job.config)));
}

std::string how_to_keep_weights(const Config& config) {
  return fmt::format("To go on from its weights, start a new run with --set model.init_from={} --set output.dir=FOLDER",
                     config.output.dir);
}

}  // namespace vit
