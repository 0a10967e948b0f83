#include <cmath>
#include <numeric>

#include "lib/engine/launch.hpp"
#include "tests/support/catch.hpp"
#include "tests/support/jobs.hpp"

namespace vit::test {
namespace {

TEST_CASE("every gradient matches finite differences of the loss", "[engine]") {
  for (const std::string act : {"gelu", "gelu_pytorch_tanh"}) {
    const Job job = open_job(
        awkward() + "model.num_hidden_layers=2 optimizer.name=sgd model.drop_path_rate=0.3 model.hidden_act=" + act,
        world());
    Launch launch(job, world(), {});
    Worker& worker = launch.worker();
    Parameters& parameters = worker.context().parameters;
    const Batch batch = launch.loader(Phase::training).get(0);
    worker.step(batch, 1, 0.5);  // so that no bias is zero and no gain is one
    std::vector<std::vector<float>> grads;
    worker.step(batch, 2, 0, [&] {
      for (const Parameter& parameter : parameters.all()) grads.push_back(parameters.download(parameter.grad));
    });

    // Each step is along the gradient, with every other element's size doubled so that a wrong direction shows too.
    for (std::size_t i = 0; i < grads.size(); ++i) {
      const Parameter& parameter = parameters.all()[i];
      const std::vector<float> start = parameters.download(parameter.value);
      const double norm = std::sqrt(std::inner_product(grads[i].begin(), grads[i].end(), grads[i].begin(), 0.0));
      double predicted = 0;
      double measured = 0;
      for (const double distance : {0.01, -0.01, 0.0}) {
        std::vector<float> moved = start;
        for (std::size_t j = 0; j < moved.size(); ++j) {
          moved[j] += static_cast<float>(distance * static_cast<double>(1 + j % 2) * grads[i][j] / norm);
          predicted += distance * (moved[j] - start[j]) * grads[i][j];
        }
        parameters.set(parameter, moved);
        parameters.refresh_compute_weights();
        measured += distance * worker.step(batch, 2, 0).loss / static_cast<double>(batch.size);
      }
      INFO(parameter.spec.name << " with " << act);
      CHECK(std::abs(measured / predicted - 1) < 5e-3);
    }
  }
}

TEST_CASE("an fp16 step that overflows is repeated at half the scale", "[engine]") {
  const auto run = [](const std::string& precision, int& attempts) {
    const Job job =
        open_job(awkward() + "train.batch_size=1 model.initializer_range=0.02 precision=" + precision, world());
    Launch launch(job, world(), {});
    Loader loader = launch.loader(Phase::training);
    launch.worker().step(loader.get(0), 1, 0.001, [&] { ++attempts; });
    CHECK(launch.worker().loss_scale().value() == (precision == "fp16" ? std::ldexp(1.0, 17 - attempts) : 1));
    return launch.worker().step(loader.get(1), 2, 0.001);
  };
  int attempts = 0;
  const Totals half = run("fp16", attempts);
  CHECK(attempts > 1);
  const Totals single = run("fp32", attempts);
  CHECK(std::abs(half.loss / single.loss - 1) < 1e-2);
  CHECK(std::abs(half.grad_squares / single.grad_squares - 1) < 5e-2);
}

TEST_CASE("equal images get different dropout masks", "[engine]") {
  const auto losses = [](const std::string& words) {
    const Job job = open_job(awkward() + words, world());
    Launch launch(job, world(), {});
    Batch batch = launch.loader(Phase::training).get(0);
    std::ranges::fill(batch.targets, Target(batch.targets[0]));
    std::ranges::fill(batch.records, 0);  // the first image, as it is stored
    const double all = launch.worker().step(batch, 1, 0).loss / static_cast<double>(batch.size);
    batch.size = 1;
    return std::abs(all - launch.worker().step(batch, 1, 0).loss);
  };
  CHECK(losses("model.hidden_dropout_prob=0 model.attention_probs_dropout_prob=0") < 1e-5);
  CHECK(losses("model.hidden_dropout_prob=0 model.attention_probs_dropout_prob=0 model.drop_path_rate=0.5") > 1e-3);
  CHECK(losses("model.hidden_dropout_prob=0") > 1e-3);
  CHECK(losses("model.attention_probs_dropout_prob=0") > 1e-3);
}

}  // namespace
}  // namespace vit::test
