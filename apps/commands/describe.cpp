#include <fmt/format.h>

#include "apps/description.hpp"
#include "apps/jobs.hpp"
#include "lib/base/units.hpp"
#include "lib/engine/summary.hpp"
#include "lib/plan/machine.hpp"
#include "lib/platform/memory.hpp"

namespace vit {
namespace {

std::optional<std::string> memory_advice(const Job& job, Index bytes, const std::string& holder) {
  Index needed = 0;
  for (const Footprint& stage : dry_run_stages(job)) needed = std::max(needed, stage.memory());
  if (needed <= bytes) return std::nullopt;
  return fmt::format(
      "this layout does not fit: a rank needs {}, and {} has {}. `vit_train plan` looks for one that does",
      format_bytes(needed), holder, format_bytes(bytes));
}

// Against the planner's machine, or this host if that would be no more than a guess at some CPU's.
void warn_of_memory(Job& job) try {
  const Machine machine = find_machine(job.config);
  const std::optional<std::string> advice = job.config.parallel.machine || machine.device != Device::cpu
                                                ? memory_advice(job, machine.for_job(job.mesh.ranks()).memory_bytes(),
                                                                "a rank of \"" + machine.description + "\"")
                                                : memory_advice(job, host_ram_bytes(), "this whole host");
  if (advice) job.config.warnings.push_back(*advice);
} catch (const InputError& error) {
  job.config.warnings.push_back(std::string("the layout's memory is not checked: ") + error.what());
}

class DescribeCommand final : public Command {
 public:
  About about() const override {
    return {.name = "describe", .summary = "Show the mesh and each rank's shards, without launching ranks"};
  }

  void declare(Options& options) override {
    options.count("--ranks", ranks_, "How many ranks; by default, the product of the config's parallel sizes",
                  kLargestCount);
    options.count("--ranks-per-host", ranks_per_host_, "Show which groups would cross hosts", kLargestCount);
    options.flag("--json", json_, "Print JSON instead of tables");
  }

  int run(const ConfigArguments& arguments, const World& world) const override {
    Job job = agree_on_job(read_planned_config(arguments, world), ranks_, world);
    answer(world, [&](std::ostream& out) {
      warn_of_memory(job);
      print_warnings(job.config);
      const Hosts hosts = fill_hosts(job.mesh.ranks(), ranks_per_host_.value_or(job.mesh.ranks()));
      (json_ ? describe_as_json : describe_as_table)(job.placed({job.config.device == Device::cuda, hosts}),
                                                     ranks_per_host_, out);
    });
    return 0;
  }

 private:
  std::optional<int> ranks_;
  std::optional<int> ranks_per_host_;
  bool json_ = false;
};

}  // namespace

std::unique_ptr<Command> describe_command() { return std::make_unique<DescribeCommand>(); }

}  // namespace vit
