#include <cmath>
#include <numeric>
#include <set>

#include "lib/data/tokens/permutation.hpp"
#include "lib/data/tokens/task.hpp"
#include "tests/support/catch.hpp"
#include "tests/support/helpers.hpp"

namespace vit::test {
namespace {

namespace fs = std::filesystem;
using namespace std::string_literals;
using Tokens = std::vector<Index>;

Tokens counting(Index first, Index count) {
  Tokens tokens(count);
  std::iota(tokens.begin(), tokens.end(), first);
  return tokens;
}

std::string packed(const Tokens& numbers, Index width = 2) {
  std::string bytes;
  for (const Index& number : numbers) bytes.append(reinterpret_cast<const char*>(&number), width);
  return bytes;
}

std::string llmc(const Tokens& tokens, Index magic = 20240520, Index version = 1) {
  std::string header = packed({magic, version, std::ssize(tokens)}, 4);
  header.resize(1024);
  return header + packed(tokens, version == 7 ? 4 : 2);
}

std::string index_of(const Tokens& lengths, const Tokens& offsets, char type = 8) {
  const Index count = std::ssize(lengths);
  return "MMIDIDX\0\0"s + packed({1}, 8) + type + packed({count, count + 1}, 8) + packed(lengths, 4) +
         packed(offsets, 8) + packed(counting(0, count + 1), 8);
}

// A folder of data, opened with samples of 4 tokens in batches of 2, in their order.
struct Corpus : TempFolder {
  Config config;
  std::shared_ptr<const Data> data;

  void open(const std::string& words = "", Use use = Use::training) {
    std::vector<std::string> overrides{"data.path=" + path(), "data.sequence_length=4", "train.batch_size=2",
                                       "data.shuffle=false"};
    std::istringstream stream(words);
    for (std::string word; stream >> word;) overrides.push_back(word);
    config = given_config(std::nullopt, overrides);
    data = next_token_prediction().open(config, {use, {config.model.init_from.value_or("")}}, world());
    config = with_listing(config, data->listing());
  }

  // With the folder's path left out.
  std::string error(const std::string& words = "") {
    std::string message = input_error([&] {
      open(words);
      data->check(world(), 1);
    });
    while (has(message, path() + "/")) message.erase(message.find(path() + "/"), path().size() + 1);
    return message;
  }

  std::unique_ptr<BatchSource> batches(Use use = Use::training) const { return data->batches(config, use, 1); }

