#include "tests/support/catch.hpp"
#include "tests/support/helpers.hpp"

namespace vit::test {
namespace {

Config from_yaml(const std::string& text) {
  const TempFolder folder;
  return load_config(folder.write("run.yaml", text), {});
}

std::string replaced(std::string text, const std::string& from, const std::string& to) {
  for (std::size_t at = 0; (at = text.find(from, at)) != std::string::npos; at += to.size())
    text.replace(at, from.size(), to);
  return text;
}

std::string repeated(const std::string& text, int times) {
  std::string all;
  for (int i = 0; i < times; ++i) all += text;
  return all;
}

template <class Unit>
std::string bytes_of(const std::basic_string<Unit>& text, bool big_endian) {
  std::string bytes;
  for (const std::uint32_t unit : text) {
    for (std::size_t i = 0; i < sizeof(Unit); ++i)
      bytes += static_cast<char>(unit >> (8 * (big_endian ? sizeof(Unit) - 1 - i : i)));
  }
  return bytes;
}

void check_refusals(const std::vector<std::array<std::string, 2>>& cases) {
  for (const auto& row : cases) {
    const std::string error = input_error([&] { from_yaml(row[0]); });
    INFO(row[0].substr(0, 200) << " gave: " << error);
    CHECK(has(error, row[1]));
  }
}

TEST_CASE("a config gives the same job however it was saved", "[config]") {
  const std::string clean = "# a job\nseed: 10\ndata:\n  path: é 1/𝛑\n  shuffle: false\noptimizer:\n  lr: 0.003\n";
  const std::u16string utf16 = u"# a job\r\nseed: 10\r\ndata: {path: é 1/𝛑, shuffle: false}\r\noptimizer: {lr: 0.003}";
  const std::u32string utf32 = U"seed: 10\ndata: {path: é 1/𝛑, shuffle: false}\noptimizer: {lr: 0.003}";
  const std::string mark = "\xEF\xBB\xBF";
  const Config expected = from_yaml(clean);
  CHECK(expected.data.path == "é 1/𝛑");
  for (const std::string& text : {
           mark + clean,
           replaced(clean, "data:", mark + "data:"),
           replaced(clean, "\n", "\r\n"),
           replaced(clean, "\n", "\r\r\n") + "\x1A",
           replaced(clean, "job\n", "job\r"),
           replaced(clean, "job",
                    "t\xE2"
                    "che"),
           replaced(replaced(clean, "  ", "\u00A0\u00A0"), ": ", ":\u00A0"),
           replaced(clean, ": ", ":\t"),
           bytes_of(u"\uFEFF" + utf16, false),
           bytes_of(u"\uFEFF" + utf16, true),
           bytes_of(utf16, false),
           bytes_of(utf16, true),
           bytes_of(U"\uFEFF" + utf32, false),
           bytes_of(utf32, true),
           "%YAML 1.2\n---\n" + clean + "...\n",
           "---\n" + clean + "---\n",
           clean + "model:\ntrain: {}\nschedule: ~\n",
           replaced(replaced(clean, "10", "'010'"), "0.003", "\"3E-3\""),
           replaced(replaced(clean, "10", "1_0"), "0.003", "!!float 3e-3"),
           replaced(clean, "false", "No"),
           replaced(clean, "false", "FALSE"),
           replaced(clean, "path: ", "path: >\n    "),
           std::string("{\n\t\"seed\": 10,\n\t\"data\": {\"path\": \"é 1/𝛑\", \"shuffle\": false},\n"
                       "\t\"optimizer\": {\"lr\": 0.003}\n}"),
       }) {
    INFO(text);
    const Config config = from_yaml(text);
    CHECK(config.to_yaml() == expected.to_yaml());
    CHECK(config.warnings.empty());
  }
  for (const std::string yes : {"yes", "True", "ON"})
    CHECK(from_yaml("parallel: {recompute: " + yes + "}").parallel.recompute);
  CHECK(from_yaml("data: {path: a/b\u00A0c}").data.path == "a/b\u00A0c");
}

TEST_CASE("a section's own keys win over merged ones, and the earlier of those over the later", "[config]") {
  const Config config = from_yaml(R"(
x-base: &base {epochs: 1, max_steps: 2, batch_size: 3}
x-more:
  short: &short {<<: *base, max_steps: 4}
  half: &half 0.5
train:
  epochs: 5
  <<: [*short, {max_steps: 6, grad_clip: 7}]
data: {mean: &halves [*half, *half, *half], std: *halves}
)");
  CHECK(config.train.epochs == 5);
  CHECK(config.train.max_steps == 4);
  CHECK(config.train.batch_size == 3);
  CHECK(config.train.grad_clip == 7);
  CHECK(config.data.std == std::vector{0.5, 0.5, 0.5});
  CHECK(config.warnings.empty());
  CHECK(has(config.quote("train.batch_size"), "run.yaml:2"));

  const Config whole = from_yaml("defaults: &all {seed: 8, train: {epochs: 9}}\n<<: *all\n");
  CHECK(whole.seed == 8);
  CHECK(whole.train.epochs == 9);
  REQUIRE(whole.warnings.size() == 1);
  CHECK(has(whole.warnings[0], "run.yaml:1: defaults is not a config key"));
}

TEST_CASE("a path may start in the home folder, and a doubtful one draws a warning", "[config]") {
  const std::string home = from_yaml("data: {path: ~/}").data.path;
  CHECK(home.starts_with('/'));
  CHECK(from_yaml("data:\n  path: ~/a b").data.path == home + "a b");
  CHECK(has(from_yaml("output:\n  dir: $HOME/a").warnings.at(0), "only ~/ is expanded"));
  CHECK(has(from_yaml("output:\n  dir: caf\xE9").warnings.at(0), "is not UTF-8"));
  CHECK(has(input_error([] { from_yaml(""); }), "the file is empty"));
}

TEST_CASE("ambiguous or broken YAML is refused, with its place and cause", "[config]") {
  check_refusals({
      {"train:\n  epochs: 1\n\tmax_steps: 2", "run.yaml:3: this line is indented with a tab"},
      {"train:\n  epochs: 1\n  \tmax_steps: 2", "run.yaml:3: this line is indented with a tab"},
      {bytes_of<char16_t>(u"\uFEFFtrain:\r\n\tepochs: 1", false), "run.yaml:2: this line is indented with a tab"},
      {"```yaml\nseed: 1\n```", "run.yaml:1: this line is a Markdown fence"},
      {"optimizer:\n  lr: 0,001", "run.yaml:2: optimizer.lr must be"},
      {"optimizer:\n  lr: 0,001", "write a decimal comma as a point"},
      {"optimizer: {lr: 0,001}", "run.yaml:1: 001 has no key; if it follows a decimal comma"},
      {"optimizer: {betas: [0,9, 0,999]}", "a decimal comma splits a number in two"},
      {"train:\n  max_steps: 1,000", "thousands separators"},
      {"train:\n  max_steps: 1.000", "decimals or thousands"},
      {"train:\n  max_steps: 1_", "not '1_'"},
      {"output:\n  dir: \"runs/a\nseed: 2\n", "run.yaml:2: the quote that opens here is never closed"},
      {"output:\n  dir: 'runs/a", "run.yaml:2: the quote that opens here is never closed"},
      {"output:\n  dir: “runs/a”", "curly quotes"},
      {"output:\n  dir: ~", "a lone ~ means null"},
      {"output:\n  dir: \"a\\0b\"", "must be a path"},
      {"output:\n  dir: !ENV RUNS", "run.yaml:2: the tag !ENV is not known"},
      {"seed: 1\n\x04train: {epochs: 2}", "run.yaml:2: this is not text"},
      {"seed: 1\n" + std::string(99, '\0'), "run.yaml:2: this is not text"},
      {bytes_of<char16_t>(u"\uFEFFseed: 12", false).substr(0, 17), "UTF-32 text, but is damaged or cut short"},
      {"<!DOCTYPE html>\n<html>404: Not Found</html>", "run.yaml: this is a web page"},
      {",", "run.yaml:1: this is not valid YAML"},
      {"{seed: 1},", "not valid YAML"},
      {"seed: *n", "run.yaml:1: this is not valid YAML"},
      {"train: &t\n  <<: *t", "run.yaml:2: this alias is inside the value that it names"},
      {"train:\n  <<: 5", "run.yaml:2: << takes a section"},
      {"train:\n  <<: {epochs: 1}\n  <<: {epochs: 2}", "run.yaml:3: << is a duplicate"},
      {"train:\n  <<: {epochs: 1, epochs: 2}", "train.epochs is a duplicate"},
      {"trian: &unused {epochs: 1}", "did you mean train.epochs?"},
  });
}

TEST_CASE("a config is refused past each limit, and not before it", "[config]") {
  const auto nested = [](int levels) { return "x-a: " + repeated("[", levels - 1) + repeated("]", levels - 1); };
  const auto values = [](int count) { return "x-a: [" + repeated("1,", count - 3) + "]"; };
  std::string laughs = "x-0: &0 [1, 1]\n";
  std::string chain = "x-0: &0 1\n";
  for (int i = 1; i < 64; ++i) {
    const std::string anchor = "x-" + std::to_string(i) + ": &" + std::to_string(i);
    const std::string alias = "*" + std::to_string(i - 1);
    if (i < 28) laughs += replaced(anchor + " [A, A, A, A, A, A, A, A]\n", "A", alias);
    chain += replaced(anchor + " [A]\n", "A", alias);
  }
  check_refusals({
      {std::string(1 << 20, '#'), "(no error)"},
      {std::string((1 << 20) + 1, '#'), "over the limit of 1048576 bytes"},
      {nested(32), "(no error)"},
      {nested(33), "run.yaml:1: this is nested past the limit of 32 levels"},
      {chain, "run.yaml:32: this is nested past the limit"},
      {values(100'000), "(no error)"},
      {values(100'001), "over the limit of 100,000 values"},
      {laughs, "run.yaml:6: with its aliases written out, the config is over the limit"},
      {"x-a: &a " + std::string(500'000, 'a') + "\nx-b: [" + repeated("*a, ", 9) + "]", "or 4.0 MiB"},
  });
}

TEST_CASE("config.json is read in any encoding, and refused when it is broken", "[config]") {
  const TempFolder folder;
  const auto load = [&](const std::string& text) {
    folder.write("config.json", text);
    return config_of("model.init_from=" + folder.path());
  };
  CHECK(load(bytes_of<char16_t>(u"\uFEFF{\"hidden_size\":\r\n48}", false)).model.hidden_size == 48);
  const std::vector<std::array<std::string, 2>> cases{
      {"{\n\"hidden_size\": 48,\n}", "config.json: parse error at line 3"},
      {R"({"hidden_size": 48, "hidden_size": 64})", "config.json: the key \"hidden_size\" is a duplicate"},
      {R"({"hidden_size": 48.5})", "config.json: model.hidden_size must be a whole number"},
      {R"({"id2label": 5})", "config.json: id2label must"},
      {"{\"a\": " + repeated("[", 32), "past the limit of 32 levels"},
      {"<html></html>", "config.json: this is a web page"},
  };
  for (const auto& row : cases) {
    const std::string error = input_error([&] { load(row[0]); });
    INFO(row[0] << " gave: " << error);
    CHECK(has(error, row[1]));
  }
}

}  // namespace
}  // namespace vit::test
