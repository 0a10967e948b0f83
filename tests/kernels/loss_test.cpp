#include <cmath>
#include <set>

#include "tests/kernels/bench.hpp"
#include "tests/support/catch.hpp"
#include "tests/support/helpers.hpp"

namespace vit::test {
namespace {

TEST_CASE("cross-entropy with smoothing and mixed labels, over uneven and empty parts of the classes", "[kernels]") {
  on_every_backend([](Bench& bench) {
    constexpr Index kRows = 300;  // more than a GPU's block has threads
    constexpr Index kClasses = 43;
    Matrix logits = bench.random(kRows, kClasses, 5, 200);  // e^200 overflows f32
    logits(0, 0) = logits(0, 42) = 256;                     // of equal logits, the first class wins
    std::vector<Target> samples(kRows);
    Totals wanted;
    Matrix d_logits(kRows, kClasses);
    for (Index r = 0; r < kRows; ++r) {
      const auto row = logits.values.begin() + r * kClasses;
      const Index best = std::max_element(row, row + kClasses) - row;
      samples[r].label = static_cast<int>(r % 2 == 0 ? best : r * 3 % kClasses);
      if (r % 5 < 3) {  // the second label may be in another part, be the first, or have the whole target
        samples[r].other_label = r % 5 == 0 ? samples[r].label : static_cast<int>(r * 7 % kClasses);
        samples[r].other_share = static_cast<float>(r % 9) / 8;
      }
      const double weight = samples[r].weight = static_cast<float>(1 + r % 7) / 8;
      wanted.correct += samples[r].label == best ? 1 : 0;
      double sum = 0;
      for (Index c = 0; c < kClasses; ++c) sum += std::exp(logits(r, c));
      for (Index c = 0; c < kClasses; ++c) {
        const double other = samples[r].other_share;
        const double share = (c == samples[r].label ? 1 - other : 0) + (c == samples[r].other_label ? other : 0);
        const double target = 0.125 / kClasses + 0.875 * share;
        wanted.loss -= weight * target * std::log(std::exp(logits(r, c)) / sum);
        d_logits(r, c) = (std::exp(logits(r, c)) / sum - target) * 4 * weight;
      }
    }

    const std::vector<Range> parts{{0, 0}, {0, 40}, {40, 43}, {43, 43}};
    const Tensor x = bench.put(logits, DType::f32);
    const Tensor dx = bench.blank(kRows, kClasses, bench.dtype());
    const Tensor summaries = bench.blank(4 * kRows, kSummaryCols, DType::f32);
    const Tensor totals = bench.put_raw<Totals>({{}});
    const auto* labels = bench.put_raw(samples).row<Target>(0);
    const auto* state = bench.put_raw<StepState>({{.loss_weight = 4}}).row<StepState>(0);
    for (Index i = 0; i < 4; ++i)
      bench.run(SummariseLogits{x.col_range(parts[i]), labels, parts[i].begin,
                                summaries.row_range(Range{i, i + 1}.scaled(kRows))});
    for (const Range& part : parts) {
      bench.run(CrossEntropy{x.col_range(part), labels, part.begin, kClasses, summaries, 0.125F, state,
                             part.end == 0 ? totals.row<Totals>(0) : nullptr, dx.col_range(part)});
    }
    const auto got = bench.get_raw<Totals>(totals);
    CHECK(got.targets == kRows);
    CHECK(got.correct == wanted.correct);
    CHECK(std::abs(got.loss / wanted.loss - 1) < 2e-6);
    CHECK(bench.error(dx, d_logits) <= 1);
  });
}

// Rows of a vocabulary that is wider than a GPU's block. Every fourth has no label.
struct Text {
  static constexpr Index kRows = 14;
  static constexpr Index kClasses = 5003;

