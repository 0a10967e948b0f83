#include <fmt/format.h>
#include <fmt/ranges.h>

#include <cmath>
#include <numeric>
#include <random>

#include "kernels/cpu/backend.hpp"
#include "lib/mesh/conv_strategies.hpp"
#include "lib/models/registry.hpp"
#include "lib/plan/model_outline.hpp"
#include "lib/plan/search.hpp"
#include "tests/plan/pmpi_shim.hpp"
#include "tests/support/catch.hpp"
#include "tests/support/helpers.hpp"

namespace vit::test {
namespace {

// Sizes that divide nothing evenly, for a model of this `model.type`.
std::string draw_model(std::mt19937& random, const std::string& type) {
  const auto draw = [&](int least, int most) { return least + static_cast<int>(random() % (most - least + 1)); };
  const auto pick = [&](const std::vector<std::string>& words) { return words[random() % words.size()]; };
  const int heads = draw(1, 9);
  std::string words = type == "vit" ? awkward() : fmt::format("model.type={} data.source=generated ", type);
  words += fmt::format("model.hidden_size={}", type == "gpt2" ? heads * draw(2, 7) : draw(10, 50));
  words += fmt::format(" model.intermediate_size={}", draw(1, 60));
  words += fmt::format(" model.num_attention_heads={}", heads * (type == "llama" ? draw(1, 3) : 1));
  if (type == "vit") {
    words += " model.patch_size=" + pick({"6", "10", "8 model.stem_channels=[5]"});
    words += fmt::format(" model.image_size={}", draw(20, 32));
    words += fmt::format(" model.num_labels={}", draw(2, 12));
    if (draw(0, 1) == 0) return words;
    std::string strategy(conv_strategies()[random() % conv_strategies().size()].name);
    std::erase(strategy, ' ');  // the words are split at spaces, which a strategy's name may leave out
    return words + " conv_strategy=" + strategy;
  }
  // The larger vocabulary makes the head cost several blocks, so that the last chunk may hold none.
  words += " model.vocab_size=" + pick({"37", "1021"});
  words += " model.tie_word_embeddings=" + pick({"false", "true"});
  words += fmt::format(" model.max_position_embeddings={}", draw(3, 19));
  if (type == "llama") words += fmt::format(" model.num_key_value_heads={} model.head_dim={}", heads, 2 * draw(1, 3));
  return words;
}

// Such a model on a mesh of 2 to `most_ranks` ranks, with axes of up to `longest`.
std::string draw_layout(std::mt19937& random, const std::string& type, int most_ranks, int longest) {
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
  std::string words = draw_model(random, type) +
                      fmt::format(
                          " tp_mode={} sequence_parallel={} tp_size={} tp_grid=[{}] pp_size={} dp_size={} "
                          "sharding_size={} sep_size={} pp_schedule={}",
                          mode.name, mode.sequence_parallel, tp, fmt::join(sizes.begin() + 4, sizes.end(), ","),
                          sizes[0], sizes[1], sizes[2], sizes[3], schedule);
  words += " sep_mode=" + pick({"all_to_all", "ring_attn"});
  words += " recompute=" + pick({"false", "true"});
  words += " precision=" + pick({"fp32", "bf16"});
  words += " topo_order=" + pick({"pp_first", "sharding_first", "[tp,sep,sharding,dp,pp]"});
  for (const auto& [key, least, most] : {std::tuple{"sharding_stage", 1, 3},
                                         {"num_microbatches", 1, 3},
                                         {"train.batch_size", 1, 7 * longest},
                                         {"model.num_hidden_layers", chunks, chunks + 2}}) {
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
  for (int layout = 0; layout < 180; ++layout) {
    const char* type = layout < 100 ? "vit" : layout < 160 ? "llama" : "gpt2";
    const std::string words = draw_layout(random, type, world().size(), 4);
    INFO(words);
    const Job job = make_job(config_of(words), std::nullopt);
    Index most = 0;
    if (world().rank() < job.mesh.ranks()) {
      const Footprint footprint = dry_run(job, world().rank());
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
  for (int layout = 0; layout < 60; ++layout) {
    const std::string words = draw_layout(random, layout < 40 ? "vit" : "llama", 100, 9);
    INFO(words);
    // A job on GPUs cuts large microbatches into slices, which changes its memory.
    const Job job = make_job(config_of(words), std::nullopt).placed({.on_gpus = true});
    std::vector<Index> sent;
    Index memory = 0;
    for (int rank = 0; rank < job.mesh.ranks(); ++rank) {
      const Footprint footprint = dry_run(job, rank);
      sent.push_back(footprint.all_sent());
      memory = std::max(memory, footprint.memory());
    }
    const Index most = *std::max_element(sent.begin(), sent.end());
    Index budget = kPlenty;
    const StepCost cost = over_all_ranks(step_cost(job, machine), job, machine, budget);
    CHECK(cost.all_ranks);
    CHECK(cost.sent == most);
    CHECK(cost.peak_bytes() == memory);
    budget = 0;
    const StepCost hasty = over_all_ranks(step_cost(job, machine), job, machine, budget);
    CHECK((!hasty.all_ranks && sent[0] <= hasty.sent && hasty.sent <= most));
    not_the_first += job.pipeline.stages == 1 && sent[0] < most ? 1 : 0;
  }
  CHECK(not_the_first > 0);
}

// Matmuls run at 1 TFLOP/s and links at 1 GB/s, or ten times that within a host of four. All else is free.
Machine plain_machine() {
  Machine machine = find_machine(config_of("machine=a100"));
  machine.ranks_per_host = 4;
  machine.operation_us = 0;
  machine.memory_gb_per_second = 1e15;
  machine.matmul_sizes = {1};
  machine.rates.fill({{1000}, 1000});
  machine.within_host = {0, 10};
  machine.between_hosts = {0, 1};
  return machine;
}

StepCost cost_of(const std::string& words, const Machine& machine = plain_machine()) {
  return step_cost(make_job(config_of(words), std::nullopt), machine);
}

bool near(double value, double wanted, double share = 1e-6) { return std::abs(value / wanted - 1) < share; }

TEST_CASE("a step's time follows from the machine's rates", "[plan]") {
  const StepCost one = cost_of("");
  CHECK(near(one.spent.flops, 100 * 1.31e9 * 0.88, 0.03));  // the last block saves 12% of 1.31 GFLOP an image
  CHECK(near(one.seconds, one.spent.flops / 1e12));

  // On a CPU nothing hides traffic within a host.
  Machine cpu = plain_machine();
  cpu.device = Device::cpu;
  const StepCost four = cost_of("dp_size=4", cpu);
  CHECK(near(four.spent.all_traffic(), 2 * 0.75 * 4 * 3'195'146 / 10e9, 0.01));
  CHECK(near(four.seconds, one.seconds / 4 + four.spent.all_traffic()));

  // A GPU hides the buckets that leave before backward ends. A ring over two hosts has four ranks' share of the
  // network.
  const double hidden = cost_of("dp_size=4").spent.all_traffic() / four.spent.all_traffic();
  CHECK((0.05 < hidden && hidden < 0.6));
  Machine instant = plain_machine();
  instant.rates.fill({{1e15}, 1e15});
  CHECK(near(cost_of("dp_size=8", instant).seconds, 2 * 0.875 * 4 * 3'195'146 / 4e9, 0.01));
  CHECK(cost_of("tp_size=4 dp_size=2 topo_order=[tp,dp]").seconds > cost_of("tp_size=4 dp_size=2").seconds);
}

TEST_CASE("a pipeline is idle for its schedule's share", "[plan]") {
  Machine machine = plain_machine();
  machine.within_host = {0, 1e15};
  const auto idle = [&](const std::string& schedule) {
    const StepCost cost = cost_of(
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

// Each block has 4 x 64 x 64 + 3 x 64 x 128 = 40,960 weights, and the table has as many as three blocks.
constexpr const char* kLlama =
    "model.type=llama model.hidden_size=64 model.num_attention_heads=4 model.intermediate_size=128 "
    "model.num_hidden_layers=9 model.vocab_size=1920 model.max_position_embeddings=32 train.batch_size=8 ";

TEST_CASE("a language model's FLOPs count its head, its key heads and its causal mask", "[plan]") {
  const double tokens = 8 * 32;
  const double attention = 9 * 12.0 * 64 * 8 * (32 * 33) / 2;
  CHECK(near(cost_of(kLlama).spent.flops, 6 * tokens * (9 + 3) * 40'960 + attention));
  const double saved = 6 * tokens * 9 * 2 * 64 * 48;  // K and V shrink from 64 columns to 16
  CHECK(near(cost_of(kLlama + std::string("model.num_key_value_heads=1")).spent.flops,
             cost_of(kLlama).spent.flops - saved));
}

TEST_CASE("the estimate of a pipeline counts the head's cost and the tables' size", "[plan]") {
  const Config untied = config_of(kLlama);
  const Config tied = config_of(kLlama + std::string("model.tie_word_embeddings=true"));
  CHECK(near(ModelOutline(untied).load(1, 1).stage_size, 15, 0.01));
  CHECK(near(ModelOutline(tied).load(1, 1).stage_size, 12, 0.01));
  CHECK(near(ModelOutline(tied).largest_matrix(), 1920.0 / 256));

  // On four stages, the last holds only the head, and the first holds the table and three blocks.
  const PipelineLoad four = ModelOutline(untied).load(4, 1);
  CHECK(four.chunk_blocks == 3);
  CHECK(near(four.stage_size, 6, 0.01));
  const PipelineLoad eight = ModelOutline(untied).load(8, 1);
  CHECK(eight.chunk_blocks == 2);
  CHECK(near(eight.chunk_cost, 3, 0.15));
}

TEST_CASE("a pipeline waits for the gradient of a tied table", "[plan]") {
  Machine machine = plain_machine();
  machine.within_host = {0, 0.01};
  const std::string job = kLlama + std::string("pp_size=4 num_microbatches=2 model.tie_word_embeddings=");
  const double table_seconds = 4 * 64 * 1920 / 1e7;
  CHECK(near(cost_of(job + "true", machine).seconds - cost_of(job + "false", machine).seconds, table_seconds, 0.01));
}

TEST_CASE("a CPU's memory includes what its matmuls keep", "[plan]") {
  const auto kept = [](const std::string& words, const Machine::Cpu& cpu) {
    Machine machine = find_machine(config_of("machine=cpu"));
    const Index with_own_kernel = cost_of(kLlama + words, machine).other_bytes;
    machine.cpu = cpu;
    return cost_of(kLlama + words, machine).other_bytes - with_own_kernel;
  };
  // oneDNN packs each weight for forward and for backward, however often a step uses it.
  constexpr Index kWeights = Index{9 + 3} * 40'960;
  CHECK(kept("", {.all_on_onednn = true}) == 2 * kWeights * 4);
  CHECK(kept("num_microbatches=4 recompute=true", {.all_on_onednn = true}) == 2 * kWeights * 4);
  CHECK(kept("precision=bf16", {.bf16_on_onednn = true}) == 2 * kWeights * 2);
  CHECK(kept("precision=fp16", {.bf16_on_onednn = true}) == 0);
  const Index capped = kept("model.hidden_size=1024", {.all_on_onednn = true});
  CHECK((Index{60} << 20U < capped && capped <= Index{64} << 20U));

  // Without 16-bit instructions, it keeps the largest operands in f32. The head's weight is one of them.
  CHECK(kept("precision=fp16", {.all_on_onednn = true}) > Index{64} * 1920 * 4);
}

TEST_CASE("the search beats every layout of a list that it has not seen", "[plan]") {
  const std::string job =
      "machine=l40s precision=bf16 train.batch_size=64 model.image_size=224 model.patch_size=14 model.hidden_size=4096 "
      "model.num_attention_heads=32 model.intermediate_size=16384 model.num_hidden_layers=16 ";
  const Config config = config_of(job);
  const Machine machine = find_machine(config);
  const Found found = search(config, 8, {}, machine);
  REQUIRE(!found.layouts.empty());
  for (const Candidate& layout : found.layouts) CHECK(layout.cost.peak_bytes() <= machine.memory_bytes());
  int fitting = 0;
  for (const std::string mesh : {"sharding_size=8", "sharding_size=8 sharding_stage=3", "tp_size=4 pp_size=2",
                                 "tp_mode=3d tp_size=8", "tp_mode=2d tp_size=4 sharding_size=2", "pp_size=8",
                                 "pp_size=4 sharding_size=2", "pp_size=4 tp_size=2 sequence_parallel=true"}) {
    for (const std::string schedule : {"1f1b", "zero_bubble", "interleaved virtual_pp_size=2"}) {
      for (const int microbatches : {1, 8, 32}) {
        const StepCost cost =
            cost_of(fmt::format("{}{} num_microbatches={} pp_schedule={}", job, mesh, microbatches, schedule), machine);
        if (cost.peak_bytes() > machine.memory_bytes()) continue;
        ++fitting;
        CHECK(found.layouts.front().cost.seconds <= cost.seconds);
      }
    }
  }
  CHECK(fitting > 20);
}

}  // namespace
}  // namespace vit::test
