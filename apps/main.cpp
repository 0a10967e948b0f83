#include <iostream>
#include <thread>

#include "apps/arguments.hpp"
#include "lib/comm/slurm.hpp"
#include "lib/comm/watchdog.hpp"
#include "lib/config/trained.hpp"
#include "lib/io/error.hpp"
#include "lib/plan/measure.hpp"
#include "lib/plan/plan.hpp"
#include "lib/report/page.hpp"
#include "lib/train/describe.hpp"
#include "lib/train/inference.hpp"
#include "lib/train/signals.hpp"
#include "lib/train/train.hpp"
#include "lib/train/verify.hpp"

namespace vit {
namespace {

using Command = Arguments::Command;

// Rank 0 alone writes it.
void answer(const World& world, const std::function<void(std::ostream&)>& write) {
  world.together([&] {
    if (world.rank() != 0) return;
    write(std::cout);
    if (!std::cout.flush()) throw std::runtime_error("cannot write to standard output");
  });
}

void answer(const World& world, const std::string& text) {
  answer(world, [&](std::ostream& out) { out << text; });
}

Config read_config(const Arguments& arguments, const World& world) {
  const Command command = arguments.command;

  Config config;
  world.together([&] {
    if (command != Command::describe && command != Command::plan) require_slurm_agrees(world);
    config = command == Command::eval || command == Command::predict
                 ? load_trained_config(arguments.config, arguments.overrides, arguments.model)
                 : load_config(arguments.config, arguments.overrides);
  });
  config.profile = arguments.profile;
  set_wait_limit(config.parallel.timeout_seconds);
  return config;
}

// For the commands that have no Launch to do it.
void warn(const Config& config) {
  for (const std::string& warning : config.warnings) std::cerr << "warning: " << warning << '\n';
}

Job make_job(const Arguments& arguments, const World& world) {
  const Command command = arguments.command;
  const std::optional<int> ranks = command == Command::describe ? arguments.ranks : world.size();
  Config config = read_config(arguments, world);
  if (config.checkpoint.keep == 0) release_stop_signals();
  choose_tensor_mode(config, ranks, world);
  std::optional<Job> job;
  world.together([&] {
    job.emplace(config, ranks);
    if (command == Command::train || command == Command::verify) job->data = adopt_data(job->config);
  });
  return std::move(job.value());
}

int run(int argc, const char* const* argv, const World& world) {
  Arguments arguments;
  world.together([&] { arguments = parse_arguments(argc, argv); });
  if (arguments.command != Command::train) release_stop_signals();
  const bool json = arguments.json;
  switch (arguments.command) {
    case Command::train: return train(make_job(arguments, world), world) == Outcome::stopped ? 3 : 0;
    case Command::verify: verify(make_job(arguments, world), world, world.connector()); break;
    case Command::eval: answer(world, eval(make_job(arguments, world), world, json)); break;
    case Command::predict:
      answer(world, predict(make_job(arguments, world), world, arguments.images, arguments.top.value_or(5), json));
      break;
    case Command::describe:
      answer(world, [&, job = make_job(arguments, world)](std::ostream& out) {
        warn(job.config);
        const Hosts hosts = fill_hosts(job.mesh.ranks(), arguments.ranks_per_host.value_or(job.mesh.ranks()));
        (json ? describe_as_json : describe_as_table)(job.placed({job.config.device == Device::cuda, hosts}),
                                                      arguments.ranks_per_host, out);
      });
      break;
    case Command::plan:
      answer(world, [&, config = read_config(arguments, world)](std::ostream& out) {
        warn(config);
        out << plan_layouts(config, arguments.ranks, json);
      });
      break;
    case Command::measure: answer(world, measure_machine(read_config(arguments, world), world)); break;
    case Command::plan_conv:
      answer(world, [&](std::ostream& out) { plan_conv(arguments.convolution, json, out); });
      break;
    case Command::report:
      answer(world, [&](std::ostream& out) { out << report::write_page(arguments.runs, arguments.page, std::cerr); });
      break;
    case Command::print: answer(world, arguments.text); break;
  }
  return 0;
}

// For an error that all ranks know of. The others wait, or mpirun could end rank 0 before it has spoken.
int stop(const World& world, const std::exception& error, int status) {
  if (is_stray_task(world)) {
    std::this_thread::sleep_for(std::chrono::seconds(1));
    return status;
  }
  world.together([&] {
    if (world.rank() == 0) std::cerr << "error: " + std::string(error.what()) + "\n";
  });
  return status;
}

}  // namespace
}  // namespace vit

int main(int argc, char** argv) try {
  vit::catch_stop_signals();
  const vit::World world;
  try {
    int status = 0;
    vit::World::guard([&] { status = vit::run(argc, argv, world); });
    return status;
  } catch (const vit::InputError& error) {
    return vit::stop(world, error, 2);
  } catch (const vit::RunError& error) {
    return vit::stop(world, error, 1);
  }
} catch (const std::exception& error) {
  std::cerr << "error: " << error.what() << '\n';
  return 1;
}
