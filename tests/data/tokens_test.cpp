#include <fmt/format.h>

#include <cmath>
#include <numeric>
#include <set>

#include "lib/data/tokens/permutation.hpp"
#include "lib/data/tokens/task.hpp"
#include "lib/data/tokens/tokenizer.hpp"
#include "tests/support/catch.hpp"
#include "tests/support/helpers.hpp"

namespace vit::test {
namespace {

enum class Field : std::uint8_t { input, label };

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

std::string numpy(const Tokens& tokens, const std::string& type, const std::string& shape,
                  const char* order = "False") {
  std::string header = "{'descr': '" + type + "', 'fortran_order': " + order + ", 'shape': (" + shape + "), }";
  header.resize(118, ' ');
  return "\x93NUMPY\1\0"s + packed({118}) + header + packed(tokens, type[2] - '0');
}

// Its tokens are these letters, and then these special ones.
std::string tokenizer_json(const std::string& letters, const std::vector<std::string>& added = {}) {
  std::string vocabulary;
  std::string specials;
  std::size_t id = 0;
  for (const char letter : letters) vocabulary += fmt::format(",\"{}\": {}", letter, id++);
  for (const std::string& text : added) specials += fmt::format(R"(,{{"id": {}, "content": "{}"}})", id++, text);
  return R"({"model": {"vocab": {)" + vocabulary.substr(1) + R"(}}, "added_tokens": [)" + specials.erase(0, 1) + "]}";
}

// A folder of data, opened with samples of 4 tokens in batches of 2, in their order.
struct Corpus : TempFolder {
  Config config;
  std::shared_ptr<const Data> data;

  std::string put(const std::string& name, const std::string& bytes) const {
    fs::create_directories((fs::path(path()) / name).parent_path());
    return write(name, bytes);
  }

  std::string open(const std::string& words = "", Phase phase = Phase::training, bool is_own = false) {
    std::vector<std::string> overrides{"data.path=" + path(), "data.sequence_length=4", "train.batch_size=2",
                                       "data.shuffle=false"};
    if (has(words, "data.source=generated")) overrides.erase(overrides.begin());
    std::istringstream stream(words);
    for (std::string word; stream >> word;) overrides.push_back(word);
    config = given_config(std::nullopt, overrides);
    if (config.model.init_from) config.given.erase("model.vocab_size");  // as if its folder had set that
    data = next_token_prediction().open(config, {phase, {config.model.init_from.value_or("")}, is_own}, world());
    config = with_listing(config, data->listing());
    return data->listing().summary.substr(0, data->listing().summary.find(';'));
  }

  // With the folder's path left out.
  std::string error(const std::string& words = "", Phase phase = Phase::training) {
    std::string message = input_error([&] { open(words, phase); });
    while (has(message, path() + "/")) message.erase(message.find(path() + "/"), path().size() + 1);
    return message;
  }

  std::unique_ptr<BatchSource> batches(Phase phase = Phase::training) const { return data->batches(config, phase, 1); }