  Tokens epoch(Use use, std::int32_t Sample::*field = &Sample::input, Index number = 0) const {
    const auto source = batches(use);
    Tokens tokens;
    for (Index i = 0; i < source->batches_per_epoch(); ++i) {
      Batch batch;
      const auto all = [&](Index size) { return BatchNeeds{{0, size}, {}, {0, config.sequence_length()}}; };
      source->read(number * source->batches_per_epoch() + i, all, batch);
      for (const Sample& sample : batch.samples) tokens.push_back(sample.*field);
    }
    return tokens;
  }
};

TEST_CASE("every format gives the same tokens", "[data][tokens]") {
  const Tokens tokens = counting(65, 40);
  const auto check = [&](const std::string& name, const std::string& bytes, const std::string& index = "") {
    Corpus corpus;
    corpus.write(name, bytes);
    if (!index.empty()) corpus.write("a.idx", index);
    for (const std::string& path : {corpus.path(), corpus.path() + "/" + (index.empty() ? name : "a")}) {
      corpus.open("data.path=" + path);
      CHECK(corpus.data->listing().summary == "36 training and 4 test tokens");
      CHECK(corpus.epoch(Use::training) == counting(65, 32));
      CHECK(corpus.epoch(Use::training, &Sample::label) == counting(66, 32));
      CHECK(corpus.config.model.vocab_size == (name == "a.TXT" ? 256 : 105));
    }
  };
  check("a.TXT", packed(tokens, 1));
  check("a.bin", packed(tokens));
  check("a.bin", llmc(tokens));
  check("a.bin", llmc(tokens, 20240801, 7));
  for (const auto& [type, width] :
       std::map<char, Index>{{1, 1}, {2, 1}, {3, 2}, {4, 4}, {5, 8}, {8, 2}, {9, 4}, {10, 8}})
    check("a.bin", packed(tokens, width), index_of({7, 0, 33}, {0, 7 * width, 7 * width}, type));
}

TEST_CASE("a split's files are one stream, of which few files are open", "[data][tokens]") {
  Corpus corpus;
  for (Index i = 0; i < 200; ++i)
    corpus.write("web_train_" + std::to_string(1000 + i) + ".bin",
                 (i % 2 == 0 ? llmc(counting(3 * i, 3)) : packed(counting(3 * i, 3))));
  fs::create_directory(corpus.path() + "/Validation");
  corpus.write("Validation/0.bin", packed({640, 1, 2}));  // which starts as a pickle does
  for (const char* other : {"test.bin", "input.txt", "._web_train_1000.bin", "meta.pkl"}) corpus.write(other, "?");
  const auto open_files = [] { return std::distance(fs::directory_iterator("/proc/self/fd"), {}); };
  const auto before = open_files();
  corpus.open();
  CHECK(corpus.data->listing().summary == "600 training and 3 test tokens");
  CHECK(corpus.epoch(Use::training) == counting(0, 592));
  CHECK(open_files() - before < 40);
  CHECK(corpus.config.quote("model.vocab_size") ==
        "model.vocab_size is 641 (the largest token of " + corpus.path() + ")");

  const std::string changed = corpus.write("web_train_1100.bin", packed({1}));
  CHECK(has(input_error([&] { corpus.epoch(Use::training); }), changed + ": the file is cut short"));

  corpus.write("web_train_1100.bin", "?");
  corpus.open("", Use::evaluation);
  CHECK(corpus.data->listing().summary == "3 test tokens");
}

TEST_CASE("evaluation scores every target once, and training drops what is short", "[data][tokens]") {
  Corpus corpus;
  corpus.write("train.bin", packed(counting(1, 16)));
  corpus.write("val.bin", packed(counting(1, 11)));
  corpus.open("data.shuffle=true");
  CHECK(corpus.batches(Use::evaluation)->targets() == 10);
  CHECK(corpus.epoch(Use::evaluation) == Tokens{1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 0, 0});
  CHECK(corpus.epoch(Use::evaluation, &Sample::label) == Tokens{2, 3, 4, 5, 6, 7, 8, 9, 10, 11, kNoLabel, kNoLabel});
  CHECK(corpus.batches()->targets() == 12);
  CHECK(corpus.batches()->batches_per_epoch() == 1);
  corpus.open("data.drop_last=false");
  CHECK(corpus.epoch(Use::training) == counting(1, 12));

  corpus.open();
  const auto labels = [&](Index number, Range samples, Range tokens) {
    Batch batch;
    corpus.batches(Use::evaluation)
        ->read(
            number,
            [&](Index) {
              return BatchNeeds{samples, {}, tokens};
            },
            batch);
    Tokens found;
    for (const Sample& sample : batch.samples) found.push_back(sample.label);
    return found;
  };
  CHECK(labels(0, {0, 2}, {1, 3}) == Tokens{3, 4, 7, 8});
  CHECK(labels(0, {1, 2}, {3, 4}) == Tokens{9});
  CHECK(labels(0, {0, 2}, {4, 4}).empty());
  CHECK(labels(1, {0, 1}, {1, 3}) == Tokens{11, kNoLabel});
  CHECK(labels(1, {0, 1}, {3, 4}) == Tokens{kNoLabel});
}

TEST_CASE("the end of a single file is held out as nanoGPT does it", "[data][tokens]") {
  Corpus corpus;
  const std::string path = corpus.write("val.txt", std::string(1'115'394, 'a'));
  corpus.open("data.path=" + path);
  CHECK(corpus.data->listing().summary == "1,003,854 training and 111,540 test tokens");
  CHECK(corpus.config.warnings.empty());
  corpus.write("val.txt", std::string(1000, 'a'));
  corpus.open("data.val_fraction=0.9 data.path=" + path, Use::evaluation);
  CHECK(corpus.data->listing().summary == "900 test tokens");
  CHECK(has(corpus.config.warnings.at(0), "name its folder to score all of it"));
}

TEST_CASE("a permutation is one, at every size", "[data][tokens]") {
  for (const Index size : {1, 2, 3, 63, 64, 65, 256, 257, 5000}) {
    Tokens order = counting(0, size);
    std::ranges::transform(order, order.begin(), Permutation{size, 7, 1});
    std::ranges::sort(order);
    CHECK(order == counting(0, size));
  }
  const Permutation huge{(Index{1} << 40U) + 1, 7, 1};
  double mean = 0;
  for (Index i = 0; i < 1000; ++i) mean += static_cast<double>(huge(i)) / static_cast<double>(huge.size) / 1000;
  CHECK(std::abs(mean - 0.5) < 0.04);  // over 4 deviations
}

TEST_CASE("a permutation favours no order", "[data][tokens]") {
  std::map<Tokens, double> counts;
  for (std::uint32_t epoch = 0; epoch < 2400; ++epoch) {
    const Permutation order{4, 7, epoch};
    ++counts[{order(0), order(1), order(2), order(3)}];
  }
  double chi_square = 0;
  for (const auto& [order, count] : counts) chi_square += (count - 100) * (count - 100) / 100;
  CHECK(counts.size() == 24);
  CHECK(chi_square < 50);  // the 99.9th percentile for 23 degrees of freedom
}

TEST_CASE("each epoch and each seed shuffles whole samples anew", "[data][tokens]") {
  Corpus corpus;
  corpus.write("train.bin", packed(counting(0, 201)));
  corpus.write("val.bin", packed({1, 2}));
  std::set<Tokens> orders{counting(0, 200)};
  for (const char* seed : {"seed=1", "seed=2", "seed=1"}) {
    corpus.open("data.shuffle=true "s + seed);
    for (const Index epoch : {1, 0}) {
      Tokens inputs = corpus.epoch(Use::training, &Sample::input, epoch);
      orders.insert(inputs);
      CHECK(Tokens(inputs.begin() + 4, inputs.begin() + 8) == counting(inputs[4] / 4 * 4, 4));
      std::ranges::sort(inputs);
      CHECK(inputs == counting(0, 200));
    }
  }
  CHECK(orders.size() == 5);
}

TEST_CASE("a damaged token file is named, with the place", "[data][tokens]") {
  const Tokens tokens = counting(300, 100);
  const auto refuses = [](const std::string& bytes, const std::string& index, const std::string& message) {
    Corpus corpus;
    corpus.write("a.bin", bytes);
    if (!index.empty()) corpus.write("a.idx", index);
    CHECK(corpus.error("model.vocab_size=400").substr(0, message.size()) == message);
  };
  refuses("", "", "a.bin: the file is empty");
  refuses(packed(tokens) + "x", "", "a.bin: the file is cut short, at byte 201");
  refuses(packed(tokens, 4), "", "a.bin: its tokens seem to have more than 16 bits");
  refuses("version https://git-lfs.github.com/spec/v1", "", "a.bin: this is a Git LFS pointer");
  refuses("\x93NUMPY", "", "a.bin: this is a NumPy array");
  refuses(packed(counting(301, 100)), "",
          "a.bin: token 99, at byte 198, is 400, which is outside the vocabulary; model.vocab_size is 400");

  refuses(llmc(tokens).substr(0, 9), "", "a.bin: the file is cut short, at byte 9");
  refuses(llmc(tokens).substr(0, 1100), "", "a.bin: the file is cut short, at byte 1100; the 100 tokens");
  refuses(llmc(tokens) + "xx", "", "a.bin: the file ends too late, at byte 1226");
  refuses(llmc(tokens, 20240326, 3), "", "a.bin: its header has the magic number 20240326 and version 3");
  refuses(llmc(counting(350, 100)), "", "a.bin: token 50, at byte 1124, is 400");

  const std::string data = packed(tokens);
  const std::string index = index_of({30, 30, 40}, {0, 60, 120});
  refuses(data, index.substr(0, 20), "a.idx: the file is cut short, at byte 20");
  refuses(data, index.substr(0, 101), "a.idx: the file is cut short, at byte 101; its header lists 3 sequences");
  refuses(data, "X" + index, "a.idx: this is not Megatron's index");
  refuses(data, "TNTIDX", "a.idx: this is a `lazy` or `cached` index");
  refuses(data, std::string(index).replace(9, 1, "\2"), "a.idx: byte 9 gives the version 2");
  refuses(data, index_of({100}, {0}, 6), "a.idx: byte 17 gives the type 6");
  refuses(data, index_of({}, {}), "a.idx: it lists no sequence");
  refuses(data.substr(0, 199), index, "a.bin: the file is cut short, at byte 199");
  refuses(data.substr(0, 198), index,
          "a.idx: sequence 2 has 40 tokens from byte 120, but a.bin is cut short, at byte 198");
  refuses(data + "xx", index, "a.idx: sequence 2 has 40 tokens from byte 120, but it is the last");
  refuses(data, index_of({30, 29, 40}, {0, 60, 120}),
          "a.idx: sequence 1 has 29 tokens from byte 60, but the next one starts at byte 120");
  refuses(data, index_of({99}, {2}), "a.idx: sequence 0 has 99 tokens from byte 2, but it must start at byte 0");
  refuses(data, index_of({-1, 101}, {0, -2}), "a.idx: sequence 1 has 101 tokens from byte -2, but neither");
  refuses(packed(counting(-1, 100), 4), index_of({100}, {0}, 4), "a.bin: token 0, at byte 0, is -1,");
}

TEST_CASE("a long index is checked across its blocks", "[data][tokens]") {
  Corpus corpus;
  Tokens lengths(70'000, 1);
  corpus.write("a.bin", std::string(lengths.size(), 'a'));
  corpus.write("a.idx", index_of(lengths, counting(0, 70'000), 1));
  CHECK(corpus.error() == "(no error)");
  lengths[65'535] = 2;
  corpus.write("a.idx", index_of(lengths, counting(0, 70'000), 1));
  CHECK(has(corpus.error(), "a.idx: sequence 65535 has 2 tokens"));
}

TEST_CASE("a folder that cannot be trained on gives the cause", "[data][tokens]") {
  const auto refuses = [](const std::vector<std::string>& names, const std::string& words, const std::string& part) {
    Corpus corpus;
    for (const std::string& name : names) corpus.write(name, std::string(20, 'a'));
    const std::string message =
        corpus.error(words == "the file" ? "data.path=" + corpus.path() + "/" + names[0] : words);
    INFO(message);
    CHECK(has(message, part));
  };
  refuses({"merges.txt", "a.jsonl"}, "", "there is no .bin file of tokens and no .txt file; scripts/tokenize_text.py");
  refuses({"a.jsonl"}, "the file", "a.jsonl: a file of tokens ends in .bin");
  refuses({}, "data.path=missing", "which does not exist");
  refuses({"a.idx"}, "", "a.bin: cannot open");
  refuses({"data_batch_1.bin", "test_batch.bin"}, "", "this holds CIFAR's images");
  refuses({"train_val.bin"}, "", "the name of train_val.bin says more than one split");
  refuses({"train.txt", "constraints.txt"}, "",
          "train.txt is to train on, but the name of constraints.txt says no split");
  refuses({"val.bin"}, "", "there is no file to train on");
  refuses({"a.txt"}, "data.val_fraction=0.01", "the test split has 1 when data.val_fraction is 0.01");
  refuses({"a.txt"}, "data.sequence_length=18", "only 18 tokens to train on, and a sample needs 19");
  refuses({"a.txt"}, "train.batch_size=5", "has only 4 training samples when data.sequence_length is 4");

  Corpus corpus;
  corpus.write("a.txt", "\xFF\xFE" + packed(counting(65, 40)));
  CHECK(corpus.error() == "a.txt: this is UTF-16 or UTF-32, and text is read as bytes; save it as UTF-8");
  corpus.write("a.txt", "");
  CHECK(corpus.error() == "a.txt: the file is empty");
}

TEST_CASE("the vocabulary and the tokenizer come from the model, or else from the data", "[data][tokens]") {
  Corpus corpus;
  corpus.write("a.bin", packed(counting(0, 40)));
  const std::string own = R"({"model": {"vocab": {"a": 0, "b": 70}}, "added_tokens": [{"id": 99}]})";
  corpus.write("tokenizer.json", own);
  corpus.open();
  CHECK(corpus.config.model.vocab_size == 100);
  CHECK(corpus.data->listing().tokenizer == std::map<std::string, std::string>{{"tokenizer.json", own}});
  corpus.open("model.vocab_size=128");
  CHECK(corpus.config.model.vocab_size == 128);
  corpus.write("tokenizer.json", R"({"model": {"vocab": {"a": -1}}})");
  CHECK(has(corpus.error(), "tokenizer.json: a token's id is not a whole number"));

  const TempFolder model;
  const std::string from_model = " model.init_from=" + model.path();
  fs::create_symlink(corpus.write("blob", "{}"), model.path() + "/vocab.json");
  fs::create_symlink("missing", model.path() + "/merges.txt");
  corpus.open("model.vocab_size=128" + from_model);
  CHECK(corpus.data->listing().tokenizer == std::map<std::string, std::string>{{"vocab.json", "{}"}});

  const std::string text = "data.path=" + corpus.write("a.txt", std::string(40, 'a'));
  CHECK(has(corpus.error(text + from_model), "a.txt: text is read as bytes, but the model has a tokenizer of its own"));
  corpus.open(text);
  const auto bytes = corpus.data->listing().tokenizer;
  for (const char* entry : {R"("Ā": 0,)", R"("Ġ": 32,)", R"("a": 97,)", R"("Ń": 173)", R"("ÿ": 255,)"})
    CHECK(has(bytes.at("tokenizer.json"), entry));
  model.write("tokenizer.json", bytes.at("tokenizer.json"));
  corpus.open(text + from_model);
  CHECK(corpus.config.warnings.empty());
  corpus.open(text + from_model + " model.vocab_size=50257");
  CHECK(has(corpus.config.warnings.at(0), "a.txt is read as bytes, although model.vocab_size is 50257"));
}

TEST_CASE("generated tokens mostly follow from the one before", "[data][tokens]") {
  Corpus corpus;
  corpus.open("data.source=generated");
  CHECK(corpus.config.model.vocab_size == 256);
  CHECK(next_token_prediction().known_train_samples(corpus.config) == 2 * corpus.batches()->batches_per_epoch());
  const Tokens inputs = corpus.epoch(Use::training);
  const Tokens labels = corpus.epoch(Use::training, &Sample::label);
  Index next = 0;
  for (std::size_t i = 0; i < inputs.size(); ++i) next += labels[i] == (inputs[i] + 1) % 256 ? 1 : 0;
  CHECK(next > 4 * kGeneratedSamples * 9 / 10);
  for (const Index size : {7, 50257}) {
    corpus.open("data.source=generated model.vocab_size=" + std::to_string(size));
    CHECK(std::ranges::max(corpus.epoch(Use::training)) >= size * 99 / 100);
  }
}

}  // namespace
}  // namespace vit::test
