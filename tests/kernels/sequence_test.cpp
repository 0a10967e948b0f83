// Operations keep their meaning when a backend stages or records them.
#include "tests/kernels/bench.hpp"
#include "tests/support/catch.hpp"

namespace vit::test {
namespace {

TEST_CASE("a graph sees each step's state, and runs once a call", "[kernels]") {
  on_every_backend([](Bench& bench) {
    const Tensor state = bench.put_raw<StepState>({{}});
    const Dropout dropout{0.5F, {1, Purpose::mlp_dropout, 0}, state.row<StepState>(0)};
    const Matrix x = bench.random(1, 40);
    Matrix wanted(1, 40);
    const Tensor from = bench.put(x);
    const Tensor sum = bench.put(wanted, DType::f32);
    const CapturedGraph graph = bench.backend().captured_graph();
    for (std::uint32_t step = 1; step <= 5; ++step) {
      const StepState now{.step = step};
      bench.run(Upload{&now, state});
      graph([&] { bench.run(DropoutAdd{from, sum, sum, dropout, {0, {0, 1}, 1, 0, 40}}); });
      for (Index i = 0; i < 40; ++i) wanted(0, i) += x(0, i) * dropout_factor(dropout, step, i);
    }
    CHECK(bench.error(sum, wanted) <= 1);
  });
}

TEST_CASE("a graph looks up each step's tokens, and adds their gradient", "[kernels]") {
  on_every_backend([](Bench& bench) {
    constexpr Index kFeatures = 5;
    constexpr int kTokens = 7;
    const Matrix table = bench.random(kTokens, kFeatures);
    Matrix wanted(kTokens, kFeatures);
    std::vector<std::int32_t> text(9);
    const Tensor samples = bench.put_ints(text);
    const Lookup lookup{bench.put(table), samples, 0, bench.blank(std::ssize(text), kFeatures, DType::f32)};
    const LookupBackward backward{lookup.y, samples, 0, bench.put(wanted, DType::f32)};
    const CapturedGraph graph = bench.backend().captured_graph();
    for (int step = 1; step <= 5; ++step) {
      for (int r = 0; r < std::ssize(text); ++r) {
        const int token = text[r] = (r * r + step) * step % kTokens;
        for (Index f = 0; f < kFeatures; ++f) wanted(token, f) += table(token, f);
      }
      bench.run(Upload{text.data(), samples});
      graph([&] {
        bench.run(lookup);
        bench.run(backward);
      });
    }
    CHECK(bench.error(backward.d_table, wanted) <= 1);
  });
}

TEST_CASE("transfers larger than any staging buffer arrive whole", "[kernels]") {
  on_every_backend([](Bench& bench) {
    if (bench.dtype() != DType::f32) return;
    using Block = std::array<std::uint32_t, 250>;
    std::vector<Block> blocks(20'000);
    for (std::uint32_t i = 0; i < blocks.size(); ++i) blocks[i].fill(i);
    const Tensor first = bench.put_raw(blocks);
    std::vector<Block> got(blocks.size());
    bench.put_raw(got);
    bench.run(Download{first, got.data()});
    CHECK((got == blocks));
  });
}

}  // namespace
}  // namespace vit::test