  Tokens epoch(Phase phase, Field field = Field::input, Index number = 0) const {
    const auto source = batches(phase);
    Tokens tokens;
    for (Index i = 0; i < source->batches_per_epoch(); ++i) {
      Batch batch;
      const auto all = [&](Index size) { return BatchNeeds{{0, size}, {}, {0, config.sequence_length()}}; };
      source->read(number * source->batches_per_epoch() + i, all, batch);
      for (std::size_t row = 0; row < batch.targets.size(); ++row)
        tokens.push_back(field == Field::input ? batch.records[row] : batch.targets[row].label);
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
      CHECK(corpus.open("data.path=" + path) == "36 training and 4 validation tokens");
      CHECK(corpus.epoch(Phase::training) == counting(65, 32));
      CHECK(corpus.epoch(Phase::training, Field::label) == counting(66, 32));
      CHECK(corpus.config.model.vocab_size == (name == "a.TXT" || name == "wiki_00" ? 256 : 105));
    }
  };
  check("a.TXT", packed(tokens, 1));
  check("wiki_00", packed(tokens, 1));
  for (const Index width : {2, 4, 8}) check("a.bin", packed(tokens, width));
  for (const char* type : {"|u1", "<u2", "<i4", "<i8"}) check("a.npy", numpy(tokens, type, "40,"));
  check("a.npy", numpy(tokens, "<u4", "5, 8"));
  check("a.npy", packed(tokens));
  check("a.bin", llmc(tokens));
  check("a.bin", llmc(tokens, 20240801, 7));
  for (const auto& [type, width] :
       std::map<char, Index>{{1, 1}, {2, 1}, {3, 2}, {4, 4}, {5, 8}, {8, 2}, {9, 4}, {10, 8}})
    check("a.bin", packed(tokens, width), index_of({7, 0, 33}, {0, 7 * width, 7 * width}, type));
}

TEST_CASE("the width of bare tokens is right, or refused until it is given", "[data][tokens]") {
  Corpus corpus;
  const auto draw = [](Index vocabulary) {
    Tokens tokens = counting(0, 4000);
    for (Index& token : tokens) token = Permutation{1 << 20, 7, 0}(token) % vocabulary;
    return tokens;
  };
  for (const Index vocabulary : {2, 4, 50, 256, 1000, 50257, 65536, 70000, 262144}) {
    for (const Index width : {2, 4, 8}) {
      if (width == 2 && vocabulary > 65536) continue;
      corpus.write("a.bin", packed(draw(vocabulary), width));
      CHECK(corpus.open() == "3,600 training and 400 validation tokens");
    }
  }
  corpus.write("a.bin", packed(Tokens(9000, 0), 4) + packed(draw(50), 4) + packed(draw(50), 4).substr(0, 12000));
  CHECK(corpus.open() == "14,400 training and 1,600 validation tokens");
  for (const auto& [tokens, width] : {std::pair{draw(65), 1}, {counting(1, 20), 4}}) {
    corpus.write("a.bin", packed(tokens, width));
    CHECK(has(corpus.error(), "a.bin: its tokens may not have 16 bits"));
    corpus.open("data.token_bits=" + std::to_string(8 * width));
    CHECK(corpus.epoch(Phase::training)[5] == tokens[5]);
  }
}

TEST_CASE("every file of a folder is used, or is a side file", "[data][tokens]") {
  const auto sizes = [](const std::map<std::string, Index>& files) {
    Corpus corpus;
    for (const auto& [name, size] : files)
      corpus.put(name, name.ends_with(".bin") ? packed(counting(1, size)) : std::string(size, 'a'));
    fs::create_directory_symlink(".", corpus.path() + "/circle");
    return corpus.open();
  };
  const std::string wanted = "90 training and 10 validation tokens";
  CHECK(sizes({{"a.txt", 10}, {"more/b.md", 20}, {"more/deep/c.py", 70}, {"README.md", 1}, {"a.txt~", 1}}) == wanted);
  CHECK(sizes({{"a.bin", 10}, {"more/b.bin", 90}, {"a.jsonl", 1}, {"cache/1-sample_index.npy", 1}}) == wanted);
  CHECK(sizes({{"a.txt", 100}, {"run/config.yaml", 1}, {"run/metrics.jsonl", 1}, {"run/c/part-0.bin", 9}}) == wanted);
  CHECK(sizes({{"train/a.txt", 40}, {"train/b/the_acid_test.txt", 50}, {"dev/train.txt", 10}}) == wanted);
  CHECK(sizes({{"en/train/0.bin", 40}, {"de/x_train.bin", 50}, {"en/val/0.bin", 10}, {"test.bin", 7}}) == wanted);
  CHECK(sizes({{"emma.txt", 90}, {"val_01.txt", 10}}) == wanted);
  CHECK(sizes({{"web_0.bin", 90}, {"web_val.bin", 10}}) == wanted);
  CHECK(sizes({{"enwik8.train", 90}, {"enwik8.valid", 10}}) == wanted);
}

TEST_CASE("a split that is asked for is never replaced, and eval scores all of new data", "[data][tokens]") {
  Corpus corpus;
  const std::string train = "data.path=" + corpus.write("train.txt", std::string(100, 'a'));
  const std::string val = " data.eval_split=val";
  const std::string test = " data.eval_split=test";
  CHECK(corpus.open("", Phase::evaluation) == "100 test tokens");
  CHECK(corpus.open("", Phase::evaluation, true) == "10 validation tokens");
  CHECK(has(corpus.error(test), "data.eval_split is test"));
  CHECK(has(corpus.error(train + test, Phase::evaluation), "has no file of that split"));

  corpus.write("test.txt", std::string(30, 'a'));
  CHECK(corpus.open() == "100 training and 30 test tokens");
  CHECK(corpus.open(val) == "90 training and 10 validation tokens");
  CHECK(corpus.data->listing().held_out);

  const std::string alone = "data.path=" + corpus.write("val.txt", std::string(20, 'a'));
  CHECK(corpus.open() == "100 training and 20 validation tokens");
  CHECK(corpus.open("", Phase::evaluation) == "20 validation tokens");
  CHECK(corpus.open(test, Phase::evaluation) == "30 test tokens");
  CHECK(corpus.open(train, Phase::evaluation) == "100 test tokens");
  CHECK(corpus.open(alone, Phase::evaluation) == "20 validation tokens");
  CHECK(has(corpus.error(alone + test, Phase::evaluation), "has no file of that split"));

  corpus.open(alone + " data.sequence_length=1000", Phase::evaluation);
  CHECK(corpus.config.sequence_length() == 19);
  CHECK(corpus.config.train.batch_size == 1);
}

TEST_CASE("all of a text must be UTF-8, wherever the blocks of its read end", "[data][tokens]") {
  Corpus corpus;
  for (Index before = 0; before <= 4; ++before) {
    corpus.write("a.txt", std::string((4 << 20) - before, 'a') + "🙂\n语言");
    CHECK(corpus.error() == "(no error)");
  }
  for (const char* end : {"caf\xE9\n", "\x93so\x94", "\xE8\xAF"}) {
    corpus.write("a.txt", std::string((4 << 20) + 8, 'a') + "\n" + end);
    CHECK(has(corpus.error(), "a.txt: the line at byte 4194313 is not UTF-8"));
    CHECK(has(corpus.error("", Phase::evaluation), "is not UTF-8"));
  }
}

TEST_CASE("a split's files are one stream, of which few files are open", "[data][tokens]") {
  Corpus corpus;
  for (Index i = 0; i < 200; ++i)
    corpus.write("web_train_" + std::to_string(1000 + i) + ".bin",
                 (i % 2 == 0 ? llmc(counting(3 * i, 3)) : packed(counting(3 * i, 3))));
  fs::create_directory(corpus.path() + "/Validation");
  corpus.write("Validation/0.bin", packed({640, 1, 2}));  // which starts as a pickle does
  for (const char* other : {"input.txt", "._web_train_1000.bin", "meta.pkl"}) corpus.write(other, "?");
  const auto open_files = [] { return std::distance(fs::directory_iterator("/proc/self/fd"), {}); };
  const auto before = open_files();
  CHECK(corpus.open() == "600 training and 3 validation tokens");
  CHECK(corpus.epoch(Phase::training) == counting(0, 592));
  CHECK(open_files() - before < 40);
  CHECK(corpus.config.quote("model.vocab_size") ==
        "model.vocab_size is 641 (the largest token of " + corpus.path() + ")");

  const std::string changed = corpus.write("web_train_1100.bin", packed({1}));
  CHECK(has(input_error([&] { corpus.epoch(Phase::training); }), changed + ": the file is cut short"));
}

TEST_CASE("evaluation scores every target once, and training drops what is short", "[data][tokens]") {
  Corpus corpus;
  corpus.write("train.bin", packed(counting(1, 16)));
  corpus.write("val.bin", packed(counting(1, 11)));
  corpus.open("data.shuffle=true");
  CHECK(corpus.batches(Phase::evaluation)->targets() == 10);
  CHECK(corpus.epoch(Phase::evaluation) == Tokens{1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 0, 0});
  CHECK(corpus.epoch(Phase::evaluation, Field::label) == Tokens{2, 3, 4, 5, 6, 7, 8, 9, 10, 11, kNoLabel, kNoLabel});
  CHECK(corpus.batches()->targets() == 12);
  CHECK(corpus.batches()->batches_per_epoch() == 1);
  corpus.open("data.drop_last=false");
  CHECK(corpus.epoch(Phase::training) == counting(1, 12));

  corpus.open();
  const auto labels = [&](Index number, Range samples, Range tokens) {
    Batch batch;
    corpus.batches(Phase::evaluation)
        ->read(
            number,
            [&](Index) {
              return BatchNeeds{samples, {}, tokens};
            },
            batch);
    Tokens found;
    for (const Target& target : batch.targets) found.push_back(target.label);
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
  CHECK(corpus.open("data.path=" + path) == "1,003,854 training and 111,540 validation tokens");
  corpus.write("val.txt", std::string(1000, 'a'));
  CHECK(corpus.open("data.val_fraction=0.9 data.path=" + path, Phase::evaluation, true) == "900 validation tokens");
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
      Tokens inputs = corpus.epoch(Phase::training, Field::input, epoch);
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
  refuses(packed(tokens, 4) + "\1\1", "", "a.bin: the file is cut short, at byte 402, within a 32-bit token");
  refuses("version https://git-lfs.github.com/spec/v1", "", "a.bin: this is a Git LFS pointer");
  refuses("\x93NUMPY", "", "a.bin: NumPy's header is cut short");
  refuses(numpy(tokens, "<f4", "100,"), "", "a.bin: its type is '<f4'");
  refuses(numpy(tokens, ">u2", "100,"), "", "a.bin: its type is '>u2'");
  refuses(numpy(tokens, "<u2", "10, 10", "True"), "", "a.bin: it is stored by columns");
  refuses(numpy(tokens, "<u2", "101,"), "", "a.bin: the file ends at byte 328, but its header counts 101 tokens");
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
    for (const std::string& name : names) corpus.put(name, std::string(20, 'a'));
    const std::string message =
        corpus.error(words == "the file" ? "data.path=" + corpus.path() + "/" + names[0] : words);
    INFO(message);
    CHECK(has(message, part));
  };
  refuses({"merges.txt"}, "", "there is no file of tokens or of text");
  refuses({"a.txt", "more/a.jsonl"}, "", "more/a.jsonl: records are not read as plain text; tokenize_text.py");
  refuses({"a.parquet"}, "the file", "a.parquet: records are not read as plain text");
  refuses({"0.bin", "1.bin.zst"}, "", "1.bin.zst: unpack this first");
  refuses({}, "data.path=missing", "which does not exist");
  refuses({"a.idx"}, "", "a.bin: cannot open");
  refuses({"data_batch_1.bin", "test_batch.bin"}, "", "this holds CIFAR's images");
  refuses({"train_val.bin"}, "", "the name train_val.bin says more than one split");
  refuses({"train.txt", "constraints.txt"}, "", "the name train.txt says a split, but constraints.txt says none");
  refuses({"train.bin", "more/0.bin"}, "", "the name train.bin says a split, but more/0.bin says none");
  refuses({"emma.txt", "the_acid_test.txt", "val.txt"}, "", "the name the_acid_test.txt says a split");
  refuses({"emma.txt", "dev diaries/1.txt"}, "", "the name dev diaries says a split");
  refuses({"val.bin"}, "", "there is no file to train on");
  refuses({"a.txt"}, "data.val_fraction=0.01",
          "scoring needs at least 2 tokens, and has 1 when data.val_fraction is 0.01");
  refuses({"a.txt"}, "data.sequence_length=18", "only 18 tokens to train on, and a sample needs 19");
  refuses({"a.txt"}, "train.batch_size=5", "has only 4 training samples when data.sequence_length is 4");

  Corpus corpus;
  corpus.write("a.txt", "\xFF\xFE" + packed(counting(65, 40)));
  CHECK(has(corpus.error(), "a.txt: this is UTF-16"));
  corpus.write("a.txt", "");
  CHECK(has(corpus.error(), "scoring needs at least 2 tokens, and has 0"));
}

TEST_CASE("the data's tokenizer is found, and is exported so that it loads as it was", "[data][tokens]") {
  Corpus corpus;
  corpus.put("train/a.bin", packed(Tokens(39, 1)) + packed({3}));
  corpus.open();
  CHECK(has(corpus.data->listing().summary, "no tokenizer"));

  const TempFolder elsewhere;
  const std::string json = tokenizer_json("abc", {"<end>", "<pad>"});
  const auto check = [&](const std::string& words, Index end) {
    corpus.open(words);
    const FileTexts& files = corpus.data->listing().tokenizer;
    CHECK(corpus.config.model.vocab_size == 5);
    CHECK(files.at("tokenizer.json") == json);
    CHECK(has(files.at("tokenizer_config.json"), R"("tokenizer_class": "PreTrainedTokenizerFast")"));
    CHECK(Tokenizer(files, "").special_token("eos_token") == end);
  };
  check("data.tokenizer=" + elsewhere.write("mine.json", json), 3);  // the data ends with it
  CHECK(has(corpus.error("data.tokenizer=" + elsewhere.path()), "which is no tokenizer.json and no folder with one"));
  elsewhere.write("config.json", R"({"eos_token_id": 2})");
  check("data.tokenizer=" + elsewhere.write("tokenizer.json", json), 2);
  corpus.put("train/tokenizer.json", json);
  corpus.put("train/tokenizer_config.json", R"({"eos_token": {"content": "<pad>"}})");
  corpus.put("train/additional_chat_templates/tools.jinja", "{{ tools }}");
  check("", 4);
  CHECK(corpus.data->listing().tokenizer.at("additional_chat_templates/tools.jinja") == "{{ tools }}");
  CHECK(has(corpus.error("model.vocab_size=4"), "but must be at least 5 for the tokenizer of train"));

  corpus.put("val/a.bin", packed({1, 2}));
  corpus.put("val/tokenizer.json", tokenizer_json("abc", {"<pad>", "<end>"}));
  CHECK(has(corpus.error(), "number their tokens differently"));
  corpus.put("val/tokenizer.json", R"({"model": {"vocab": {"a": -1}}})");
  CHECK(has(corpus.error(), "val: a token needs a text, and a number"));
}

TEST_CASE("tokens must be numbered as the model's are, and added ones make it grow", "[data][tokens]") {
  Corpus corpus;
  const TempFolder model;
  const std::string from_model = "model.vocab_size=5 model.init_from=" + model.path();
  corpus.write("a.bin", packed(Tokens(40, 1)));
  model.write("tokenizer.json", tokenizer_json("abc", {"<end>", "<reserved>"}));
  model.write("chat_template.jinja", "{{ messages }}");
  const auto exported = [&](const std::string& json, Index size) {
    corpus.write("tokenizer.json", json);
    corpus.open(from_model);
    CHECK(corpus.config.model.vocab_size == size);
    CHECK(corpus.data->listing().tokenizer.contains("chat_template.jinja"));
    return corpus.data->listing().tokenizer.at("tokenizer.json");
  };
  CHECK(has(exported(tokenizer_json("abc"), 5), "<reserved>"));
  CHECK(has(exported(tokenizer_json("abc", {"<end>", "<tool>"}), 5), "<tool>"));
  CHECK(has(exported(tokenizer_json("abc", {"<end>", "<reserved>", "<tool>"}), 6), "<tool>"));
  for (const std::string& json : {tokenizer_json("acb"), tokenizer_json("abc", {"<tool>"})}) {
    corpus.write("tokenizer.json", json);
    CHECK(has(corpus.error(from_model), "number their tokens differently"));
  }

  fs::remove(model.path() + "/tokenizer.json");
  model.write("tokenizer.model", "\n\1a\n\1b\n\1c");
  CHECK(corpus.error(from_model) == "(no error)");
  corpus.write("tokenizer.json", tokenizer_json("acb"));
  CHECK(has(corpus.error(from_model), "number their tokens differently"));

  fs::remove(corpus.path() + "/tokenizer.json");
  CHECK(corpus.error(from_model) == "(no error)");
  model.write("tokenizer.json", R"({"model": {"vocab": {"a": 70000}}})");
  CHECK(has(corpus.error(from_model), "a.bin: its tokens have 16 bits, too few for the 70,001 tokens"));
  corpus.write("meta.pkl", "stoi");
  CHECK(has(corpus.error(from_model), "meta.pkl says that the tokens are characters"));
  for (const char* name : {"/tokenizer.json", "/tokenizer.model"}) fs::remove(model.path() + name);
  CHECK(has(corpus.error(from_model), "meta.pkl says that the tokens are characters"));
  corpus.write("meta.pkl", "stoi: a b c d e");
  CHECK(corpus.error(from_model) == "(no error)");
}

TEST_CASE("text needs a model of bytes", "[data][tokens]") {
  Corpus corpus;
  corpus.write("a.txt", std::string(40, 'a'));
  corpus.open();
  const std::string bytes = corpus.data->listing().tokenizer.at("tokenizer.json");
  for (const char* entry : {R"("Ā": 0,)", R"("Ġ": 32,)", R"("a": 97,)", R"("Ń": 173)", R"("ÿ": 255,)"})
    CHECK(has(bytes, entry));

  const TempFolder model;
  const std::string from_model = "model.init_from=" + model.path() + " model.vocab_size=";
  CHECK(corpus.error(from_model + "256") == "(no error)");
  for (const char* size : {"128", "50257"})
    CHECK(has(corpus.error(from_model + size), "text is read as bytes, but model.vocab_size is "s + size));
  model.write("tokenizer.model", "?");
  CHECK(has(corpus.error(from_model + "256"), "the model has a tokenizer of its own"));
  model.write("tokenizer.json", bytes);
  CHECK(corpus.error(from_model + "320") == "(no error)");
  CHECK(has(corpus.error("data.tokenizer=" + model.path()), "the trainer runs no tokenizer"));
}

TEST_CASE("generated tokens mostly follow from the one before", "[data][tokens]") {
  Corpus corpus;
  corpus.open("data.source=generated");
  CHECK(corpus.config.model.vocab_size == 256);
  CHECK(next_token_prediction().known_train_samples(corpus.config) == 2 * corpus.batches()->batches_per_epoch());
  const Tokens inputs = corpus.epoch(Phase::training);
  const Tokens labels = corpus.epoch(Phase::training, Field::label);
  Index next = 0;
  for (std::size_t i = 0; i < inputs.size(); ++i) next += labels[i] == (inputs[i] + 1) % 256 ? 1 : 0;
  CHECK(next > 4 * kGeneratedSamples * 9 / 10);
  for (const Index size : {7, 50257}) {
    corpus.open("data.source=generated model.vocab_size=" + std::to_string(size));
    CHECK(std::ranges::max(corpus.epoch(Phase::training)) >= size * 99 / 100);
  }
}

}  // namespace
}  // namespace vit::test