  explicit Text(Bench& bench) : logits(bench.random(kRows, kClasses, 3)), samples(kRows) {
    for (int r = 0; r < kRows; ++r) samples[r].label = r % 4 == 3 ? kNoLabel : r * 385 % static_cast<int>(kClasses);
    logits(1, 385) = logits(1, 4000) = 20;  // of equal logits the first wins, which is the label here,
    logits(2, 3) = logits(2, 770) = 20;     // and is not here
    logits(3, 0) = NAN;                     // a row without a label does not count, whatever it holds
    logits(13, 2) = 20;
  }

  // The gradient replaces the logits, which a GPU takes in 16 bits too. Returns it, and the totals as bytes.
  std::pair<Tensor, Tensor> run(Bench& bench) const {
    const Tensor x = bench.put(logits, test_device() == "cuda" ? bench.dtype() : DType::f32);
    const Tensor summaries = bench.blank(kRows, kSummaryCols, DType::f32);
    const Tensor totals = bench.put_raw<Totals>({{.targets = 100}});
    const auto* labels = bench.put_raw(samples).row<Target>(0);
    const auto* state = bench.put_raw<StepState>({{.loss_weight = 4}}).row<StepState>(0);
    bench.run(CrossEntropy{x, labels, 0, kClasses, summaries, 0, state, totals.row<Totals>(0), x, true});
    return {x, totals};
  }

  Matrix logits;
  std::vector<Target> samples;
};

TEST_CASE("cross-entropy in place over a large vocabulary, with rows that have no label", "[kernels]") {
  on_every_backend([](Bench& bench) {
    const Text text(bench);
    Matrix d_logits(Text::kRows, Text::kClasses);
    double loss = 0;
    for (Index r = 0; r < Text::kRows; ++r) {
      const Index label = text.samples[r].label;
      if (label == kNoLabel) continue;
      double sum = 0;
      for (Index c = 0; c < Text::kClasses; ++c) sum += std::exp(text.logits(r, c));
      for (Index c = 0; c < Text::kClasses; ++c)
        d_logits(r, c) = (std::exp(text.logits(r, c)) / sum - (c == label ? 1 : 0)) * 4;
      loss += std::log(sum) - text.logits(r, label);
    }
    for (const Index gap : {3, 5}) {  // the second aligns the rows
      bench.set_gap(gap);
      const auto [gradient, totals] = text.run(bench);
      const auto got = bench.get_raw<Totals>(totals);
      CHECK(got.targets == 111);
      CHECK(got.correct == 2);  // rows 1 and 13
      CHECK(std::abs(got.loss / loss - 1) < 2e-6);
      CHECK(bench.error(gradient, d_logits) <= 1);
    }
  });
}

TEST_CASE("cross-entropy gives the same bits on any number of threads", "[kernels]") {
  std::set<double> losses;
  check_on_any_threads([&](Bench& bench) {
    const auto [gradient, totals] = Text(bench).run(bench);
    losses.insert(bench.get_raw<Totals>(totals).loss);
    return std::vector{gradient};
  });
  CHECK(losses.size() == 1);
}

TEST_CASE("a confident sample keeps the precision of its small loss and gradient", "[kernels]") {
  on_every_backend([](Bench& bench) {
    Matrix logits(1, 2);
    logits.values = {20, 0};
    const Tensor x = bench.put(logits, DType::f32);
    const Tensor summary = bench.blank(1, kSummaryCols, DType::f32);
    const Tensor totals = bench.put_raw<Totals>({{}});
    const Tensor dx = bench.blank(1, 2, DType::f32);
    const auto* label = bench.put_raw<Target>({{}}).row<Target>(0);
    bench.run(SummariseLogits{x, label, 0, summary});
    bench.run(CrossEntropy{x, label, 0, 2, summary, 0, bench.put_raw<StepState>({{.loss_weight = 1}}).row<StepState>(0),
                           totals.row<Totals>(0), dx});
    logits.values = {-std::exp(-20), std::exp(-20)};
    CHECK(bench.error(dx, logits) <= 1);
    CHECK(std::abs(bench.get_raw<Totals>(totals).loss / std::exp(-20) - 1) < 2e-6);
  });
}

}  // namespace
}  // namespace vit::test
