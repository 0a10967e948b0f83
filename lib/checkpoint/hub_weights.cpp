#include "lib/checkpoint/hub_weights.hpp"

#include <fmt/format.h>
#include <algorithm>
#include <set>

#include "lib/base/error.hpp"
#include "lib/base/text.hpp"

namespace vit {

HubWeights::HubWeights(const std::string& folder, std::string backbone) : files_(folder) {
  if (std::ranges::none_of(files_.names(), [&](const std::string& name) { return name.starts_with(backbone); }))
    missing_prefix_ = std::move(backbone);
}

std::string HubWeights::stored_name(const std::string& name) const {
  return name.starts_with(missing_prefix_) ? name.substr(missing_prefix_.size()) : name;
}

void HubWeights::expect(const std::map<std::string, Shape>& tensors,
                        const std::function<bool(const std::string&)>& is_unused) const {
  std::set<std::string> wanted;
  for (const auto& [name, shape] : tensors) files_.expect(*wanted.insert(stored_name(name)).first, shape);
  for (const std::string& name : files_.names()) {
    if (wanted.contains(name) || is_unused(name) || is_unused(missing_prefix_ + name)) continue;
    throw InputError(
        fmt::format("{}: tensor {} has no place in the model that the config describes", path(), printable(name)));
  }
}

std::vector<float> HubWeights::read(const Parameter& parameter) const {
  std::vector<float> shard(parameter.value.size());
  const HubMapping mapping(parameter.spec);
  for (const auto& [tensor, first, in_shard] : mapping.runs(parameter.rows, parameter.cols))
    read(*tensor, first, std::span(shard).subspan(in_shard.begin, in_shard.size()));
  return mapping.from_file_order(shard, parameter.rows, parameter.cols);
}

}  // namespace vit
