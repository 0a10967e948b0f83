// One rank against transformers, whose results make_fixtures.py has recorded.
#include <cmath>
#include <nlohmann/json.hpp>

#include "lib/checkpoint/stored_weights.hpp"
#include "lib/engine/launch.hpp"
#include "tests/support/catch.hpp"
#include "tests/support/jobs.hpp"

namespace vit::test {
namespace {

constexpr double kTolerance = 256 * 0x1p-24;  // in roundings of f32

// Each element must be near its own, measured against the largest. A NaN is near nothing.
template <class Value>
Index mismatches(const std::vector<Value>& got, const std::vector<Value>& wanted) {
  REQUIRE(got.size() == wanted.size());
  double largest = 0;
  for (const double value : wanted) largest = std::max(largest, std::abs(value));
  REQUIRE(largest > 1e-4);
  Index count = 0;
  for (std::size_t i = 0; i < got.size(); ++i) count += std::abs(got[i] - wanted[i]) <= kTolerance * largest ? 0 : 1;
  return count;
}

// What step.json holds.
struct RecordedStep {
  explicit RecordedStep(const std::string& folder) {
    const nlohmann::json json = nlohmann::json::parse(read_text(folder + "/step.json", 1 << 20));
    loss = json.at("loss");
    json.at("logits").get_to(logits);
    batch.size = json.at("samples");
    batch.inputs = json.value("pixels", std::vector<std::uint8_t>{});
    const std::vector<int> labels = json.at("labels");
    json.value("tokens", nlohmann::json::array()).get_to(batch.records);
    for (int row = 0; row < std::ssize(labels); ++row) {
      batch.targets.push_back({labels[row]});
      if (!batch.inputs.empty()) batch.records.insert(batch.records.end(), {row, 0, 0, 0});
    }
  }

  std::string words() const {
    std::string samples = " train.batch_size=" + std::to_string(batch.size);
    if (!batch.inputs.empty()) return samples;
    return samples + " data.sequence_length=" + std::to_string(std::ssize(batch.targets) / batch.size);
  }

  Batch batch;
  double loss = 0;
  std::vector<float> logits;  // a row for each of `batch.targets`
};

// A fixture's model, loaded as `model.init_from` is.
struct Fixture {
  explicit Fixture(const std::string& name, bool with_adapter = false)
      : folder(VIT_SOURCE_DIR "/tests/models/fixtures/" + name),
        recorded(folder),
        job([&] {
          // The folder's path may have spaces, so it cannot be one of `config_of`'s words.
          Job made = make_job(config_of("data.source=generated" + recorded.words(),
                                        {"model.init_from=" + folder,
                                         "lora.init_from=" + (with_adapter ? folder + "/adapter" : "null")}),
                              1);
          open_data(made, world());
          return made;
        }()),
        launch(job, world(), {}) {}

  std::string folder;
  RecordedStep recorded;
  Job job;
  Launch launch;
};

class OneBatch final : public BatchSource {
 public:
  explicit OneBatch(Batch batch) : batch_(std::move(batch)) {}

  Index batches_per_epoch() const override { return 1; }
  Index targets() const override { return std::ssize(batch_.targets); }
  bool may_find_damage() const override { return false; }
  void read(Index /*number*/, const Needs& /*needs*/, Batch& batch) override { batch = batch_; }

