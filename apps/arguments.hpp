#pragma once

#include <cstdint>
#include <optional>
#include <string>
#include <vector>

#include "lib/plan/plan_conv.hpp"

namespace vit {

struct Arguments {
  enum class Command : std::uint8_t { train, describe, verify, eval, predict, plan, plan_conv, measure, report, print };

  Command command = Command::train;
  std::optional<std::string> config;
  std::vector<std::string> overrides;
  std::optional<int> ranks;
  std::optional<int> ranks_per_host;
  std::optional<int> train_images;
  ConvQuestion convolution;
  std::optional<std::string> model;  // a model's folder, or a run's
  std::vector<std::string> images;
  std::optional<int> top;
  bool json = false;
  bool profile = false;
  bool overwrite = false;
  std::vector<std::string> runs;  // to report on
  std::string page = "report.html";
  std::string text;  // to print: the help, the version or the keys

  bool uses_ranks() const {
    using enum Command;
    return command == train || command == verify || command == eval || command == predict || command == measure;
  }
};

Arguments parse_arguments(int argc, const char* const* argv);

}  // namespace vit
