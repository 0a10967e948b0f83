#include "lib/plan/measure.hpp"
#include "apps/jobs.hpp"

namespace vit {
namespace {

class MeasureCommand final : public Command {
 public:
  About about() const override {
    return {
        .name = "measure", .summary = "Time this machine, and print a file for parallel.machine", .uses_ranks = true};
  }

  int run(const ConfigArguments& arguments, const World& world) const override {
    answer(world, measure_machine(read_config(read_given_config(arguments, world), world), world));
    return 0;
  }
};

}  // namespace

std::unique_ptr<Command> measure_command() { return std::make_unique<MeasureCommand>(); }

}  // namespace vit
