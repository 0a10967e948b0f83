#include "lib/engine/records.hpp"

#include <fmt/format.h>
#include <nlohmann/json.hpp>

#include "lib/base/units.hpp"

namespace vit {

std::string loss_text(double loss, const Task::Figures& figures) {
  std::string text = fmt::format("loss {:.4f}", loss);
  for (const auto& [name, value] : figures) text += fmt::format("  {} {:.4g}", name, value);
  return text;
}

std::string EvalRecord::text() const {
  std::string text = fmt::format("{} {}  accuracy {:.2f}% ({} of {})", split, loss_text(loss, figures),
                                 100 * accuracy(), format_count(correct), format_count(total));
  for (const auto& [name, value] : scores) text += fmt::format("  {} {:.2f}%", name, 100 * value);
  const auto indented = [](const std::string& lines) {  // so that no line can pass for one of the run's
    std::string block;
    for (const char letter : lines) block += letter == '\n' ? "\n         | " : std::string(1, letter);
    return block;
  };
  for (const WrittenSample& sample : samples)
    text += "\n  prompt | " + indented(sample.prompt) + "\n  writes | " + indented(sample.text);
  return text;
}

void EvalRecord::add_fields(nlohmann::ordered_json& json) const {
  json.update({{"split", split}, {"loss", loss}, {"correct", correct}, {"total", total}, {"accuracy", accuracy()}});
  for (const auto& [name, value] : figures) json[name] = value;
  for (const auto& [name, value] : scores) json[name] = value;
  for (const auto& [prompt, text, tokens] : samples)
    json["samples"].push_back({{"prompt", prompt}, {"text", text}, {"tokens", tokens}});
}

}  // namespace vit
