#pragma once

#include "apps/command.hpp"

namespace vit {

struct Arguments {
  std::unique_ptr<Command> command;  // null if there is only `text` to print
  ConfigArguments config;
  std::string text;  // the help or the version

  bool uses_ranks() const { return command && command->about().uses_ranks; }
};

Arguments parse_arguments(int argc, const char* const* argv);

}  // namespace vit
