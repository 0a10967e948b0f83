#include "lib/engine/launch.hpp"

#include <fmt/format.h>

#include <bit>
#include <cmath>
#include <utility>

#include "kernels/cpu/instruction_sets.hpp"
#include "kernels/cuda/backend.hpp"
#include "lib/base/error.hpp"
#include "lib/base/text.hpp"
#include "lib/base/units.hpp"
#include "lib/comm/values.hpp"
#include "lib/engine/first_weights.hpp"
#include "lib/engine/summary.hpp"
#include "lib/platform/terminal.hpp"

namespace vit {
namespace {

Console::Style console_style(const World& world) {
  if (world.rank() != 0) return Console::Style::silent;
  return output_is_terminal() ? Console::Style::bar : Console::Style::lines;
}

void require_same(const World& world, Checksum own, const std::string& what) {
  Index first = world.rank() == 0 ? static_cast<Index>(own) : std::numeric_limits<Index>::min();
  world.max({&first, 1});
  world.run_or_fail_on_all_ranks([&] {
    if (own != std::bit_cast<Checksum>(first))
      throw InputError(fmt::format("this rank and rank 0 have read different {}; every rank reads its own copy", what));
  });
}

// The ranks that split a layer repeat some work, and their copies of a weight would drift if they rounded otherwise.
void require_same_arithmetic(const World& world, const Mesh& mesh, const std::string& backend) {
  const std::string own = fmt::format("{} {} {}", backend, cpu::has_avx512_bf16(), cpu::has_amx());
  std::vector<Index> kinds(world.size());
  kinds[world.rank()] = static_cast<Index>(checksum(own) >> 1U);
  world.max(kinds);
  world.run_or_fail_on_all_ranks([&] {
    for (const int rank : Place(mesh, world.rank()).members(stage_axes() - data_axes())) {
      if (kinds[rank] == kinds[world.rank()]) continue;
      throw InputError(
          fmt::format("ranks {} and {} split one layer, but their CPUs have different instruction sets. Keep "
                      "parallel.tp_size and parallel.sep_size within hosts of one kind",
                      world.rank(), rank));
    }
  });
}

// Paths may differ from host to host.
void require_same_config(const World& world, Config config) {
  config.data.path = config.output.dir = "";
  config.parallel.machine.reset();
  config.data.tokenizer.reset();
  if (config.model.init_from) config.model.init_from = "";
  require_same(world, checksum(config.to_yaml() + (config.profile ? "--profile" : "")), "configs");
}

}  // namespace

Launch::Launch(const Job& job, const World& world, const Connect& connect, Index other_bytes, LaunchOptions options)
    : job_(job.placed({.on_gpus = true})), world_(world), console_(console_style(world)) {
  const Config& config = job.config;
  Footprint footprint;
  Checksum data_checksum = 0;
  world.run_or_fail_on_all_ranks([&] {
    footprint = dry_run(job_, world.rank());  // for the check of a GPU's memory
    if (job.data) data_checksum = listing().checksum + (listing().files ? listing().files->sample() : 0);
  });
  require_same(world, data_checksum, "data");
  require_same_config(world, config);  // second, since some keys follow the data
  cores_ = survey_cores(world);
  hosts_ = survey_hosts(world);
  fit_logits_to_gpus(job_, footprint, world, other_bytes);
  device_ = set_up_device(job, world, connect, cores_.threads, footprint, other_bytes);
  if (device_.on_cpu) {
    require_same_arithmetic(world, job_.mesh, backend().description());
    job_ = job.placed({.hosts = hosts_});
    footprint = dry_run(job_, world.rank());
  }
  check_host_memory(world, options.host_bytes + (device_.on_cpu ? footprint.memory() + other_bytes : 0));
  if (config.profile) {
    timed_ = recorder_.watch(backend());
    device_.connect = recorder_.watch(device_.connect, Place(job_.mesh, world.rank()));
  }
  worker_ =
      std::make_unique<Worker>(job_, world.rank(), timed_ ? *timed_ : backend(), device_.connect, footprint.arenas);

  if (!options.first_weights && !config.lora.r) return;
  Context& context = worker_->context();
  world.run_or_fail_on_all_ranks([&] {
    first_weights_ = open_first_weights(job_);
    if (!options.first_weights) first_weights_.changes.resize(1);
    for (const Parameter& one : context.parameters.all()) context.parameters.set(one, first_weights_.read(one));
  });
  context.parameters.refresh_compute_weights();
}

Loader Launch::loader(Phase phase) {
  return worker_->loader(data().batches(job_.config, phase, data_threads()), phase,
                         [this](const std::function<void()>& work) { world_.run_or_fail_on_all_ranks(work); });
}

void Launch::check_data() {
  const std::vector<std::string> faults =
      joined_on_all_ranks(world_, [&] { return data().check(world_, data_threads()); });
  if (faults.empty()) return;
  for (std::size_t i = 0; faults.size() > 1 && i < faults.size(); ++i) console_.warn(faults[i]);
  throw InputError((faults.size() == 1
                        ? faults[0]
                        : fmt::format("the {} files above are broken", format_count(std::ssize(faults)))) +
                   job_.task().words().how_to_skip_files);
}

void Launch::warn_of_replaced_files() {
  for (const std::string& message : joined_on_rank_0(world_, [&] { return data().replaced_files(); })) {
    if (replaced_.insert(message).second) console_.warn(message);
  }
}

void Launch::warn() {
  if (world_.rank() != 0) return;
  const Config& config = job_.config;
  for (const std::string& warning : config.warnings) console_.warn(warning);
  if (device_.on_cpu && cores_.usable < cores_.offered && cores_.offered >= 2 * cores_.ranks) {
    console_.warn(fmt::format("mpirun's binding leaves {} of this host's {} CPUs idle; give it --bind-to none",
                              cores_.offered - cores_.usable, cores_.offered));
  }
  if (!backend().accelerates(config.precision)) {
    console_.warn(fmt::format(
        "this device has no instructions for {0} matmuls, so {0} gives its own results but is no faster than fp32",
        config.show("precision")));
  }
  if (const std::optional<std::string> advice = placement_advice(job_, hosts_)) console_.warn(*advice);
  if (device_.on_cpu) return;
  device_.gpu->on_route([this](const Route& route) {
    if (route.slow) console_.warn(route.text() + ". That is slower than it should be");
  });
}

void Launch::introduce_inputs() {
  console_.say("device   " + device_.description);
  for (const std::string& line : first_weights_.changes) console_.say("weights  " + line);
  const DataConfig& source = job_.config.data;
  console_.say(fmt::format("data     {}: {}", source.source == DataSource::files ? source.path : "generated",
                           listing().summary));
  if (!device_.on_cpu) device_.gpu->on_route([this](const Route& route) { console_.say("route    " + route.text()); });
}

void Launch::introduce() {
  if (world_.rank() != 0) return;
  warn();
  console_.say(summarise(job_, dry_run_stages(job_), Detail::brief));
  introduce_inputs();
}

void require_finite(const Totals& totals, const std::string& loss_name, Index step, const Job& job) {
  if (std::isfinite(totals.loss) && std::isfinite(totals.grad_squares)) return;
  const Config& config = job.config;
  std::string advice =
      "Try a lower optimizer.lr, or set schedule.warmup_epochs or train.grad_clip. If output.dir has a checkpoint "
      "already, add --change-lr to go on from it at another rate, or --overwrite";
  if (step == 0 || (step == 1 && loss_name == "loss") || config.optimizer.lr == 0) {
    const char* input_keys = job.task().words().input_keys;
    advice = fmt::format("No update has changed the weights, so the first ones{} are too large: check {}{}{}",
                         input_keys != nullptr ? " or the inputs" : "",
                         config.model.init_from ? "model.init_from" : "model.initializer_range",
                         input_keys != nullptr ? std::string(", ") + input_keys : "",
                         config.precision == Precision::fp16 ? ", or use bf16, which has a wider range than fp16" : "");
  }
  if (config.precision == Precision::fp16 && config.parallel.tp_size > 1 && !config.parallel.reduce_activations_in_fp32)
    advice += ". Sums between ranks can overflow in fp16 too, which parallel.reduce_activations_in_fp32 prevents";
  throw Diverged(fmt::format("the {} is not finite at step {}, so the run stops without a model. {}",
                             std::isfinite(totals.loss) ? "gradient norm" : loss_name, step, advice));
}

}  // namespace vit
