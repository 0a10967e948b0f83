#pragma once

#include <functional>
#include <memory>
#include <optional>
#include <ostream>
#include <string>
#include <vector>

#include "kernels/interface.hpp"
#include "lib/comm/world.hpp"
#include "lib/config/config.hpp"

namespace vit {

// Declares a command's arguments, and where their values go. It keeps CLI11, which is slow to compile, in one file.
class Options : public Interface {
 public:
  virtual void flag(const std::string& name, bool& value, const std::string& help) = 0;
  virtual void count(const std::string& name, std::optional<int>& value, const std::string& help, Index most) = 0;
  virtual void path(const std::string& name, const std::string& kind, std::optional<std::string>& value,
                    const std::string& help) = 0;
  virtual void text(const std::string& name, std::string& value,
                    const std::string& help) = 0;  // required if it is empty
  virtual void files(const std::string& name, std::vector<std::string>& values,
                     const std::string& help) = 0;  // one or more
};

inline constexpr Index kLargestCount = Index{1} << 20U;

// --config and --set.
struct ConfigArguments {
  std::optional<std::string> file;
  std::vector<std::string> overrides;
};

class Command : public Interface {
 public:
  struct About {
    const char* name;
    const char* summary;
    bool reads_config = true;
    bool uses_ranks = false;  // or else MPI is not started, and the first rank alone answers
    bool saves = false;       // on a stop signal, which otherwise ends the process at once
  };

  virtual About about() const = 0;
  virtual void declare(Options& /*options*/) {}
  virtual int run(const ConfigArguments& arguments, const World& world) const = 0;  // returns the exit status
};

// Each is in the file of its name in apps/commands.
std::unique_ptr<Command> train_command();
std::unique_ptr<Command> describe_command();
std::unique_ptr<Command> eval_command();
std::unique_ptr<Command> predict_command();
std::unique_ptr<Command> export_command();
std::unique_ptr<Command> verify_command();
std::unique_ptr<Command> plan_conv_command();
std::unique_ptr<Command> plan_command();
std::unique_ptr<Command> measure_command();
std::unique_ptr<Command> report_command();
std::unique_ptr<Command> keys_command();

// All ranks call these. Rank 0 alone writes to standard output, and all throw if it cannot.
void answer(const World& world, const std::function<void(std::ostream&)>& write);
void answer(const World& world, const std::string& text);

}  // namespace vit
