#include "kernels/cuda/autotuner.hpp"

#include <fmt/format.h>

#include <chrono>
#include <limits>
#include <sstream>

#include "kernels/cuda/rules.hpp"

namespace vit::cuda {
namespace {

constexpr auto kBudget = std::chrono::seconds(3);
constexpr Index kLeastTimed = Index{1} << 24U;  // multiply-adds. A smaller matmul takes as long as its launch
constexpr Index kLongEnough = Index{1} << 37U;  // likewise, for one measurement: a fraction of a millisecond
constexpr double kLeastGain = 0.02;             // so that noise does not decide

std::size_t key_of(const MatMul& op) {
  std::string key = fmt::format("{} {} {} {} {} {} {}", op.transpose_a, op.transpose_b, op.accumulate, op.bias.given(),
                                op.b_sums.given(), op.epilogue.index(), adds_in_place(op));
  for (const Tensor& t : {op.a, op.b, op.out})
    key += fmt::format(" {} {} {} {} {}", t.rows, t.cols, t.stride, static_cast<int>(t.dtype), alignment(t));
  return std::hash<std::string>()(key);
}

}  // namespace

// Before Hopper, cuBLASLt's GELU is reported to be a second kernel, and a slower one than ours.
MatmulChoice Autotuner::first_choice(const MatMul& op) const {
  const bool gelu = std::holds_alternative<Gelu>(op.epilogue) || std::holds_alternative<GeluBackward>(op.epilogue);
  return {.fuses = !gelu || major_ >= 9};
}

void Autotuner::run(const MatMul& op) {
  const Key key = key_of(op);
  if (uses_ && multiply_adds(op) >= kLeastTimed)
    uses_->try_emplace(key, Use{op}).first->second.multiply_adds += multiply_adds(op);
  const auto found = choices_.find(key);
  matmuls_.run(op, found != choices_.end() ? found->second : first_choice(op));
}

// The matmuls that take most of the step come first, in case time runs out. Each shape then gets the choice of the
// first rank that has timed it, so that ranks which repeat each other's work still agree to the bit.
void Autotuner::tune(const std::function<void()>& step, const CudaOptions::AllGather& all_gather) {
  uses_.emplace();
  step();
  std::vector<std::pair<Key, Use>> uses(uses_->begin(), uses_->end());
  uses_.reset();
  std::ranges::stable_sort(uses, std::greater<>(), [](const auto& use) { return use.second.multiply_adds; });

  queue_.finish();
  const auto is_late = [end = std::chrono::steady_clock::now() + kBudget] {
    return std::chrono::steady_clock::now() > end;
  };
  std::string lines;
  launcher_.set_quiet(true);
  for (const auto& [key, use] : uses) {
    if (is_late()) break;
    const MatmulChoice choice = fastest(use.op, is_late);
    lines += fmt::format("{} {:d} {}\n", key, choice.fuses, choice.offer);
    for (const Tensor& result : {use.op.out, use.op.b_sums}) launch(launcher_.stream(), Zero{result});
  }
  launcher_.set_quiet(false);
  queue_.finish();

  std::istringstream all(all_gather ? all_gather(lines) : lines);
  Key key = 0;
  for (MatmulChoice choice; all >> key >> choice.fuses >> choice.offer;) choices_.try_emplace(key, choice);
  if (!lines.empty()) launcher_.note({"each large matmul", "the fastest of cuBLASLt's offers"});
}

// Each candidate's first run loads its kernel, and is not timed.
MatmulChoice Autotuner::fastest(const MatMul& op, const std::function<bool()>& is_late) {
  const Index repeats = std::clamp<Index>(kLongEnough / multiply_adds(op), 1, 4);
  MatmulChoice best = first_choice(op);
  double least = std::numeric_limits<double>::infinity();
  std::vector<bool> ways{best.fuses};
  if (matmuls_.can_fuse(op)) ways.push_back(!best.fuses);
  for (const bool fuses : ways) {
    for (int offer = 0, offers = 1; offer < offers && !is_late(); ++offer) {
      const MatmulChoice choice{fuses, offer};
      offers = matmuls_.run(op, choice);
      const double seconds = queue_.seconds_of([&] {
        for (Index i = 0; i < repeats; ++i) matmuls_.run(op, choice);
      });
      if (seconds < least * (1 - kLeastGain)) std::tie(least, best) = std::tie(seconds, choice);
    }
  }
  return best;
}

}  // namespace vit::cuda
