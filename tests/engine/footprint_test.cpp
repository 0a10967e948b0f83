#include "lib/engine/summary.hpp"
#include "tests/support/catch.hpp"
#include "tests/support/jobs.hpp"

namespace vit::test {
namespace {

Footprint footprint(const std::string& words) { return dry_run(job_of(words), 0); }

double state_per_parameter(const std::string& words) {
  const Job job = job_of(
      "model.hidden_size=1536 model.num_attention_heads=16 model.num_hidden_layers=4 "
      "model.intermediate_size=6144 model.patch_size=2 model.image_size=8 " +
      words);
  const Footprint bytes = dry_run(job, 0);
  return static_cast<double>(bytes.parameters + bytes.gradients + bytes.optimizer) /
         static_cast<double>(count_parameters(job));
}

// But for the patch embedding, whose operands are kept whole.
TEST_CASE("a rank holds its share of the model's state and no more", "[engine]") {
  CHECK(count_parameters(make_job(Config{}, 1)) == 3'195'146);
  const std::vector<std::pair<std::string, double>> cases{
      {"", 16},
      {"tp_size=8", 2},
      {"tp_mode=2d tp_size=4", 4},
      {"tp_mode=2.5d tp_size=8", 4},
      {"tp_mode=3d tp_size=8", 2},
      {"sharding_size=4", 10},
      {"sharding_size=4 sharding_stage=2", 7},
      {"sharding_size=4 sharding_stage=3", 4},
      {"tp_mode=3d tp_size=8 sharding_size=4 sharding_stage=3", 0.5}};
  for (const auto& [words, bytes] : cases) {
    INFO(words);
    CHECK(state_per_parameter(words) >= bytes);
    CHECK(state_per_parameter(words) < bytes + 0.02);
  }
}

TEST_CASE("recompute and split tokens save activation memory", "[engine]") {
  CHECK(2 * footprint("model.num_hidden_layers=12 recompute=true").activations <
        footprint("model.num_hidden_layers=12").activations);
  CHECK(footprint("model.patch_size=1 sep_size=4 sep_mode=ring_attn").activations <
        footprint("model.patch_size=1").activations * 35 / 100);
  CHECK(footprint("tp_size=4 sequence_parallel=true").activations < footprint("tp_size=4").activations * 60 / 100);
}

// Logits lie in scratch memory, which a footprint counts among its buffers.
TEST_CASE("ten times the vocabulary adds the table's state, and under 10% to activations", "[engine]") {
  constexpr Index kAddedWeights = Index{768} * (128'000 - 12'800);
  const std::vector<std::pair<std::string, Index>> cases{// with the bytes for each of those weights
                                                         {"model.type=gpt2", 16},
                                                         {"model.type=llama", 32},
                                                         {"model.type=gpt2 precision=bf16", 18},
                                                         {"model.type=gpt2 tp_size=4", 4},
                                                         {"model.type=llama tp_size=4 sequence_parallel=true", 8}};
  const auto state = [](const Footprint& bytes) { return bytes.parameters + bytes.gradients + bytes.optimizer; };
  const auto rest = [&](const Footprint& bytes) { return bytes.memory() - state(bytes); };
  for (const auto& [words, bytes] : cases) {
    INFO(words);
    const std::string job = words +
                            " model.hidden_size=768 model.num_attention_heads=12 model.num_hidden_layers=12 "
                            "model.intermediate_size=3072 train.batch_size=8 model.vocab_size=";
    const Footprint small = footprint(job + "12800");
    const Footprint large = footprint(job + "128000");
    CHECK(state(large) - state(small) == bytes * kAddedWeights);
    CHECK(rest(large) - rest(small) < small.activations / 10);
  }
}

TEST_CASE("1D sends what Megatron's formula gives", "[engine]") {
  // Four all-reduces of the stream in a block and one in the head, all of 2 (p - 1) / p times its size. Three of the
  // last block's, one more for its query, and the head's, are of the class token alone. Each rank embeds all patches,
  // and logits are never gathered.
  constexpr Index kTokenBytes = Index{100} * 256 * 4;
  const Index all_reduced = kTokenBytes * (65 * (4 * 5 + 1) + 3 + 1 + 1);
  const Index summaries = 100 * Index{sizeof(LogitSummary)};
  CHECK(footprint("tp_size=2").all_sent() == all_reduced + summaries + Index{sizeof(Totals)});
}

// What one more block adds, in bytes for each element of the stream (S) and of the block's matrices (W).
TEST_CASE("a block sends what each mode's formula gives", "[engine]") {
  constexpr double kStream = 64.0 * 65 * 256;
  constexpr double kMatrices = 256.0 * (4 * 256 + 2 * 512);
  struct Case {
    std::string words;
    double stream;
    double matrices;
  };
  // In bf16, on axes of 2. A rank sends half of what its group gathers or reduce-scatters. In 2D that is S / 2 ten
  // times, and W / 2 twice in bf16 and once in fp32.
  const std::vector<Case> cases{{"tp_size=2", 8, 0},
                                {"tp_size=2 reduce_activations_in_fp32=true", 16, 0},
                                {"tp_mode=2d tp_size=4", 5, 2},
                                {"tp_mode=2d tp_size=4 num_slices=8", 5, 2},
                                {"tp_mode=2d tp_size=4 reduce_gradients_in_fp32=false", 5, 1.5},
                                {"tp_mode=2d tp_size=4 keep_gathered=inputs", 4, 2},
                                {"tp_mode=2d tp_size=4 num_microbatches=2", 5, 4},
                                {"tp_mode=2d tp_size=4 num_microbatches=2 keep_gathered=weights", 5, 2.5},
                                {"tp_mode=2.5d tp_size=8", 2.5, 3},
                                {"dp_size=2 reduce_gradients_in_fp32=false", 0, 2}};
  for (const auto& [words, stream, matrices] : cases) {
    INFO(words);
    const std::string job = "precision=bf16 train.batch_size=64 " + words + " model.num_hidden_layers=";
    const auto sent = static_cast<double>(footprint(job + "3").all_sent() - footprint(job + "2").all_sent());
    const double wanted = stream * kStream + matrices * kMatrices;
    CHECK(sent >= wanted);
    CHECK(sent < 1.03 * wanted);  // LayerNorm's statistics, and the vectors' gradients
  }
}

TEST_CASE("slices hold each sample once, and take no more memory on the tape", "[engine]") {
  const Job job = job_of("tp_mode=3d tp_size=12 train.batch_size=100 num_slices=3");
  for (Index size = 0; size <= 100; ++size) {
    Index next = 7;
    for (int slice = 0; slice < job.slices.count(); ++slice) {
      const Range samples = job.slices.samples({7, 7 + size}, slice);
      CHECK(samples.begin == next);
      CHECK(samples.size() <= job.slices.samples({0, 100}, slice).size());
      next = samples.end;
    }
    CHECK(next == 7 + size);
  }
  CHECK(footprint("tp_size=2 num_slices=4").activations < footprint("tp_size=2").activations * 101 / 100);
}

TEST_CASE("microbatches are sliced only where activations can travel during computing", "[engine]") {
  const auto slices = [](const std::string& words, const Placement& placement) {
    return make_job(config_of(words), 4).placed(placement).slices.count();
  };
  CHECK(slices("tp_size=2", {.on_gpus = true}) == 4);
  CHECK(slices("tp_size=2 train.batch_size=16", {.on_gpus = true}) == 2);
  CHECK(slices("tp_size=1", {.on_gpus = true}) == 1);
  CHECK(slices("tp_size=2", {.hosts = fill_hosts(4, 2)}) == 1);
  CHECK(slices("tp_size=4", {.hosts = fill_hosts(4, 2)}) == 4);
  CHECK(slices("tp_size=4 num_slices=3", {}) == 3);
}

TEST_CASE("a frozen weight takes 2 bytes in bf16, and has no gradient or optimizer state", "[engine]") {
  for (const std::string layout : {"", "sharding_size=2 sharding_stage=1"}) {
    const Job job = job_of("precision=bf16 model.freeze_layers=all " + layout);
    const Footprint bytes = dry_run(job, 0);
    const Index count = count_parameters(job);
    CHECK(bytes.parameters > 2 * count);
    CHECK(bytes.parameters < 2 * count + count / 8);  // the vectors stay in f32
    CHECK(bytes.gradients + bytes.optimizer < count / 50);
  }
}

}  // namespace
}  // namespace vit::test
