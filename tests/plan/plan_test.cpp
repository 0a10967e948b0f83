#include <fmt/format.h>
#include <fmt/ranges.h>

#include <cmath>
#include <numeric>
#include <random>

#include "kernels/cpu/backend.hpp"
#include "lib/mesh/conv_strategies.hpp"
#include "lib/plan/search.hpp"
#include "tests/plan/pmpi_shim.hpp"
#include "tests/support/catch.hpp"
#include "tests/support/helpers.hpp"

namespace vit::test {
namespace {

// A small model of odd sizes, on a mesh of 2 to `most_ranks` ranks with axes of up to `longest`.
std::string draw_layout(std::mt19937& random, int most_ranks, int longest) {
  const auto draw = [&](int least, int most) { return least + static_cast<int>(random() % (most - least + 1)); };
  const auto pick = [&](const std::vector<std::string>& words) { return words[random() % words.size()]; };
  const Mode& mode = modes()[random() % modes().size()];
  std::vector<int> sizes(4 + mode.axes.size());  // pp, dp, sharding, sep, and the grid
  int tp = 1;
  for (int ranks = 0; ranks < 2 || ranks > most_ranks; ranks = sizes[0] * sizes[1] * sizes[2] * sizes[3] * tp) {
    for (int& size : sizes) size = draw(0, 1) == 0 ? 1 : draw(2, longest);
    tp = std::accumulate(sizes.begin() + 4, sizes.end(), 1, std::multiplies());
  }
  const std::string schedule = pick({"gpipe", "1f1b", "zero_bubble", "interleaved virtual_pp_size=2"});
  const int chunks = sizes[0] * (schedule.ends_with('2') ? 2 : 1);
  std::string words =
      awkward() + fmt::format(
                      "tp_mode={} sequence_parallel={} tp_size={} tp_grid=[{}] pp_size={} dp_size={} "
                      "sharding_size={} sep_size={} pp_schedule={}",
                      mode.name, mode.sequence_parallel, tp, fmt::join(sizes.begin() + 4, sizes.end(), ","), sizes[0],
                      sizes[1], sizes[2], sizes[3], schedule);
  words += " sep_mode=" + pick({"all_to_all", "ring_attn"});
  words += " recompute=" + pick({"false", "true"});
  words += " precision=" + pick({"fp32", "bf16"});
  words += " topo_order=" + pick({"pp_first", "sharding_first", "[tp,sep,sharding,dp,pp]"});
  words += " model.patch_size=" + pick({"6", "10", "8 model.stem_channels=[5]"});
  if (draw(0, 1) == 1) {  // the words are split at spaces, which a strategy's name may leave out
    std::string strategy(conv_strategies()[random() % conv_strategies().size()].name);
    std::erase(strategy, ' ');
    words += " conv_strategy=" + strategy;
  }
  for (const auto& [key, least, most] : {std::tuple{"sharding_stage", 1, 3},
                                         {"num_microbatches", 1, 3},
                                         {"train.batch_size", 1, 7 * longest},
                                         {"model.num_hidden_layers", chunks, chunks + 2},
                                         {"model.num_attention_heads", 1, 9},
                                         {"model.hidden_size", 10, 50},
                                         {"model.intermediate_size", 1, 60},
                                         {"model.image_size", 20, 32},
                                         {"model.num_labels", 2, 12}}) {
    words += fmt::format(" {}={}", key, draw(least, most));
  }
  return words;
}

std::mt19937 seeded() {
  const char* seed = std::getenv("VIT_TEST_SEED");
  return std::mt19937(seed != nullptr ? std::stoul(seed) : 1);
}

TEST_CASE("predicted bytes are those of the MPI calls", "[.][PMPI]") {
  std::mt19937 random = seeded();
  const Machine machine = find_machine(config_of("machine=cpu"));
  for (int layout = 0; layout < 100; ++layout) {
    const std::string words = draw_layout(random, world().size(), 4);
    INFO(words);
    const Job job(config_of(words), std::nullopt);
    Index most = 0;
    if (world().rank() < job.mesh.ranks()) {
      const Footprint footprint = rehearse(job, world().rank());
      const auto backend = make_cpu_backend(1);
      Worker worker(job, world().rank(), *backend, world().connector(), footprint.arenas);
      start_recording_mpi();
      worker.step({.size = job.config.train.batch_size}, 1, 0);
      most = recorded_mpi().bytes;
      CHECK(most == footprint.all_sent());
    }
    world().max({&most, 1});
    Index budget = kPlenty;
    if (world().rank() == 0) CHECK(over_all_ranks({}, job, machine, budget).sent == most);
  }
}

TEST_CASE("the planner finds the busiest and the fullest of all ranks", "[plan]") {
  std::mt19937 random = seeded();
  const Machine machine = find_machine(config_of("machine=a100"));
  int not_the_first = 0;
  for (int layout = 0; layout < 40; ++layout) {
    const std::string words = draw_layout(random, 100, 9);
    INFO(words);
    const Job job(config_of(words), std::nullopt);
    std::vector<Index> sent;
    Index memory = 0;
    for (int rank = 0; rank < job.mesh.ranks(); ++rank) {
      const Footprint footprint = rehearse(job, rank);
      sent.push_back(footprint.all_sent());
      memory = std::max(memory, footprint.memory());
    }
    const Index most = *std::max_element(sent.begin(), sent.end());
    Index budget = kPlenty;
    const Price cost = over_all_ranks(price(job, machine), job, machine, budget);
    CHECK(cost.all_ranks);
    CHECK(cost.sent == most);
    CHECK(cost.peak_bytes() == memory);
    budget = 0;
    const Price hasty = over_all_ranks(price(job, machine), job, machine, budget);
    CHECK((!hasty.all_ranks && sent[0] <= hasty.sent && hasty.sent <= most));
    not_the_first += job.pipeline.stages == 1 && sent[0] < most ? 1 : 0;
  }
  CHECK(not_the_first > 0);
}

// Products run at 1 TFLOP/s and links at 1 GB/s, or ten times that within a host of four. All else is free.
Machine plain_machine() {
  Machine machine = find_machine(config_of("machine=a100"));
  machine.ranks_per_host = 4;
  machine.operation_us = 0;
  machine.memory_gb_per_second = 1e15;
  machine.product_sizes = {1};
  machine.rates.fill({{1000}, 1000});
  machine.within_host = {0, 10};
  machine.between_hosts = {0, 1};
  return machine;
}

Price price_of(const std::string& words, const Machine& machine = plain_machine()) {
  return price(Job(config_of(words), std::nullopt), machine);
}

bool near(double value, double wanted, double share = 1e-6) { return std::abs(value / wanted - 1) < share; }

TEST_CASE("a step's time follows from the machine's rates", "[plan]") {
  const Price one = price_of("");
  CHECK(near(one.spent.flops, 100 * 1.31e9 * 0.88, 0.03));  // the last block saves 12% of 1.31 GFLOP an image
  CHECK(near(one.seconds, one.spent.flops / 1e12));

  // On a CPU nothing hides traffic within a host.
  Machine cpu = plain_machine();
  cpu.device = Device::cpu;
  const Price four = price_of("dp_size=4", cpu);
  CHECK(near(four.spent.all_traffic(), 2 * 0.75 * 4 * 3'195'146 / 10e9, 0.01));
  CHECK(near(four.seconds, one.seconds / 4 + four.spent.all_traffic()));

  // A GPU hides the buckets that leave before backward ends. A ring over two hosts has four ranks' share of the
  // network.
  const double hidden = price_of("dp_size=4").spent.all_traffic() / four.spent.all_traffic();
  CHECK((0.05 < hidden && hidden < 0.6));
  Machine instant = plain_machine();
  instant.rates.fill({{1e15}, 1e15});
  CHECK(near(price_of("dp_size=8", instant).seconds, 2 * 0.875 * 4 * 3'195'146 / 4e9, 0.01));
  CHECK(price_of("tp_size=4 dp_size=2 topo_order=[tp,dp]").seconds > price_of("tp_size=4 dp_size=2").seconds);
}

TEST_CASE("a pipeline is idle for its schedule's share", "[plan]") {
  Machine machine = plain_machine();
  machine.within_host = {0, 1e15};
  const auto idle = [&](const std::string& schedule) {
    const Price cost = price_of(
        "model.num_hidden_layers=96 model.patch_size=16 train.batch_size=8 pp_size=4 num_microbatches=8 pp_schedule=" +
            schedule,
        machine);
    return cost.idle / cost.seconds;
  };
  CHECK(near(idle("gpipe"), 3.0 / 11, 0.05));
  CHECK(near(idle("1f1b"), 3.0 / 11, 0.05));
  CHECK(near(idle("interleaved virtual_pp_size=2"), 3.0 / 19, 0.1));
  CHECK(near(idle("zero_bubble"), 3.0 / 27, 0.1));
}

TEST_CASE("the search beats every layout of a list that it has not seen", "[plan]") {
  const std::string job =
      "machine=l40s precision=bf16 train.batch_size=64 model.image_size=224 model.patch_size=14 model.hidden_size=4096 "
      "model.num_attention_heads=32 model.intermediate_size=16384 model.num_hidden_layers=16 ";
  const Config config = config_of(job);
  const Machine machine = find_machine(config);
  const Found found = search(config, 8, {}, machine);
  REQUIRE(!found.layouts.empty());
  for (const Candidate& layout : found.layouts) CHECK(layout.price.peak_bytes() <= machine.memory_bytes());
  int fitting = 0;
  for (const std::string mesh : {"sharding_size=8", "sharding_size=8 sharding_stage=3", "tp_size=4 pp_size=2",
                                 "tp_mode=3d tp_size=8", "tp_mode=2d tp_size=4 sharding_size=2", "pp_size=8",
                                 "pp_size=4 sharding_size=2", "pp_size=4 tp_size=2 sequence_parallel=true"}) {
    for (const std::string schedule : {"1f1b", "zero_bubble", "interleaved virtual_pp_size=2"}) {
      for (const int microbatches : {1, 8, 32}) {
        const Price cost = price_of(
            fmt::format("{}{} num_microbatches={} pp_schedule={}", job, mesh, microbatches, schedule), machine);
        if (cost.peak_bytes() > machine.memory_bytes()) continue;
        ++fitting;
        CHECK(found.layouts.front().price.seconds <= cost.seconds);
      }
    }
  }
  CHECK(fitting > 20);
}

}  // namespace
}  // namespace vit::test
