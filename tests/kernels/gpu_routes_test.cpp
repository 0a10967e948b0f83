// The routes and bytes of work at full size. No result is checked, so the emulator can run these with EMULATED_DRY=1.
#include <fmt/format.h>

#include <iostream>
#include <map>
#include <set>

#include "kernels/cuda/backend.hpp"
#include "lib/engine/worker.hpp"
#include "tests/kernels/bench.hpp"
#include "tests/support/catch.hpp"
#include "tests/support/jobs.hpp"

namespace vit::test {
namespace {

using Kernels = std::set<std::string>;

// A GPU, with what each kind of work has run on.
struct WatchedGpu {
  explicit WatchedGpu(const CudaOptions& options = {}) : backend(make_cuda_backend(options)) {
    backend->on_route([this](const Route& route) {
      INFO(route.text());
      CHECK(!route.slow);
      routes[route.work].insert(route.runs_on);
    });
  }

  bool is_ampere_or_later() const { return backend->accelerates(Precision::bf16); }

  std::unique_ptr<CudaBackend> backend;
  std::map<std::string, Kernels> routes;
};

void attend(Backend& backend, const AttentionShape& shape, DType dtype, float probability) {
  Storage storage(backend);
  const Index samples = shape.samples.size();
  const auto take = [&](Range tokens, Index heads) {
    return storage.take(samples * tokens.size(), heads * shape.head_dim, dtype);
  };
  const auto take_qkv = [&] {
    return views_of(take(shape.queries, shape.query_heads()), take(shape.keys, 2 * shape.heads.size()), shape);
  };
  const Attention op{shape,
                     {probability, {}, storage.take(1, sizeof(StepState), DType::u8).row<StepState>(0)},
                     take_qkv(),
                     take(shape.queries, shape.query_heads()),
                     storage.take(samples * shape.query_heads(), shape.queries.size(), DType::f32)};
  backend.run(op);
  backend.run(AttentionBackward{op, take(shape.queries, shape.query_heads()), take_qkv()});
  float any = 0;
  backend.run(Download{op.log_sum_exp.reshaped(1, 1), &any});  // which throws if a kernel has failed
}

TEST_CASE("16-bit attention runs on the libraries, at up to 131,072 tokens", "[.][routes]") {
  struct Case {
    Index samples, heads, queries, keys, head_dim;
    float dropout;
    bool fused;
    Index group = 1;
    bool causal = false;
    bool deterministic = false;
  };
  for (const Case& c : {Case{100, 8, 65, 65, 32, 0, true},
                        {128, 12, 577, 577, 64, 0, true},  // ViT-B at 384 pixels
                        {1, 12, 4097, 4097, 8, 0, true},
                        {2, 12, 8192, 8192, 128, 0, true},
                        {2, 4, 2049, 2048, 72, 0, true},            // a turn of the ring
                        {128, 12, 1, 197, 64, 0, false},            // one query for each sample
                        {8, 12, 1024, 1024, 64, 0, true, 1, true},  // GPT-2
                        {8, 12, 1024, 1024, 64, 0.1F, true, 1, true},
                        {4, 3, 2047, 2047, 64, 0, true, 3, true},       // SmolLM2
                        {1, 8, 8192, 8192, 128, 0, true, 4, true},      // Llama 3 8B
                        {1, 1, 131072, 131072, 128, 0, true, 8, true},  // Llama 3 70B, on 8 ranks
                        {1, 1, 131072, 131072, 128, 0.1F, true, 8, true, true},
                        {1, 1, 32768, 32768, 64, 0, true, 32, true, true},
                        {128, 4, 65, 65, 64, 0.1F, true},
                        {1, 2, 8192, 8192, 264, 0, false}}) {
    for (const DType dtype : {DType::bf16, DType::f16}) {
      INFO(c.queries << " queries, " << c.keys << " keys, " << c.head_dim << " wide, dropout " << c.dropout);
      WatchedGpu gpu({.deterministic = c.deterministic});
      if (c.keys > 8192 && !gpu.is_ampere_or_later()) continue;  // which would take millions of launches
      attend(
          *gpu.backend,
          {{0, c.samples}, {0, c.heads}, {0, c.queries}, {0, c.keys}, c.heads, c.keys, c.head_dim, c.group, c.causal},
          dtype, c.dropout);
      const bool fused = c.fused && gpu.is_ampere_or_later();
      CHECK(gpu.routes["attention"] == Kernels{fused ? "cuDNN" : "batched matmuls"});
      CHECK(gpu.routes["attention's backward"] == gpu.routes["attention"]);
      CHECK(gpu.routes["a matmul"] == (fused ? Kernels{} : Kernels{"cuBLASLt"}));
    }
  }
}

struct TakenStep {
  double pass_bytes = 0;  // of forward and backward
  std::map<std::string, Kernels> routes;
};

// Of one rank, whose traffic is left out.
TakenStep step_of(const std::string& words, int rank = 0) {
  const Job job = job_of("data.source=generated " + words).placed({.on_gpus = true});
  WatchedGpu gpu;
  Worker worker(job, rank, *gpu.backend, {}, dry_run(job, rank).arenas);
  TakenStep step;
  worker.step({.size = job.config.train.batch_size}, 1, 0, [&] { step = {gpu.backend->pass_bytes(), gpu.routes}; });
  return step;
}

// The emulator rejects a large matmul whose operands are not aligned.
TEST_CASE("large matmuls are aligned, whatever the vocabulary, the width or the shard", "[.][routes]") {
  const auto copies = [](const std::string& words, int rank = 0) {
    INFO(words);
    TakenStep step = step_of(
        "precision=fp16 model.type=gpt2 model.num_hidden_layers=1 model.vocab_size=50257 train.batch_size=8 " + words,
        rank);
    CHECK(step.routes["a matmul"] == Kernels{"cuBLASLt"});
    return step.routes.contains("a large unaligned matmul");
  };
  const std::string small = "model.hidden_size=768 model.num_attention_heads=12 model.intermediate_size=3072 ";
  CHECK(!copies(small));
  CHECK(!copies(small + "tp_size=5", 3));
  CHECK(!copies(small + "tp_mode=3d tp_size=8 sharding_size=3 sharding_stage=3", 23));
  CHECK(!copies(small + "tp_mode=2d tp_size=5 tp_grid=[1,5] num_slices=1"));
  CHECK(copies("model.hidden_size=765 model.num_attention_heads=15 model.intermediate_size=3001"));
}

TEST_CASE("a ViT-B block's passes move at most 86 bytes for each stream element in bf16", "[.][routes]") {
  if (!WatchedGpu().is_ampere_or_later()) {
    WARN("this GPU has no bf16 matmuls");
    return;
  }
  const std::string model =
      "precision=bf16 train.batch_size=128 model.image_size=224 model.patch_size=16 model.hidden_size=768 "
      "model.num_attention_heads=12 model.intermediate_size=3072 model.num_hidden_layers=";
  const double bytes = (step_of(model + "4").pass_bytes - step_of(model + "3").pass_bytes) / (128 * 197 * 768);
  std::cout << fmt::format("a ViT-B block's passes move {:.1f} bytes for each stream element\n", bytes);
  CHECK(bytes <= 86);
  CHECK(bytes >= 2 * 8 + 16 + 24 + 2 * 12);  // the norms, GELU and their backward cannot move less
}

}  // namespace
}  // namespace vit::test
