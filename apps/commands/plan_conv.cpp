#include "lib/plan/plan_conv.hpp"
#include "apps/command.hpp"

namespace vit {
namespace {

class PlanConvCommand final : public Command {
 public:
  About about() const override {
    return {.name = "plan-conv",
            .summary = "List the 16 ways to split one convolution, with their costs",
            .reads_config = false};
  }

  void declare(Options& options) override {
    options.text("--input", question_.input, "Samples, channels and 1 to 3 sizes, such as 64x3x32x32");
    options.text("--weight", question_.weight, "Channels out and in, and the kernel, such as 256x3x4x4");
    options.text("--mesh", question_.mesh, "The sizes of two axes, such as 2x4");
    options.text("--stride", question_.stride, "One size, or one for each dimension");
    options.text("--padding", question_.padding, "Likewise");
    options.flag("--bias", question_.bias, "The convolution has a bias");
    options.flag("--json", json_, "Print JSON instead of a table");
  }

  int run(const ConfigArguments& /*arguments*/, const World& world) const override {
    answer(world, [&](std::ostream& out) { plan_conv(question_, json_, out); });
    return 0;
  }

 private:
  ConvQuestion question_;
  bool json_ = false;
};

}  // namespace

std::unique_ptr<Command> plan_conv_command() { return std::make_unique<PlanConvCommand>(); }

}  // namespace vit
