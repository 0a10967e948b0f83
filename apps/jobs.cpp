#include "apps/jobs.hpp"

#include <fmt/format.h>
#include <cmath>
#include <iostream>

#include "lib/base/text.hpp"
#include "lib/comm/watchdog.hpp"
#include "lib/models/registry.hpp"
#include "lib/plan/plan.hpp"

namespace vit {
namespace {

Config read_together(const World& world, const std::function<Config()>& load) {
  Config config;
  world.together([&] { config = load(); });
  set_wait_limit(config.parallel.timeout_seconds);
  return config;
}

}  // namespace

Config read_config(const ConfigArguments& arguments, const World& world) {
  return read_together(world, [&] { return load_config(arguments.file, arguments.overrides); });
}

Config read_sized_config(const ConfigArguments& arguments, const World& world) {
  Config config = read_config(arguments, world);
  model_of(config).task().find_sizes(config, world);
  return config;
}

Config read_trained_config(const ConfigArguments& arguments, const std::optional<std::string>& folder,
                           const World& world, RunData use) {
  return read_together(world, [&] { return load_trained_config(arguments.file, arguments.overrides, folder, use); });
}

Job agree_on_job(Config config, std::optional<int> ranks, const World& world, Use use) {
  if (config.parallel.tp_mode == "auto") model_of(config).task().find_sizes(config, world);
  choose_tensor_mode(config, ranks, world);
  std::optional<Job> job;
  world.together([&] {
    job = make_job(config, ranks, use);
    if (const auto advice = grid_advice(config, job->mesh)) job->config.warnings.push_back(*advice);
  });
  return std::move(job.value());
}

void print_warnings(const Config& config) {
  for (const std::string& warning : config.warnings) std::cerr << "warning: " << escape_line(warning) << '\n';
}

void ModelArguments::declare(Options& options) {
  options.path("--model", "FOLDER", folder,
               "A run's, a model's or a checkpoint's folder; by default output.dir, or else model.init_from");
  options.flag("--json", json, "Print JSON instead of text");
}

void require_finite_logits(const Totals& totals, const Config& config) {
  if (std::isfinite(totals.loss)) return;
  throw RunError(fmt::format("the model in {} gives logits that are not finite, and {}",
                             config.model.init_from.value_or(""), config.quote("precision")));
}

}  // namespace vit