 private:
  Batch batch_;
};

Loader loader_of(Worker& worker, const Batch& batch) {
  return worker.loader(std::make_unique<OneBatch>(batch), Phase::evaluation);
}

TEST_CASE("the loss and every raw gradient are those of transformers", "[models]") {
  for (const std::string name :
       {"vit", "dinov2", "gpt2", "llama", "llama_tied", "qwen2", "qwen3", "mistral", "mixtral", "qwen3_moe"}) {
    INFO(name);
    Fixture fixture(name);
    const auto gradients = open_weights(fixture.folder + "/gradients", {});
    StageParameters specs = fixture.job.parameters();
    std::erase_if(specs[0], std::not_fn(&ParameterSpec::is_of_the_model));
    gradients->expect(specs, [](const std::string& /*tensor*/) { return false; });

    Worker& worker = fixture.launch.worker();
    const Parameters& parameters = worker.context().parameters;
    std::vector<std::vector<float>> grads;
    const Totals totals = worker.step(fixture.recorded.batch, 1, 0, [&] {
      for (const Parameter& parameter : parameters.all()) grads.push_back(parameters.download(parameter.grad));
    });
    CHECK(std::abs(totals.loss / totals.targets / fixture.recorded.loss - 1) <= kTolerance);
    REQUIRE(grads.size() == parameters.all().size());
    for (std::size_t i = 0; i < grads.size(); ++i) {
      INFO(parameters.all()[i].spec.name);
      if (!parameters.all()[i].spec.is_of_the_model()) continue;
      CHECK(mismatches(grads[i], gradients->shard_of(parameters.all()[i])) == 0);
    }
  }
}

TEST_CASE("an adapter's loss and raw gradients are those of PEFT", "[models]") {
  for (const std::string name : {"vit", "gpt2", "llama"}) {
    INFO(name);
    Fixture fixture(name, true);
    const auto gradients = open_adapter(fixture.folder + "/adapter/gradients", fixture.job.model->tensor_names());
    StageParameters trained = fixture.job.parameters();
    std::erase_if(trained[0], [](const ParameterSpec& spec) { return spec.training.frozen; });
    gradients->expect(trained, [](const std::string& /*tensor*/) { return false; });

    Worker& worker = fixture.launch.worker();
    const Parameters& parameters = worker.context().parameters;
    const Totals totals = worker.step(fixture.recorded.batch, 1, 0, [&] {
      for (const Parameter& one : parameters.all()) {
        INFO(one.spec.name);
        if (one.grad.given()) CHECK(mismatches(parameters.download(one.grad), gradients->shard_of(one)) == 0);
      }
    });
    const double loss = nlohmann::json::parse(read_text(fixture.folder + "/adapter/step.json", 100)).at("loss");
    CHECK(std::abs(totals.loss / totals.targets / loss - 1) <= kTolerance);
  }
}

TEST_CASE("an image model's logits are those of transformers", "[models]") {
  for (const std::string name : {"vit", "dinov2"}) {
    INFO(name);
    Fixture fixture(name);
    Worker& worker = fixture.launch.worker();
    Loader loader = loader_of(worker, fixture.recorded.batch);
    std::vector<float> logits;
    worker.evaluate(loader, [&](const Batch& /*batch*/, const std::vector<float>& all) {
      logits = all;
      return true;
    });
    CHECK(mismatches(logits, fixture.recorded.logits) == 0);
  }
}

// A language model's logits never leave its head. With one row labelled, the loss shows that label's log-probability.
TEST_CASE("a language model's log-probabilities are those of transformers", "[models]") {
  for (const std::string name : {"gpt2", "llama", "llama_tied"}) {
    INFO(name);
    Fixture fixture(name);
    Worker& worker = fixture.launch.worker();
    const Index vocabulary = fixture.job.config.model.vocab_size.value();
    Batch batch = fixture.recorded.batch;
    std::vector<double> got;
    std::vector<double> wanted;
    for (Index row = 0; row < std::ssize(batch.targets); ++row) {
      const auto logits = std::span(fixture.recorded.logits).subspan(row * vocabulary, vocabulary);
      double sum = 0;
      for (const double logit : logits) sum += std::exp(logit);
      for (Target& target : batch.targets) target.label = kNoLabel;
      for (int label = 0; label < vocabulary; ++label) {
        batch.targets[row].label = label;
        Loader loader = loader_of(worker, batch);
        got.push_back(-worker.evaluate(loader).loss);
        wanted.push_back(logits[label] - std::log(sum));
      }
    }
    CHECK(mismatches(got, wanted) == 0);
  }
}

}  // namespace
}  // namespace vit::test
