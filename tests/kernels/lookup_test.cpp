#include "tests/kernels/bench.hpp"
#include "tests/support/catch.hpp"

namespace vit::test {
namespace {

constexpr Index kPadding = 12;

// Tokens from 0 to 40, of which the padding and one other are frequent.
std::vector<std::int32_t> text_of(Index rows) {
  std::vector<std::int32_t> samples(rows);
  for (int r = 0; r < rows; ++r) samples[r] = r % 7 == 1 ? kPadding : r % 3 == 0 ? 17 : r * r % 41;
  return samples;
}

void check_lookup(Bench& bench, Index rows, Index features, Range tokens) {
  const std::vector<std::int32_t> text = text_of(rows);
  const Tensor samples = bench.put_ints(text);
  const Matrix table = bench.random(tokens.size(), features);
  const Matrix dy = bench.random(rows, features);
  Matrix y(rows, features);
  Matrix d_table = bench.random(tokens.size(), features);
  const LookupBackward backward{bench.put(dy), samples, tokens.begin, bench.put(d_table, DType::f32), kPadding};
  for (Index r = 0; r < rows; ++r) {
    const Index token = text[r];
    for (Index f = 0; f < features && tokens.contains(token); ++f) {
      y(r, f) = table(token - tokens.begin, f);
      if (token != kPadding) d_table(token - tokens.begin, f) += dy(r, f);
    }
  }
  for (const DType dtype : {bench.dtype(), DType::f32}) {
    const Lookup op{bench.put(table), samples, tokens.begin, bench.blank(rows, features, dtype)};
    bench.run(op);
    CHECK(bench.error(op.y, y, 0) == 0);
  }
  bench.run(backward);
  CHECK(bench.error(backward.d_table, d_table) <= 1);
}

TEST_CASE("a lookup and its gradient, on a part of the vocabulary that may be empty", "[kernels]") {
  on_every_backend([](Bench& bench) {
    check_lookup(bench, 300, 37, {9, 32});  // more rows than a GPU's block has threads
    check_lookup(bench, 20, 16, {0, 41});
    check_lookup(bench, 20, 5, {17, 17});
    check_lookup(bench, 0, 5, {9, 32});
    check_lookup(bench, 20, 0, {9, 32});
    bench.set_gap(8);  // aligned rows
    check_lookup(bench, 90, 24, {1, 33});
  });
}

TEST_CASE("a lookup's gradient adds the rows in their order, so its bits repeat", "[kernels]") {
  on_every_backend([](Bench& bench) {
    constexpr Index kRows = 1100;  // enough for the CPU to use its threads
    const std::vector<std::int32_t> text = text_of(kRows);
    const Matrix dy = bench.random(kRows, 40);
    Matrix wanted = bench.random(41, 40);
    const LookupBackward op{bench.put(dy), bench.put_ints(text), 0, bench.put(wanted, DType::f32)};
    bench.run(op);
    for (Index r = 0; r < kRows; ++r) {
      for (Index f = 0; f < dy.cols; ++f) wanted(text[r], f) = round_to(DType::f32, wanted(text[r], f) + dy(r, f));
    }
    CHECK((bench.get(op.d_table).values == wanted.values));
  });
}

}  // namespace
}  // namespace vit::test
