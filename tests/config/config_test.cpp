#include "lib/base/file.hpp"
#include "lib/config/keys.hpp"
#include "lib/models/registry.hpp"
#include "tests/support/catch.hpp"
#include "tests/support/helpers.hpp"

namespace vit::test {
namespace {

Config from_text(const std::string& text, const std::vector<std::string>& overrides = {}) {
  const TempFolder folder;
  return load_config(folder.write("run.yaml", text), overrides);
}

TEST_CASE("later sources win, and the folder follows the file's name", "[config]") {
  const Config config = from_text("seed: 1\ntrain:\n  epochs: 2\n  max_steps: 9\n",
                                  {"seed=5", "seed=6", "train.max_steps=null", "data={shuffle: no}"});
  CHECK(config.seed == 6);
  CHECK(config.train.epochs == 2);
  CHECK(!config.train.max_steps);
  CHECK(!config.data.shuffle);
  CHECK(config.output.dir == "runs/run");
  CHECK(config_of("").output.dir == "runs/default");
}

TEST_CASE("a written config loads to the same config, with every key given", "[config]") {
  const Config config = from_text("#", {"output.dir=a \"b\" #é\\", "parallel.topo_order=[mp, dp]",
                                        "parallel.tp_grid=[1]", "optimizer.lr=0.30000000000000004"});
  const Config again = from_text(config.to_yaml());
  CHECK(again.to_yaml() == config.to_yaml());
  CHECK(again.output.dir == "a \"b\" #é\\");
  CHECK(again.optimizer.lr == 0.1 + 0.2);
  CHECK(again.origins.size() == config_keys().size());
  CHECK(again.warnings.empty());
  CHECK(has(config.to_yaml(), "dp_size: null"));
  CHECK(has(config.to_yaml(), "layer_norm_eps: 1.0e-12"));
}

TEST_CASE("values are read as people write them", "[config]") {
  for (const std::string lr : {"1e-3", "1E-3", "\"0.001\"", ".001", "+1.0e-3"})
    CHECK(from_text("optimizer: {lr: " + lr + "}").optimizer.lr == 1e-3);
  for (const std::string mode : {"2.5d", "2.5D", "2p5d", "2P5D", "2.5"})
    CHECK(from_text("parallel: {tp_mode: " + mode + "}").parallel.tp_mode == "2.5d");
  for (const std::string ten : {"010", "'10'", "10.0", "1e1"}) CHECK(from_text("seed: " + ten).seed == 10);
  CHECK(from_text("\xEF\xBB\xBF---\r\nmodel:\r\nseed: &n 3\r\ntrain:\r\n  epochs: *n\r\n...\r\n").train.epochs == 3);
  CHECK(from_text("# a comment\rseed: 4\r").seed == 4);
  CHECK(from_text(std::string("\xFF\xFEs\0e\0e\0d\0:\0 \0"
                              "7\0",
                              16))
            .seed == 7);
}

TEST_CASE("a mistake is reported with its file, line, key and value", "[config]") {
  const std::vector<std::array<std::string, 2>> cases{
      {"parallel:\n  tp_sise: 2", "run.yaml:2: unknown key parallel.tp_sise; did you mean parallel.tp_size?"},
      {"train:\n  lr: 2", "did you mean optimizer.lr?"},
      {"trian:\n  epochs: 2", "did you mean train.epochs?"},
      {"optimizer: {learning_rate: 1}", "did you mean optimizer.lr?"},
      {"tensor-model-parallel-size: 2", "did you mean parallel.tp_size?"},
      {"parallel: {mp_degree: 2}", "did you mean parallel.tp_size?"},
      {"parallel: {tensor: {size: 4, mode: 2d}}", "unknown key parallel.tensor; did you mean parallel.tp_size?"},
      {"NUM_EPOCHS: 2", "did you mean train.epochs?"},
      {"train: {mood: 5}", "unknown key train.mood; train has batch_size, epochs, steps, max_steps,"},
      {"wandb: true", "unknown key wandb; a config has seed, device, precision, model, lora, parallel,"},
      {"optimizer: {eps: 1e-60}", "not '1e-60'; in fp32 it rounds to 0"},
      {"optimizer: {betas: [0.9, 0.999999999]}", "in fp32 it rounds to 1"},
      {"seed: 1\n\nseed: 2", "run.yaml:3: seed is a duplicate"},
      {"seed: 1\n\nseed: 2", "run.yaml:1"},
      {"train:\n  epochs: 1\ntrain:\n  max_steps: 1", "run.yaml:3: train is a duplicate"},
      {"train:\n  epochs: many", "run.yaml:2: train.epochs must be a whole number from 1 to 1048576, not 'many'"},
      {"train: {epochs: 2.5}", "not '2.5'"},
      {"train: {batch_size: 1.000}", "not '1.000'"},
      {"train: {batch_size: 0}", "not '0'"},
      {"seed: 99999999999999999999", "seed must be a whole number"},
      {"optimizer: {lr: .nan}", "optimizer.lr must be a finite number"},
      {"optimizer: {lr: nan}", "optimizer.lr must be a finite number"},
      {"optimizer: {lr: inf}", "optimizer.lr must be a finite number"},
      {"optimizer:\n  lr: 0,001", "not '0,001'"},
      {"optimizer: {betas: [0.9]}", "optimizer.betas must be a list of 2 values"},
      {"model: {hidden_dropout_prob: 1}", "below 1"},
      {"data: {std: [1, 0, 1]}", "data.std has an item that must be a finite number above 0"},
      {"train:\n\tepochs: 1", "run.yaml:2: this line is indented with a tab"},
      {"train: 5", "train is a section"},
      {"train: {epochs: {a: 1}}", "train.epochs takes a value"},
      {"train: {epochs: }", "not empty"},
      {"- 1", "a config is a map"},
      {"seed: [1", "not valid YAML"},
      {"seed: 1\n---\nseed: 2", "one YAML document"},
      {"parallel: {topo_order: [tp, dp, mp]}", "parallel.topo_order repeats mp"},
      {"model: {patch_size: 64}", "model.image_size is 32 (the default)"},
      {"device: gpu", "device must be one of auto, cpu, cuda"},
      {"parallel: {conv_strategy: S0S0 = S0R x RS0}", "one of auto, S01R = S01R x RR, "},
      {"model: {stem_channels: [8, 8, 8]}", "must be able to halve a patch, but model.patch_size is 4"},
  };
  for (const auto& row : cases) {
    const std::string error = input_error([&] { from_text(row[0]); });
    INFO(row[0] << " gave: " << error);
    CHECK(has(error, row[1]));
  }
  CHECK(has(input_error([] { load_config("missing.yaml", {}); }), "missing.yaml: cannot open"));
  CHECK(has(input_error([] { load_config(std::nullopt, {"seed"}); }), "--set key.path=value"));
  CHECK(has(input_error([] { config_of("model.init_from="); }), "the value is empty"));
}

TEST_CASE("a key that another one switches off draws a warning", "[config]") {
  const Config config = config_of("optimizer.momentum=0.9");
  REQUIRE(config.warnings.size() == 1);
  CHECK(has(config.warnings[0], "no effect when optimizer.name is adamw"));
}

TEST_CASE("init_from's config replaces the defaults, and not what the user gives", "[config]") {
  const TempFolder folder;
  folder.write("config.json",
               R"({"hidden_size": 48, "hidden_dropout_prob": 0.5, "id2label": {"0": "a", "1": "b", "2": "c"}})");
  const ModelConfig model = config_of("model.hidden_dropout_prob=0.1 model.init_from=" + folder.path()).model;
  CHECK(model.hidden_size == 48);
  CHECK(model.num_labels == 3);
  CHECK(model.hidden_dropout_prob == 0.1);
  folder.write("config.json", R"({"qkv_bias": false})");
  CHECK(has(input_error([&] { config_of("model.init_from=" + folder.path()); }), "config.json: qkv_bias must be true"));
}

TEST_CASE("the manual has every key", "[config]") {
  const std::string manual = read_text(VIT_SOURCE_DIR "/docs/config.md", Index{1} << 20U);
  all_models();  // which adds the families' keys
  for (const Key& key : config_keys()) {
    INFO(key.name);
    CHECK(has(manual, "| `" + key.name + "` |"));
  }
}

}  // namespace
}  // namespace vit::test
