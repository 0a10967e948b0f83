#include "lib/engine/verify.hpp"
#include "apps/jobs.hpp"

namespace vit {
namespace {

class VerifyCommand final : public Command {
 public:
  About about() const override {
    return {.name = "verify",
            .summary = "Check on a few steps that this layout computes what one rank does",
            .uses_ranks = true};
  }

  int run(const ConfigArguments& arguments, const World& world) const override {
    verify(training_job(read_config(read_given_config(arguments, world), world), world), world, world.connector());
    return 0;
  }
};

}  // namespace

std::unique_ptr<Command> verify_command() { return std::make_unique<VerifyCommand>(); }

}  // namespace vit
