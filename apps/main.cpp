#include <csignal>
#include <iostream>
#include <thread>

#include "apps/arguments.hpp"
#include "lib/comm/host.hpp"
#include "lib/comm/launcher.hpp"
#include "lib/comm/watchdog.hpp"
#include "lib/config/trained.hpp"
#include "lib/io/error.hpp"
#include "lib/io/file.hpp"
#include "lib/io/text.hpp"
#include "lib/plan/machine.hpp"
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
    if (arguments.uses_ranks()) require_launcher_agrees(world);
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
  for (const std::string& warning : config.warnings) std::cerr << "warning: " << escape_line(warning) << '\n';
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
    if (const auto advice = grid_advice(config, job->mesh)) job->config.warnings.push_back(*advice);
  });
  if (command == Command::train || command == Command::verify) job->data = adopt_data(job->config, world);
  return std::move(job.value());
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

// A requeued job has the same arguments, and must not remove its own work.
int run_training(const Arguments& arguments, const World& world) {
  std::signal(SIGPIPE, SIG_IGN);  // a run outlives the reader of its output
  const bool overwrite = arguments.overwrite && !is_requeued();
  return train(make_job(arguments, world), world, overwrite) == Outcome::stopped ? 3 : 0;
}

int run(int argc, const char* const* argv, const World& world) {
  Arguments arguments;
  world.together([&] { arguments = parse_arguments(argc, argv); });
  if (arguments.command != Command::train) release_stop_signals();
  const bool json = arguments.json;
  switch (arguments.command) {
    case Command::train: return run_training(arguments, world);
    case Command::verify: verify(make_job(arguments, world), world, world.connector()); break;
    case Command::eval: answer(world, eval(make_job(arguments, world), world, json)); break;
    case Command::predict:
      answer(world, predict(make_job(arguments, world), world, arguments.images, arguments.top.value_or(5), json));
      break;
    case Command::describe:
      answer(world, [&, job = make_job(arguments, world)](std::ostream& out) mutable {
        warn_of_memory(job);
        warn(job.config);
        const Hosts hosts = fill_hosts(job.mesh.ranks(), arguments.ranks_per_host.value_or(job.mesh.ranks()));
        (json ? describe_as_json : describe_as_table)(job.placed({job.config.device == Device::cuda, hosts}),
                                                      arguments.ranks_per_host, out);
      });
      break;
    case Command::plan:
      answer(world, [&, config = read_config(arguments, world)](std::ostream& out) {
        warn(config);
        const std::string text =
            plan_layouts(config, {arguments.ranks, arguments.ranks_per_host, arguments.train_images}, json);
        out << (json ? text : escape_lines(text));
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
    if (world.rank() == 0) std::cerr << "error: " + escape_line(error.what()) + "\n";
  });
  return status;
}

// Several ranks that have bad arguments need MPI to report them once.
bool needs_mpi(int argc, const char* const* argv) try {
  return parse_arguments(argc, argv).uses_ranks();
} catch (const InputError&) {
  return launched_ranks() > 1;
}

}  // namespace
}  // namespace vit

int main(int argc, char** argv) try {
  vit::reserve_standard_streams();
  const bool with_mpi = vit::needs_mpi(argc, argv);
  if (!with_mpi && vit::launched_rank() > 0) return 0;  // the first rank answers
  if (with_mpi) vit::drop_openmp_binding();
  vit::catch_stop_signals();
  const vit::World world = with_mpi ? vit::World() : vit::World::alone();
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
  std::cerr << "error: " << vit::escape_line(vit::explain(error)) << '\n';
  return 1;
}
