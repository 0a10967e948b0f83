// How evenly a language model's work is spread over the ranks.
#include <cmath>
#include <numeric>

#include "kernels/work.hpp"
#include "tests/support/catch.hpp"
#include "tests/support/jobs.hpp"

namespace vit::test {
namespace {

constexpr const char* kGpt2Small =
    "model.type=gpt2 model.hidden_size=768 model.num_attention_heads=12 model.num_hidden_layers=12 "
    "model.intermediate_size=3072 model.vocab_size=50257 train.batch_size=4 ";

// Each rank's FLOPs in one step, in the operations whose names start with `prefix`.
std::vector<double> flops_by_rank(const std::string& words, std::string_view prefix = "") {
  const Job job = job_of(kGpt2Small + words);
  std::vector<double> flops(job.mesh.ranks());
  for (int rank = 0; rank < job.mesh.ranks(); ++rank) {
    for_each_operation(job, rank, [&](const Op& op) {
      const Work work = work_of(op);
      if (std::string_view(work.name).starts_with(prefix)) flops[rank] += work.flops;
    });
  }
  return flops;
}

double sum(const std::vector<double>& values) { return std::accumulate(values.begin(), values.end(), 0.0); }

double most_over_mean(const std::vector<double>& values) {
  return std::ranges::max(values) * static_cast<double>(values.size()) / sum(values);
}

TEST_CASE("the ranks of a causal ring share attention's work evenly, and repeat none", "[engine]") {
  for (const std::string length : {"data.sequence_length=1024", "data.sequence_length=101"}) {
    INFO(length);
    const std::vector<double> flops = flops_by_rank(length + " sep_size=4 sep_mode=ring_attn", "attention");
    CHECK(most_over_mean(flops) <= 1.15);
    CHECK(sum(flops) == flops_by_rank(length, "attention").front());
  }
}

// The head costs about five blocks. With as many blocks on each stage, the last would have 1.3 and 1.6 times the mean.
TEST_CASE("GPT-2's pipeline stages have about the same FLOPs, with the head included", "[engine]") {
  for (const std::string words : {"pp_size=2", "pp_size=3"}) {
    INFO(words);
    CHECK(most_over_mean(flops_by_rank(words)) <= 1.1);
  }
}

// The cost of the dearest chunk under the best cut, found by trying every share for the last chunk.
double best_cut(Index blocks, double head, Index count) {
  double best = static_cast<double>(blocks) + head;
  for (Index last = 0; count > 1 && last <= blocks; ++last) {
    const auto others = static_cast<double>(ceil_div(blocks - last, count - 1));
    best = std::min(best, std::max(static_cast<double>(last) + head, others));
  }
  return best;
}

void check_cut(Index blocks, double head, Index count) {
  CAPTURE(blocks, head, count);
  std::vector<LayerSpec> layers(1);  // the embedding
  for (Index block = 0; block < blocks; ++block) layers.push_back({.block = block});
  layers.push_back({.cost = head});

  const std::vector<Range> chunks = cut_into_chunks(layers, count);
  REQUIRE(std::ssize(chunks) == count);
  Index next = 0;
  double dearest = 0;
  for (const Range chunk : chunks) {
    CHECK((chunk.begin == next && !chunk.empty()));
    double cost = 0;
    for (; next < chunk.end; ++next) cost += layers.at(next).cost;
    dearest = std::max(dearest, cost);
  }
  CHECK(next == std::ssize(layers));
  CHECK(dearest <= best_cut(blocks, head, count) + std::abs(head - std::round(head)));
}

TEST_CASE("chunks tile the layers, and no cut is better by more than the rounding of the head's cost", "[engine]") {
  for (const double head : {0.0, 0.25, 0.5, 1.0, 2.75, 5.0, 40.0}) {
    for (Index blocks = 1; blocks <= 16; ++blocks) {
      for (Index count = 1; count <= blocks; ++count) check_cut(blocks, head, count);
    }
  }
}

}  // namespace
}  // namespace vit::test
