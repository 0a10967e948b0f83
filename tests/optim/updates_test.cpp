// Which weights a step moves, and by how much.
#include <cmath>
#include <numeric>

#include "lib/checkpoint/hub_layout.hpp"
#include "lib/engine/launch.hpp"
#include "tests/kernels/bench.hpp"
#include "tests/support/catch.hpp"
#include "tests/support/jobs.hpp"

namespace vit::test {
namespace {

// A parameter's weights before and after a run's first step, and its gradient.
struct Moved {
  ParameterSpec spec;
  std::vector<float> before;
  std::vector<float> grad;
  std::vector<float> after;
};

std::vector<Moved> first_step(const std::string& words, double lr) {
  Job job = job_of(words);
  open_data(job, world());
  Launch launch(job, world(), {});
  const Parameters& parameters = launch.worker().context().parameters;
  std::vector<Moved> all;
  launch.worker().step(launch.loader(Phase::training).get(0), 1, lr, [&] {
    for (const Parameter& one : parameters.all())
      all.push_back({one.spec, parameters.download(one.value),
                     one.grad.given() ? parameters.download(one.grad) : std::vector<float>{}});
  });
  for (std::size_t i = 0; i < all.size(); ++i) all[i].after = parameters.download(parameters.all()[i].value);
  return all;
}

// The tensors of a Hugging Face folder that hold these values. A convolution has one row for each output channel.
std::map<std::string, Matrix> as_stored(const ParameterSpec& spec, const std::vector<float>& values) {
  const HubMapping mapping(spec);
  const Range rows{0, spec.rows.size()};
  const Range cols{0, spec.cols.size()};
  const std::vector<float> ordered = mapping.to_file_order(values, rows, cols);
  std::map<std::string, Matrix> tensors;
  for (const auto& [name, shape] : mapping.tensors())
    tensors.try_emplace(name, shape.at(0), std::reduce(shape.begin() + 1, shape.end(), Index{1}, std::multiplies{}));
  for (const auto& [tensor, first, part] : mapping.runs(rows, cols))
    std::copy_n(ordered.begin() + part.begin, part.size(), tensors.at(*tensor).values.begin() + first);
  return tensors;
}

Matrix times(const Matrix& a, const Matrix& b, bool transpose_b = false) {
  Matrix out(a.rows, transpose_b ? b.rows : b.cols);
  for (Index i = 0; i < out.rows * out.cols; ++i) {
    for (Index k = 0; k < a.cols; ++k)
      out.values[i] += a(i / out.cols, k) * (transpose_b ? b(i % out.cols, k) : b(k, i % out.cols));
  }
  return out;
}

Matrix newton_schulz(Matrix x) {
  double squares = 0;
  for (const double value : x.values) squares += value * value;
  for (double& value : x.values) value /= std::sqrt(squares);
  for (int round = 0; round < 5; ++round) {
    const Matrix gram = times(x, x, true);
    const Matrix once = times(gram, x);
    const Matrix twice = times(gram, once);
    for (Index i = 0; i < x.rows * x.cols; ++i)
      x.values[i] = 3.4445 * x.values[i] - 4.7750 * once.values[i] + 2.0315 * twice.values[i];
  }
  return x;
}

TEST_CASE("Muon orthogonalises each matrix of a block as Hugging Face stores it", "[optim]") {
  const std::string sizes =
      " data.source=generated model.hidden_size=12 model.num_attention_heads=2 model.intermediate_size=19 "
      "model.num_hidden_layers=2 "
      "model.initializer_range=0.3 train.batch_size=40 optimizer.name=muon optimizer.weight_decay=0.5";
  for (const auto& [family, matrices] :
       {std::pair{"model.patch_size=16", 12},
        {"model.patch_size=8 model.stem_channels=[4] optimizer.muon_convolutions=true", 14},
        {"model.type=gpt2 data.sequence_length=5", 8},
        {"model.type=llama data.sequence_length=5 model.num_key_value_heads=1", 14}}) {
    int count = 0;
    for (const auto& [spec, before, grad, after] : first_step(family + sizes, 0.1)) {
      if (!spec.training.muon) continue;
      for (const auto& [name, gradient] : as_stored(spec, grad)) {
        const Matrix direction = newton_schulz(gradient);
        const Matrix old = as_stored(spec, before).at(name);
        const Matrix got = as_stored(spec, after).at(name);
        const double step = 0.1 * 0.2 * std::sqrt(std::max(old.rows, old.cols));
        Index mismatches = 0;
        for (std::size_t i = 0; i < got.values.size(); ++i)
          mismatches +=
              std::abs(0.95 * old.values[i] - step * direction.values[i] - got.values[i]) < 1e-3 * step ? 0 : 1;
        INFO(name);
        CHECK(mismatches == 0);
        ++count;
      }
    }
    CHECK(count == matrices);
  }
}

TEST_CASE("an identity stem passes its inputs on after the first layer, and draws its other weights", "[optim]") {
  const std::string stem = "data.source=generated train.batch_size=2 model.stem_channels=[4,6] model.stem_init=";
  const std::vector<Moved> drawn = first_step(stem + "random", 0);
  int changed = 0;
  for (std::size_t place = 0; const Moved& got : first_step(stem + "identity", 0)) {
    std::vector<float> wanted = drawn[place++].before;
    if (got.spec.name != "vit.embeddings.stem.1.weight") {
      CHECK(got.before == wanted);
      continue;
    }
    Matrix kernels = as_stored(got.spec, wanted).at(got.spec.name);
    for (Index output = 0; output < 4; ++output) {
      for (Index i = 0; i < kernels.cols; ++i) kernels(output, i) = i == 9 * output + 4 ? 1 : 0;
    }
    CHECK(as_stored(got.spec, got.before).at(got.spec.name).values == kernels.values);
    ++changed;
  }
  CHECK(changed == 1);
}

TEST_CASE("each layer trains at its own rate, and a frozen one not at all", "[optim]") {
  const std::string tuned =
      awkward() +
      "model.num_hidden_layers=3 optimizer.name=sgd optimizer.lr=0.1 optimizer.weight_decay=0 train.grad_clip=null "
      "optimizer.layer_decay=0.5 optimizer.head_lr=0.7 model.freeze_layers=";
  const std::array<std::string, 6> parts{"vit.embeddings.",      "vit.encoder.layer.0.", "vit.encoder.layer.1.",
                                         "vit.encoder.layer.2.", "vit.layernorm.",       "classifier."};
  const std::array rates{0.1 / 16, 0.1 / 8, 0.1 / 4, 0.1 / 2, 0.1, 0.7};
  const std::vector<Moved> unfrozen = first_step(tuned + "null", 0.1);
  for (const auto& [frozen, first_trained] : {std::pair{"null", 0}, {"0", 1}, {"2", 3}, {"3", 4}, {"all", 5}}) {
    for (std::size_t place = 0; const auto& [spec, before, grad, after] : first_step(tuned + frozen, 0.1)) {
      INFO(frozen << " " << spec.name);
      const Index part =
          std::ranges::find_if(parts, [name = spec.name](const auto& start) { return name.starts_with(start); }) -
          parts.begin();
      const std::vector<float>& wanted = unfrozen[place++].grad;
      CHECK(grad == (part < first_trained ? std::vector<float>{} : wanted));
      Index mismatches = 0;
      for (std::size_t i = 0; i < before.size(); ++i)
        mismatches +=
            std::abs(before[i] - (part < first_trained ? 0 : rates.at(part) * wanted[i]) - after[i]) < 2e-7 ? 0 : 1;
      CHECK(mismatches == 0);
    }
  }
}

TEST_CASE("frozen layers have no gradients, state, activations or backward, and Muon has one state", "[optim]") {
  const Footprint full = dry_run(job_of(""), 0);
  const Footprint probe = dry_run(job_of("model.freeze_layers=all"), 0);
  CHECK(probe.gradients < Index{4} * 3000);  // the classifier has 2,570 parameters
  CHECK(probe.optimizer == 2 * probe.gradients);
  CHECK(probe.activations < full.activations / 4);
  int backward = 0;
  for_each_operation(job_of("model.freeze_layers=all"), 0, [&](const Op& op) {
    const auto* matmul = std::get_if<MatMul>(&op);
    backward += matmul != nullptr && (matmul->transpose_a || matmul->transpose_b) ? 1 : 0;
  });
  CHECK(backward == 1);
  CHECK(dry_run(job_of("optimizer.name=muon"), 0).optimizer < full.optimizer * 52 / 100);
}

}  // namespace
}  // namespace vit::test
