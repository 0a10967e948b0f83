#include "apps/predictions.hpp"

#include <fmt/format.h>

#include <cmath>
#include <nlohmann/json.hpp>
#include <numeric>

#include "lib/base/csv.hpp"
#include "lib/base/json.hpp"
#include "lib/base/text.hpp"

namespace vit {

// Of equal logits the first label wins, as it does in the loss.
void Predictions::add(Index /*image*/, std::span<const float> logits) {
  Row& row = rows_.emplace_back();
  if (keeps_logits_) row.logits.assign(logits.begin(), logits.end());
  std::vector<Index> labels(logits.size());
  std::iota(labels.begin(), labels.end(), 0);
  std::partial_sort(labels.begin(), labels.begin() + top_, labels.end(),
                    [&](Index a, Index b) { return std::pair(-logits[a], a) < std::pair(-logits[b], b); });
  const double most = logits[labels[0]];
  double sum = 0;
  for (const float logit : logits) sum += std::exp(logit - most);
  for (const Index label : std::span(labels).first(top_)) {
    const double logit = logits[label];
    row.guesses.push_back({label, sigmoid_ ? 1 / (1 + std::exp(-logit)) : std::exp(logit - most) / sum});
  }
}

void Predictions::add_embedding(std::span<const float> features) {
  embeddings_.append(reinterpret_cast<const char*>(features.data()), features.size_bytes());
}

std::string Predictions::text() const {
  std::string text;
  for (std::size_t i = 0; i < rows_.size(); ++i) {
    text += printable(files_[i]) + "\n";
    for (const auto& [label, score] : rows_[i].guesses)
      text += fmt::format("  {:6.2f}%  {}\n", 100 * score, printable(names_[label]));
  }
  return text;
}

std::string Predictions::json(const std::string& model) const {
  std::string lines;
  for (std::size_t i = 0; i < rows_.size(); ++i) {
    const auto& [guesses, logits] = rows_[i];
    nlohmann::ordered_json json{{"image", files_[i]}};
    if (!guesses.empty()) {
      json.update({{"label", names_[guesses[0].label]}, {"index", guesses[0].label}});
      for (const auto& [label, score] : guesses)
        json["top"].push_back({{"label", names_[label]}, {"index", label}, {"score", score}});
      json["logits"] = logits;
    }
    lines += (i > 0 ? ",\n" : "") + json_line(json);
  }
  return fmt::format("{{\"model\":{},\"predictions\":[\n{}\n]}}\n", json_line(model), lines);
}

std::string Predictions::csv() const {
  std::string text = "image";
  for (Index place = 1; place <= top_; ++place)
    text += fmt::format(",label{0},score{0}", place > 1 ? fmt::format("_{}", place) : "");
  for (std::size_t i = 0; i < rows_.size(); ++i) {
    text += "\n" + csv_cell(files_[i], "./");  // which leaves it a path to the same file
    for (const auto& [label, score] : rows_[i].guesses)
      text += fmt::format(",{},{:.6f}", csv_cell(names_[label]), score);
  }
  return text + "\n";
}

// The header is a Python dictionary, padded so that the values are aligned.
std::string Predictions::npy(Index width) const {
  constexpr std::string_view kStart{"\x93NUMPY\1\0\x76\0", 10};  // version 1.0, and 118 bytes of header
  const std::string header =
      fmt::format("{{'descr': '<f4', 'fortran_order': False, 'shape': ({}, {})}}", rows_.size(), width);
  return fmt::format("{}{:<117}\n", kStart, header) + embeddings_;
}

}  // namespace vit
