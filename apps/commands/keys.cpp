#include "lib/config/keys.hpp"
#include "apps/command.hpp"

namespace vit {
namespace {

class KeysCommand final : public Command {
 public:
  About about() const override {
    return {.name = "keys", .summary = "Print each config key's default and type, as JSON", .reads_config = false};
  }

  int run(const ConfigArguments& /*arguments*/, const World& world) const override {
    answer(world, keys_as_json());
    return 0;
  }
};

}  // namespace

std::unique_ptr<Command> keys_command() { return std::make_unique<KeysCommand>(); }

}  // namespace vit
