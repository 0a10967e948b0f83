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
  WatchedGpu() {
    backend->on_route([this](const Route& route) {
      INFO(route.text());
      CHECK(!route.slow);
      routes[route.work].insert(route.runs_on);
    });
  }

  bool is_ampere_or_later() const { return backend->accelerates(Precision::bf16); }

  std::unique_ptr<CudaBackend> backend = make_cuda_backend({});
  std::map<std::string, Kernels> routes;
};

void attend(Backend& backend, const AttentionShape& shape, DType dtype, float probability) {
  Storage storage(backend);
  const Index samples = shape.samples.size();
  const auto take = [&](Range tokens, Index heads) {
    return storage.take(samples * tokens.size(), heads * shape.head_dim, dtype);
  };
  const auto take_qkv = [&] {
    const Index heads = shape.query_heads() + 2 * shape.heads.size();
    return fused_views(take(shape.queries, heads), take(shape.keys, heads), shape);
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

TEST_CASE("16-bit attention runs on the libraries, at up to 8,192 tokens", "[.][routes]") {
  struct Case {
    Index samples, heads, queries, keys, head_dim;
    float dropout;
    bool fused;
    Index group = 1;
    bool causal = false;
  };
  for (const Case& c : {Case{100, 8, 65, 65, 32, 0, true},
                        {128, 12, 577, 577, 64, 0, true},  // ViT-B at 384 pixels
                        {1, 12, 4097, 4097, 8, 0, true},
                        {2, 12, 8192, 8192, 128, 0, true},
                        {2, 4, 2049, 2048, 72, 0, true},            // a turn of the ring
                        {128, 12, 1, 197, 64, 0, false},            // one query for each sample
                        {8, 12, 1024, 1024, 64, 0, true, 1, true},  // GPT-2
                        {8, 12, 1024, 1024, 64, 0.1F, false, 1, true},
                        {4, 3, 2047, 2047, 64, 0, true, 3, true},   // SmolLM2
                        {1, 8, 8192, 8192, 128, 0, true, 4, true},  // Llama 3 8B
                        {128, 4, 65, 65, 64, 0.1F, false},
                        {1, 2, 8192, 8192, 64, 0.1F, false},
                        {1, 2, 8192, 8192, 264, 0, false}}) {
    for (const DType dtype : {DType::bf16, DType::f16}) {
      INFO(c.queries << " queries, " << c.keys << " keys, " << c.head_dim << " wide, dropout " << c.dropout);
      WatchedGpu gpu;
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

constexpr Index kSamples = 128;

// Of a step's forward and backward.
double pass_bytes_of_vit_base(Index blocks) {
  const Job job =
      job_of(fmt::format("precision=bf16 data.source=generated train.batch_size={} model.image_size=224 "
                         "model.patch_size=16 model.hidden_size=768 model.num_attention_heads=12 "
                         "model.intermediate_size=3072 model.num_hidden_layers={}",
                         kSamples, blocks));
  WatchedGpu gpu;
  Worker worker(job, 0, *gpu.backend, {}, dry_run(job, 0).arenas);
  const Batch batch{.size = kSamples, .samples = std::vector<Sample>(kSamples)};
  double bytes = 0;
  worker.step(batch, 1, 0, [&] { bytes = gpu.backend->pass_bytes(); });
  return bytes;
}

TEST_CASE("a ViT-B block's passes move at most 90 bytes for each stream element in bf16", "[.][routes]") {
  if (!WatchedGpu().is_ampere_or_later()) {
    WARN("this GPU has no bf16 matmuls");
    return;
  }
  const double bytes = (pass_bytes_of_vit_base(3) - pass_bytes_of_vit_base(2)) / (kSamples * 197 * 768);
  std::cout << fmt::format("a ViT-B block's passes move {:.1f} bytes for each stream element\n", bytes);
  CHECK(bytes <= 90);
  CHECK(bytes >= 2 * 8 + 16 + 24 + 2 * 12);  // the norms, GELU and their backward cannot move less
}

}  // namespace
}  // namespace vit::test
