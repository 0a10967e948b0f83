#include <cmath>

#include "lib/optim/learning_rate.hpp"
#include "lib/optim/loss_scale.hpp"
#include "tests/support/catch.hpp"
#include "tests/support/helpers.hpp"

namespace vit::test {
namespace {

bool gives(const std::string& words, const std::vector<double>& wanted) {
  const Config config = config_of("optimizer.lr=1 train.epochs=3 " + words);
  Index step = 0;
  return std::all_of(wanted.begin(), wanted.end(),
                     [&](double lr) { return std::abs(learning_rate(config, 2, ++step) - lr) < 1e-6; });
}

TEST_CASE("learning rates, at two steps an epoch", "[optim]") {
  CHECK(gives("schedule.name=constant", {1, 1, 1, 1, 1, 1}));
  CHECK(gives("schedule.name=constant schedule.warmup_epochs=2", {0.25, 0.5, 0.75, 1, 1, 1}));
  CHECK(gives("schedule.milestones=[1,2] schedule.gamma=0.5", {1, 1, 0.5, 0.5, 0.25, 0.25}));
  CHECK(gives("schedule.name=cosine schedule.warmup_epochs=1 train.max_steps=4", {0.5, 1, 1, 0.853553, 0.5, 0.146447}));
}

TEST_CASE("warm-up and decay can be counted in steps, and decay ends at the least rate", "[optim]") {
  CHECK(gives("schedule.name=constant schedule.warmup_steps=4", {0.25, 0.5, 0.75, 1, 1}));
  CHECK(gives("schedule.name=constant schedule.warmup_steps=2 schedule.warmup_epochs=2", {0.5, 1, 1}));
  CHECK(gives("schedule.name=constant schedule.warmup_steps=0 schedule.warmup_epochs=2", {1, 1}));

  CHECK(gives("schedule.name=linear", {1, 5.0 / 6, 4.0 / 6, 3.0 / 6, 2.0 / 6, 1.0 / 6}));
  CHECK(gives("schedule.name=linear train.steps=4", {1, 0.75, 0.5, 0.25}));
  CHECK(gives("schedule.name=linear train.steps=4 train.max_steps=2", {1, 0.75}));
  CHECK(gives("schedule.name=cosine train.steps=4", {1, 0.853553, 0.5, 0.146447}));

  const std::string early = " train.steps=8 schedule.warmup_steps=2 schedule.decay_steps=6 schedule.min_lr=0.2";
  CHECK(gives("schedule.name=linear" + early, {0.5, 1, 1, 0.8, 0.6, 0.4, 0.2, 0.2}));
  CHECK(gives("schedule.name=cosine" + early, {0.5, 1, 1, 0.882843, 0.6, 0.317157, 0.2, 0.2}));
  CHECK(gives("schedule.name=cosine" + early + " schedule.decay_steps=3", {0.5, 1, 1, 0.2}));
}

TEST_CASE("the loss scale halves on overflow, and doubles after 2,000 calm steps", "[optim]") {
  CHECK(!LossScale(DType::bf16).lower());
  LossScale scale(DType::f16);
  CHECK(scale.lower());
  for (int step = 1; step < 2000; ++step) scale.note_success();
  CHECK(scale.value() == 32768);
  scale.note_success();
  CHECK(scale.value() == 65536);
  int halvings = 0;
  while (scale.lower()) ++halvings;
  CHECK(halvings == 24);
}

}  // namespace
}  // namespace vit::test
