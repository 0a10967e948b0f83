#include <limits>

#include "apps/jobs.hpp"
#include "lib/base/text.hpp"
#include "lib/plan/plan.hpp"

namespace vit {
namespace {

class PlanCommand final : public Command {
 public:
  About about() const override {
    return {.name = "plan", .summary = "Rank the layouts by predicted step time; --set fixes a parallel key"};
  }

  void declare(Options& options) override {
    options.count("--ranks", ranks_, "How many ranks; by default, the product of the config's parallel sizes",
                  kLargestCount);
    options.count("--ranks-per-host", ranks_per_host_, "In place of the machine's number", kLargestCount);
    options.count("--train-samples", train_samples_, "How many samples an epoch has, for its time",
                  std::numeric_limits<int>::max());
    options.flag("--json", json_, "Print JSON instead of a table");
  }

  int run(const ConfigArguments& arguments, const World& world) const override {
    answer(world, [&, config = read_planned_config(arguments, world)](std::ostream& out) {
      print_warnings(config);
      const std::string text = plan_layouts(config, {ranks_, ranks_per_host_, train_samples_}, json_);
      out << (json_ ? text : escape_lines(text));
    });
    return 0;
  }

 private:
  std::optional<int> ranks_;
  std::optional<int> ranks_per_host_;
  std::optional<int> train_samples_;
  bool json_ = false;
};

}  // namespace

std::unique_ptr<Command> plan_command() { return std::make_unique<PlanCommand>(); }

}  // namespace vit
