#include "apps/jobs.hpp"

#include <fmt/format.h>
#include <cmath>
#include <iostream>

#include "lib/base/text.hpp"
#include "lib/comm/watchdog.hpp"
#include "lib/engine/device_setup.hpp"
#include "lib/models/load_config.hpp"
#include "lib/models/model_folder.hpp"
#include "lib/models/registry.hpp"
#include "lib/plan/machine.hpp"
#include "lib/plan/plan.hpp"

namespace vit {
namespace {

Config with_bf16_if(bool suits, const Config& config) {
  return suits ? with_settings(config, {{"precision", "the default on this GPU", Setting::Form::scalar, {"bf16"}}})
               : config;
}

Config with_device_precision(const Config& config, const World& world) {
  std::array<Index, 1> is_settled{config.given.contains("precision") || config.device == Device::cpu ? 1 : 0};
  world.max(is_settled);  // a later check finds ranks whose configs differ
  return with_bf16_if(is_settled[0] == 0 && has_bf16_gpus(config, world), config);
}

// `describe` goes on without a machine that it cannot read, and `plan` reports it.
bool plans_for_bf16(const Config& config) try {
  const Machine machine = find_machine(config);
  return machine.device == Device::cuda &&
         machine.peak_flops(Precision::bf16) > 1.5 * machine.peak_flops(Precision::fp32);
} catch (const InputError&) {
  return false;
}

}  // namespace

Config read_given_config(const ConfigArguments& arguments, const World& world) {
  Config config;
  world.run_or_fail_on_all_ranks([&] { config = given_config(arguments.file, arguments.overrides); });
  set_wait_limit(config.parallel.timeout_seconds);
  return config;
}

Config read_config(const Config& given, const World& world) {
  Config config;
  world.run_or_fail_on_all_ranks([&] { config = load_config(given); });
  return with_device_precision(config, world);
}

Config read_planned_config(const ConfigArguments& arguments, const World& world) {
  const Config loaded = load_config(read_given_config(arguments, world));
  const Config config = with_bf16_if(!loaded.given.contains("precision") && plans_for_bf16(loaded), loaded);
  return with_listing(config, model_of(config).task().find_sizes(config, {.model = stored_model(config)}, world));
}

TrainedModel read_trained_model(const ConfigArguments& arguments, const std::optional<std::string>& folder,
                                const World& world) {
  const Config given = read_given_config(arguments, world);
  TrainedModel trained;
  world.run_or_fail_on_all_ranks([&] { trained = load_trained_model(given, folder); });
  trained.config = with_device_precision(trained.config, world);
  return trained;
}

Job agree_on_job(Config config, std::optional<int> ranks, const World& world, Phase phase) {
  choose_tensor_mode(config, ranks, world);
  std::optional<Job> job;
  world.run_or_fail_on_all_ranks([&] {
    if (const auto advice = grid_advice(config, make_mesh(config, ranks))) config.warnings.push_back(*advice);
    job = make_job(config, ranks, phase);
  });
  return std::move(job.value());
}

Job evaluation_job(const TrainedModel& trained, std::shared_ptr<const Data> data, const World& world) {
  Job job = agree_on_job(trained.config, world.size(), world, Phase::evaluation);
  job.source = trained.model;
  job.data = std::move(data);
  return job;
}

Job training_job(const Config& config, const World& world, const std::optional<DataRequest>& request) {
  DataRequest asked = request.value_or(DataRequest{});
  world.run_or_fail_on_all_ranks([&] {
    if (config.parallel.tp_mode != "auto") make_mesh(config, world.size());  // to refuse a layout before any long read
    if (!request) asked.model = stored_model(config);
  });
  const std::shared_ptr<const Data> data = model_of(config).task().open(config, asked, world);
  Job job = agree_on_job(with_listing(config, data->listing()), world.size(), world);
  job.source = asked.model;
  job.data = data;
  return job;
}

void print_warnings(const Config& config) {
  for (const std::string& warning : config.warnings) std::cerr << "warning: " << escape_line(warning) << '\n';
}

void ModelArguments::declare(Options& options) {
  options.path(
      "--model", "FOLDER", folder,
      "A run's, a model's, an adapter's or a checkpoint's folder; by default output.dir, or else model.init_from");
  options.flag("--json", json, "Print JSON instead of text");
}

void require_finite_logits(const Totals& totals, const Config& config) {
  if (std::isfinite(totals.loss)) return;
  throw RunError(fmt::format("the model in {} gives logits that are not finite, and {}",
                             config.model.init_from.value_or(""), config.quote("precision")));
}

}  // namespace vit
