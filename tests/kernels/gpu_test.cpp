// The GPU against the CPU, on the aligned shapes of a real model. Those take other kernels than odd shapes do.
#include <algorithm>

#include "kernels/cpu/backend.hpp"
#include "kernels/cuda/backend.hpp"
#include "tests/kernels/bench.hpp"
#include "tests/support/catch.hpp"

namespace vit::test {
namespace {

using Results = std::vector<Tensor>;

constexpr double kExact = 1e-5;

double one_rounding(DType dtype) { return dtype == DType::f32 ? kExact : dtype == DType::f16 ? 0x1p-11 : 0x1p-8; }

// Each side rounds its result. `roundings` allows for more of the compute type on the way, at the size of the largest
// result.
void check_beside_cpu(const std::function<Results(Bench&)>& work, double roundings = 0,
                      const CudaOptions& options = {}) {
  const auto cpu = make_cpu_backend(1);
  const auto gpu = make_cuda_backend(options);
  for (const DType dtype : {DType::f32, DType::bf16, DType::f16}) {
    Bench on_cpu(*cpu, dtype);
    Bench on_gpu(*gpu, dtype);
    on_cpu.set_gap(0);
    on_gpu.set_gap(0);
    const Results wanted = work(on_cpu);
    const Results got = work(on_gpu);
    for (std::size_t i = 0; i < got.size(); ++i) {
      INFO("result " << i << " in type " << static_cast<int>(dtype));
      CHECK(on_gpu.error(got[i], on_cpu.get(wanted[i]), kExact + roundings * one_rounding(dtype)) <= 2);
    }
  }
}

Dropout dropout_of(Bench& bench, float probability, Purpose purpose) {
  return {probability, {42, purpose, 3}, bench.put_raw<StepState>({{.step = 7}}).row<StepState>(0)};
}

// Its draws start at every offset within a call of the generator.
DropoutAdd dropping_into(Bench& bench, const Tensor& to) {
  return {.to = to,
          .dropout = dropout_of(bench, 0.3F, Purpose::mlp_dropout),
          .offset = {5, {2, 5}, 9, 11, to.cols + 13},
          .drop_path = dropout_of(bench, 0.3F, Purpose::mlp_path)};
}

TEST_CASE("aligned copies between types, GELU and column sums", "[.][gpu]") {
  check_beside_cpu([](Bench& bench) {
    const auto random = [&](DType dtype) { return bench.put(bench.random(30, 40, 3), dtype); };
    Results results;
    for (const DType from : {DType::f32, bench.dtype()}) {
      for (const DType to : {DType::f32, bench.dtype()}) {
        DropoutAdd copy = dropping_into(bench, results.emplace_back(random(to)).col_range({8, 32}));
        copy.plus = copy.to;
        bench.run(copy.reading(random(from).col_range({16, 40})));
      }
    }
    bench.run(ColumnSum{bench.put(bench.random(150, 264)),
                        results.emplace_back(bench.put(bench.random(1, 264), DType::f32))});
    return results;
  });
  for (const GeluForm form : {GeluForm::erf, GeluForm::tanh}) {
    check_beside_cpu([&](Bench& bench) {
      const Gelu gelu{form, bench.put(bench.random(30, 40, 3)), bench.blank(30, 40, bench.dtype())};
      Matrix twos(30, 40);  // a gradient that adds no rounding
      std::ranges::fill(twos.values, 2);
      const GeluBackward backward{form, gelu.x, bench.put(twos)};
      bench.run(gelu);
      bench.run(backward);
      return Results{gelu.y, backward.grad};
    });
  }
}

// A row has part of a warp, several warps, or several strips. With 2 teams to a block, 21 rows leave one idle.
TEST_CASE("aligned LayerNorm at each width", "[.][gpu]") {
  for (const auto& shape : {std::array<Index, 2>{75, 40}, {21, 768}, {6, 2056}}) {
    const Index rows = shape[0];
    const Index cols = shape[1];
    INFO(rows << " x " << cols);
    check_beside_cpu([&](Bench& bench) {
      const auto f32 = [&](Index height, Index width) { return bench.put(bench.random(height, width), DType::f32); };
      const auto rounded = [&] { return bench.put(bench.random(rows, cols)); };
      const LayerNorm norm{f32(rows, cols), {}, f32(1, cols), f32(1, cols), 0.01F, rounded(), f32(rows, 1), rounded()};
      const LayerNormBackward backward{
          rounded(), rounded(),       norm.inv_std, norm.gain,    {},
          cols,      f32(rows, cols), f32(1, cols), f32(1, cols), dropping_into(bench, rounded())};
      bench.run(norm);
      bench.run(backward);
      return Results{norm.x_hat, norm.y, backward.dx, backward.d_gain, backward.d_bias, backward.branch.to};
    });
  }
}

TEST_CASE("an MLP's matmuls with their epilogues", "[.][gpu]") {
  for (const GeluForm form : {GeluForm::erf, GeluForm::tanh}) {
    const auto mlp = [&](Bench& bench) {
      const auto rounded = [&](Index rows, Index cols) { return bench.put(bench.random(rows, cols, 0.5)); };
      const auto f32 = [&](Index rows, Index cols) { return bench.put(bench.random(rows, cols), DType::f32); };
      const Tensor y = rounded(24, 64);
      const Tensor stream = f32(24, 16);
      const Tensor dropped = f32(24, 16);
      DropoutAdd residual = dropping_into(bench, dropped);
      residual.plus = dropped;
      const MatMul up{.a = rounded(24, 16),
                      .b = rounded(16, 64),
                      .out = rounded(24, 64),
                      .bias = f32(1, 64),
                      .epilogue = Gelu{.form = form, .y = y}};
      MatMul down{.a = y,
                  .b = rounded(64, 16),
                  .out = f32(24, 16),
                  .bias = f32(1, 16),
                  .epilogue = DropoutAdd{.to = stream, .plus = stream}};
      const MatMul dx{.a = rounded(24, 16),
                      .b = down.b,
                      .out = rounded(24, 64),
                      .transpose_b = true,
                      .epilogue = GeluBackward{form, up.out}};
      const MatMul dw{
          .a = up.a, .b = dx.out, .out = f32(16, 64), .transpose_a = true, .accumulate = true, .b_sums = f32(1, 64)};
      for (const MatMul& op : {up, down, dx, dw}) bench.run(op);
      down.epilogue = residual;
      bench.run(down);
      return Results{y, stream, dropped, dx.out, dw.out, dw.b_sums};
    };
    check_beside_cpu(mlp, 2);
  }
}

Results attend(Bench& bench, const AttentionShape& shape, float probability) {
  const Index samples = shape.samples.size();
  const Index dim = shape.head_dim;
  const Tensor queries = bench.put(bench.random(samples * shape.queries.size(), shape.query_heads() * dim));
  const Tensor keys = bench.put(bench.random(samples * shape.keys.size(), 2 * shape.heads.size() * dim));
  const auto like = [&](const Tensor& tensor) { return bench.blank(tensor.rows, tensor.cols, bench.dtype()); };
  const Attention op{shape, dropout_of(bench, probability, Purpose::attention_dropout), views_of(queries, keys, shape),
                     like(queries), bench.blank(samples * shape.query_heads(), shape.queries.size(), DType::f32)};
  const AttentionBackward backward{op, bench.put(bench.random(queries.rows, queries.cols)),
                                   views_of(like(queries), like(keys), shape)};
  bench.run(op);
  bench.run(backward);
  return {op.out, op.log_sum_exp, backward.d_qkv.q.tensor, backward.d_qkv.k.tensor};
}

// cuDNN then takes samples or heads in runs, whose statistics are not all aligned. Batched matmuls take some heads,
// or some queries of one.
TEST_CASE("attention in pieces that fit a small workspace", "[.][gpu]") {
  for (const AttentionShape& shape : {AttentionShape{{1, 4}, {1, 6}, {0, 21}, {0, 21}, 6, 21, 16},
                                      AttentionShape{{1, 3}, {1, 4}, {0, 21}, {0, 21}, 6, 21, 16, 2, true}}) {
    for (const auto& [kib, probability] : {std::pair{512, 0.25F}, {128, 0.0F}, {32, 0.0F}, {8, 0.25F}}) {
      INFO(kib << " KiB, groups of " << shape.group);
      const auto work = [&, dropout = probability](Bench& bench) { return attend(bench, shape, dropout); };
      check_beside_cpu(work, 2, {.most_workspace = Index{kib} << 10U});
    }
  }
}

// Tiles of 128, of which the last is shorter or takes a lone token too. Each tile's terms are rounded.
TEST_CASE("attention in tiles, where one head's masks or scores exceed the workspace", "[.][gpu]") {
  const auto check = [](const AttentionShape& shape, float probability, bool deterministic) {
    INFO(shape.queries.size() << " queries, dropout " << probability);
    check_beside_cpu([&](Bench& bench) { return attend(bench, shape, probability); }, 3,
                     {.deterministic = deterministic, .most_workspace = Index{64} << 10U});
  };
  check({{1, 2}, {1, 3}, {5, 262}, {5, 262}, 3, 270, 8, 2, true}, 0.25F, false);
  check({{0, 1}, {0, 1}, {0, 259}, {0, 259}, 1, 259, 8, 1, true}, 0, true);
  check({{0, 2}, {0, 1}, {140, 271}, {0, 133}, 1, 271, 8, 1, true}, 0.25F, true);  // a turn of the ring
}

// With the smaller workspace, the rows go in several pieces.
TEST_CASE("a large matmul whose operands are not aligned runs on padded copies", "[.][gpu]") {
  for (const auto& [k, n, kib] : {std::array<Index, 3>{67, 69, 1024}, {72, 65, 32}, {65, 64, 32}}) {
    INFO(k << " x " << n);
    const auto dense = [k = k, n = n](Bench& bench) {
      constexpr Index kRows = 261;
      const auto rounded = [&](Index rows, Index cols) { return bench.put(bench.random(rows, cols, 0.25)); };
      const auto f32 = [&](Index rows, Index cols) { return bench.put(bench.random(rows, cols), DType::f32); };
      const Tensor y = rounded(kRows, n);
      const Tensor stream = f32(kRows, k);
      const MatMul forward{.a = rounded(kRows, k),
                           .b = rounded(k, n),
                           .out = rounded(kRows, n),
                           .bias = f32(1, n),
                           .epilogue = Gelu{.form = GeluForm::tanh, .y = y}};
      const MatMul dx{.a = rounded(kRows, n),
                      .b = forward.b,
                      .out = rounded(kRows, k),
                      .transpose_b = true,
                      .epilogue = DropoutAdd{.to = stream, .plus = stream}};
      const MatMul dw{
          .a = forward.a, .b = dx.a, .out = f32(k, n), .transpose_a = true, .accumulate = true, .b_sums = f32(1, n)};
      for (const MatMul& op : {forward, dx, dw}) bench.run(op);
      return Results{y, stream, dw.out, dw.b_sums};
    };
    check_beside_cpu(dense, 1, {.most_workspace = kib << 10U, .large_matmul = 1});
  }
}

TEST_CASE("prefetches of any size arrive whole and in turn", "[.][gpu]") {
  const auto gpu = make_cuda_backend({});
  Storage storage(*gpu);
  const auto bytes_of = [](Index size) {
    std::vector<std::uint8_t> bytes(size);
    for (Index i = 0; i < size; ++i) bytes[i] = static_cast<std::uint8_t>((i + size) % 251);
    return bytes;
  };
  Results targets;
  for (const Index size : {1000, 17'000'000, 900, 800, 700}) targets.push_back(storage.take(1, size, DType::u8));
  for (const Tensor& target : targets) {
    gpu->prefetch(bytes_of(target.cols).data(), target.cols);
    gpu->take_prefetched(target);
  }
  for (const Tensor& target : targets) {
    std::vector<std::uint8_t> got(target.cols);
    gpu->run(Download{target, got.data()});
    CHECK((got == bytes_of(target.cols)));
  }
}

}  // namespace
}  // namespace vit::test
