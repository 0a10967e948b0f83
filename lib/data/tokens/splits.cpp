#include "lib/data/tokens/splits.hpp"

#include <fmt/format.h>

#include <filesystem>
#include <iomanip>
#include <sstream>

#include "lib/base/units.hpp"
#include "lib/data/tokens/batches.hpp"
#include "lib/data/tokens/folder.hpp"
#include "lib/data/tokens/task.hpp"
#include "lib/data/tokens/tokenizer.hpp"

namespace vit {
namespace {

namespace fs = std::filesystem;

constexpr Index kGeneratedTestSamples = 50;

// What rank 0 finds out for all, so that a large job lists the folder and reads each header only once.
struct Survey {
  Index vocabulary = 0;  // or 0 if only the tokens themselves can tell
  std::string vocabulary_origin;
  std::vector<TokenFile> train;
  std::vector<TokenFile> test;

  void broadcast(const World& world) {
    std::ostringstream out;
    out << vocabulary << std::quoted(vocabulary_origin) << train.size() << ' ' << test.size();
    for (const std::vector<TokenFile>* files : {&train, &test}) {
      for (const auto& [path, offset, tokens, width, is_signed, sequences] : *files)
        out << std::quoted(path) << offset << ' ' << tokens << ' ' << width << ' ' << is_signed << ' ' << sequences;
    }
    std::string text = out.str();
    world.broadcast(text);
    std::istringstream in(text);
    std::array<std::size_t, 2> counts{};
    in >> vocabulary >> std::quoted(vocabulary_origin) >> counts[0] >> counts[1];
    train.resize(counts[0]);
    test.resize(counts[1]);
    for (std::vector<TokenFile>* files : {&train, &test}) {
      for (auto& [path, offset, tokens, width, is_signed, sequences] : *files)
        in >> std::quoted(path) >> offset >> tokens >> width >> is_signed >> sequences;
    }
  }
};

void require_model_of_bytes(const Config& config, const std::string& model) {
  if (model.empty()) return;
  if (const std::optional<std::string> tokenizer = find_subword_tokenizer(model)) {
    throw InputError(
        fmt::format("{}: text is read as bytes, but the model has a tokenizer of its own, {}. Make its tokens with "
                    "scripts/tokenize_text.py --tokenizer {}",
                    config.data.path, *tokenizer, model));
  }
}

void require_same_tokenizer(const std::string& model, const std::string& of_data) {
  if (model.empty()) return;
  const std::string of_model = fs::path(model) / kTokenizerJson;
  if (!stamp_of(of_model) || have_same_vocabulary(of_data, of_model)) return;
  throw InputError(fmt::format(
      "{} and {} number their tokens differently. Make the data again with scripts/tokenize_text.py --tokenizer {}",
      of_data, of_model, model));
}

Survey survey_files(const Config& config, Use use, const std::string& model) {
  const std::string& path = config.data.path;
  if (std::error_code error; !fs::exists(path, error) && !error && !stamp_of(path + ".bin")) {
    throw InputError(
        fmt::format("{}, which does not exist. Name token files or a .txt file, or try the trainer with --set "
                    "data.source=generated",
                    config.quote("data.path")));
  }
  const SplitPaths paths = find_token_files(path);
  if (use == Use::training && paths.train.empty()) {
    throw InputError(fmt::format("{}: there is no file to train on, since every name says val or test, as {} does",
                                 path, fs::path(paths.test[0]).filename().string()));
  }
  Survey survey;
  if (use == Use::training || paths.test.empty()) {
    for (const std::string& file : paths.train) survey.train.push_back(inspect_token_file(file));
  }
  for (const std::string& file : paths.test) survey.test.push_back(inspect_token_file(file));

  const std::string tokenizer = fs::path(paths.folder) / kTokenizerJson;
  if (!paths.is_text() && stamp_of(tokenizer)) require_same_tokenizer(model, tokenizer);
  if (paths.is_text()) {
    require_model_of_bytes(config, model);
    survey.vocabulary = kByteVocabulary;
    survey.vocabulary_origin = "the bytes of " + path;
  } else if (!config.model.vocab_size && stamp_of(tokenizer)) {
    survey.vocabulary = vocabulary_of_tokenizer(tokenizer);
    survey.vocabulary_origin = tokenizer;
  }
  return survey;
}

// The ranks share the sequences of all the files.
void check_indexes(const std::vector<TokenFile>& files, const World& world) {
  Range all;
  for (const TokenFile& file : files) all.end += file.sequences;
  const Range share = all.share(world.size(), world.rank());
  Range own;
  for (const TokenFile& file : files) {
    own = {own.end, own.end + file.sequences};
    check_index(file, own.overlap(share).relative_to(own));
  }
}

Index scan_vocabulary(const TokenSplits& data, const World& world) {
  const Vocabulary any{kLargestVocabulary, fmt::format("model.vocab_size can be at most {}", kLargestVocabulary)};
  Index largest = 0;
  world.together([&] {
    for (const TokenStream& stream : {data.train, data.test}) {
      const TokenStream share = stream.part(Range{0, stream.size()}.share(world.size(), world.rank()));
      largest = std::max(largest, share.largest_token(any));
    }
  });
  world.max({&largest, 1});
  return largest + 1;
}

void adopt_vocabulary(const Config& config, Listing& listing, Index size, const std::string& origin) {
  if (!config.model.vocab_size)
    listing.sizes = {{"model.vocab_size", origin, Setting::Form::scalar, {std::to_string(size)}}};
}

TokenSplits hold_out(const TokenStream& all, double fraction) {
  constexpr double kSlack = 1e-6;  // 1 - 0.9 is a little less than a tenth
  const auto kept = static_cast<Index>(static_cast<double>(all.size()) * (1 - fraction) + kSlack);
  return {all.part({0, kept}), all.part({kept, all.size()})};
}

void require_a_batch(const TokenStream& train, const Config& config) {
  const Index samples = count_windows(train.size(), config.sequence_length(), Use::training);
  const std::string length =
      config.quote(config.data.sequence_length ? "data.sequence_length" : "model.max_position_embeddings");
  if (samples == 0) {
    throw InputError(fmt::format("{}: there are only {} to train on, and a sample needs {}, since {}", config.data.path,
                                 counted(train.size(), "token"), format_count(config.sequence_length() + 1), length));
  }
  if (samples >= config.train.batch_size || !config.data.drop_last) return;
  throw InputError(fmt::format("{}, but {} has only {} when {}; lower it, or set data.drop_last to false",
                               config.quote("train.batch_size"), config.data.path, counted(samples, "training sample"),
                               length));
}

TokenSplits generate(const Config& config, Use use) {
  Listing listing;
  adopt_vocabulary(config, listing, kByteVocabulary, "the generated tokens");
  const Index test = kGeneratedTestSamples * config.sequence_length() + 1;
  const Index train = generated_samples(config) * config.sequence_length() + 1;
  const TokenStream all = generate_tokens(config.model.vocab_size.value_or(kByteVocabulary), test + train);
  return {all.part({test, use == Use::training ? all.size() : test}), all.part({0, test}), listing};
}

TokenSplits open_files(const Config& config, const DataRequest& request, const World& world) {
  const Use use = request.use;
  Survey survey;
  world.together([&] {
    if (world.rank() == 0) survey = survey_files(config, use, request.model.folder);
  });
  survey.broadcast(world);
  world.together([&] {
    check_indexes(survey.train, world);
    check_indexes(survey.test, world);
  });

  std::vector<std::string> paths;
  for (const std::vector<TokenFile>* split : {&survey.train, &survey.test}) {
    for (const TokenFile& file : *split) paths.push_back(file.path);
  }
  std::ranges::sort(paths);
  const auto files = std::make_shared<const FileSet>(paths, world);
  TokenSplits all{join_files(survey.train, files), join_files(survey.test, files)};
  const bool holds_out = survey.test.empty();
  const std::string& first_file = (holds_out ? survey.train : survey.test)[0].path;
  if (holds_out && all.train.size() == 0) throw InputError(first_file + ": the file is empty");
  if (holds_out) all = hold_out(all.train, config.data.val_fraction);
  all.listing = {.files = files, .scored = DataSplit::val, .held_out = holds_out};
  if (all.test.size() < 2) {
    throw InputError(fmt::format("{}: scoring needs at least 2 tokens, and the test split has {}{}",
                                 holds_out ? config.data.path : first_file, all.test.size(),
                                 holds_out ? " when " + config.quote("data.val_fraction") : ""));
  }
  if (holds_out && use == Use::evaluation && names_a_test_split(fs::path(first_file).filename())) {
    all.listing.warnings.push_back(
        fmt::format("{}, so only the end of {} is scored; name its folder to score all of it",
                    config.quote("data.val_fraction"), config.data.path));
  }
  if (is_text_file(first_file) && config.model.init_from && config.model.vocab_size > kByteVocabulary) {
    all.listing.warnings.push_back(
        fmt::format("{} is read as bytes, although {}", config.data.path, config.quote("model.vocab_size")));
  }
  if (use == Use::training) require_a_batch(all.train, config);
  if (survey.vocabulary > 0) adopt_vocabulary(config, all.listing, survey.vocabulary, survey.vocabulary_origin);
  if (!config.model.vocab_size && survey.vocabulary == 0)
    adopt_vocabulary(config, all.listing, scan_vocabulary(all, world), "the largest token of " + config.data.path);
  if (use == Use::evaluation) all.train = {};
  return all;
}

}  // namespace

TokenSplits open_tokens(const Config& config, const DataRequest& request, const World& world) {
  return is_generated(config, world) ? generate(config, request.use) : open_files(config, request, world);
}

}  // namespace vit
