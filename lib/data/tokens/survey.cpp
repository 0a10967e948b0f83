#include "lib/data/tokens/survey.hpp"

#include <fmt/format.h>

#include <filesystem>

#include "lib/base/units.hpp"
#include "lib/comm/values.hpp"
#include "lib/data/tokens/folder.hpp"
#include "lib/data/tokens/tokenizer.hpp"

namespace vit {
namespace {

namespace fs = std::filesystem;

// ---- The splits

// If no file has the split that is scored, the end of the training files is held out for it.
void assign_splits(const Corpus& corpus, const Config& config, const DataRequest& request, Survey& survey) {
  const bool is_new_to_model = request.phase == Phase::evaluation && !request.is_own;
  const bool heeds_names = is_new_to_model || fs::is_directory(config.data.path);
  std::set<DataSplit> named;
  for (const auto& [path, split] : corpus.files) {
    survey.splits.push_back(heeds_names ? split.value_or(DataSplit::train) : DataSplit::train);
    if (heeds_names && split) named.insert(*split);
  }
  const bool is_asked = config.data.eval_split && (!is_new_to_model || config.given.contains("data.eval_split"));
  const bool has_test_alone = named.contains(DataSplit::test) && !named.contains(DataSplit::val);
  survey.scored =
      (is_asked ? config.data.eval_split == DataSplit::test : has_test_alone) ? DataSplit::test : DataSplit::val;

  const bool can_train = std::ranges::count(survey.splits, DataSplit::train) > 0;
  if (request.phase == Phase::training && !can_train) {
    throw InputError(fmt::format("{}: there is no file to train on, since every name says val or test, as {} does",
                                 config.data.path, corpus.files.begin()->first));
  }
  if (named.contains(survey.scored)) return;
  if (is_new_to_model && (!is_asked || named.empty())) {
    if (!is_asked) survey.scored = DataSplit::test;
    std::ranges::fill(survey.splits, survey.scored);
  } else if (survey.scored == DataSplit::test || !can_train) {
    throw InputError(
        fmt::format("{}, but {} has no file of that split", config.quote("data.eval_split"), config.data.path));
  }
}

// ---- The tokenizer

Tokenizer tokenizer_of_text(const Config& config, const DataRequest& request, const Tokenizer& of_model) {
  if (config.data.tokenizer) {
    throw InputError(
        fmt::format("{}, but {} is text, and the trainer runs no tokenizer. Make its tokens with tokenize_text.py",
                    config.quote("data.tokenizer"), config.data.path));
  }
  if (of_model.gives_bytes()) return of_model;
  if (of_model.exists()) {
    throw InputError(
        fmt::format("{0}: text is read as bytes, but the model has a tokenizer of its own. Make its tokens with "
                    "tokenize_text.py --tokenizer {1}",
                    config.data.path, request.model.folder));
  }
  if (!request.model.folder.empty() && !request.is_own && config.model.vocab_size != kByteVocabulary) {
    throw InputError(fmt::format(
        "{}: text is read as bytes, but {}. Make its tokens with tokenize_text.py and the model's tokenizer",
        config.data.path, config.quote("model.vocab_size")));
  }
  return Tokenizer::of_bytes();
}

std::optional<Index> last_token_of(const TokenFile& file) {
  Index token = 0;
  if (file.tokens == 0) return std::nullopt;
  file.read(File::open(file.path), file.tokens - 1, {&token, 1});
  return token;
}

// The one that `data.tokenizer` names, and those beside the files, must agree. A run has a copy of the first.
Tokenizer tokenizer_of_tokens(const Corpus& corpus, const Config& config, const DataRequest& request,
                              const TokenFile& first) {
  Tokenizer found = request.is_own ? Tokenizer() : Tokenizer::named_by(config);
  for (const std::string& folder : corpus.folders) found = found.joined_with(Tokenizer::read(folder));
  found.pin(last_token_of(first));
  return found;
}

// A resumed run keeps its copy, so `data.tokenizer` may be gone, but may not name another.
void require_tokenizer_of_run(const Config& config, const Tokenizer& of_run) {
  if (!config.data.tokenizer || (of_run.exists() && !stamp_of(*config.data.tokenizer))) return;
  const Tokenizer joined = Tokenizer::named_by(config).joined_with(of_run);
  if (of_run.exists() && joined.size() == of_run.size() &&
      joined.special_token("eos_token") == of_run.special_token("eos_token"))
    return;
  throw InputError(fmt::format(
      "{}, but the run in {} began with {}. Resume without that key, and then give it to `vit_train export`",
      config.quote("data.tokenizer"), config.output.dir, of_run.exists() ? "another" : "none"));
}

// Data without a tokenizer can still give away that its numbers are not the model's.
void require_plausible(const Corpus& corpus, const Survey& survey, const Tokenizer& tokenizer, Index vocabulary) {
  constexpr Index kLargestPickle = Index{1} << 28U;
  for (const std::string& folder : corpus.folders) {
    const std::string path = fs::path(folder) / "meta.pkl";
    const std::string meta = stamp_of(path) ? read_text(path, kLargestPickle) : "";
    const bool has_other_tokens = tokenizer.exists() || vocabulary > std::ssize(meta);  // than the file can list
    if (meta.find("stoi") == std::string::npos || !has_other_tokens) continue;
    throw InputError(path +
                     " says that the tokens are characters, which the model numbers otherwise. Make the data again "
                     "with tokenize_text.py, or set data.tokenizer if a tokenizer did make it");
  }
  for (const TokenFile& file : survey.files) {
    if (file.width > 2 || tokenizer.size() <= 65536) continue;
    throw InputError(fmt::format(
        "{}: its tokens have {} bits, too few for the {} of {}. Make the data again with tokenize_text.py, or "
        "set data.tokenizer if that tokenizer did make it",
        file.path, 8 * file.width, counted(tokenizer.size(), "token"), tokenizer.origin()));
  }
}

Survey look_at_files(const Config& config, const DataRequest& request) {
  const std::string& path = config.data.path;
  if (std::error_code error; !fs::exists(path, error) && !error && !stamp_of(path + ".bin")) {
    throw InputError(
        fmt::format("{}, which does not exist. Name token files or a .txt file, or try the trainer with --set "
                    "data.source=generated",
                    config.quote("data.path")));
  }
  const Corpus corpus = find_corpus(path);
  Survey survey;
  assign_splits(corpus, config, request, survey);
  for (const auto& file : corpus.files) survey.files.push_back(inspect_token_file(file.first, config.data.token_bits));

  for (const TokenFile& file : survey.files) {
    if ((file.conversations > 0) == (survey.files[0].conversations > 0)) continue;
    throw InputError(
        fmt::format("only one of {} and {} holds conversations, and a run takes either those or plain text",
                    survey.files[0].path, file.path));
  }
  const Tokenizer of_model = request.model.folder.empty() ? Tokenizer() : Tokenizer::read(request.model.folder);
  const Tokenizer of_data = corpus.is_text ? tokenizer_of_text(config, request, of_model)
                                           : tokenizer_of_tokens(corpus, config, request, survey.files[0]);
  if (!of_data.exists() && !request.model.folder.empty() && !request.is_own)
    require_plausible(corpus, survey, of_model, config.model.vocab_size.value_or(0));
  if (request.is_own && request.phase == Phase::training && !request.model.folder.empty())
    require_tokenizer_of_run(config, of_model);
  const Tokenizer joined = of_data.joined_with(of_model);
  survey.tokenizer = joined.files();
  survey.end_token = joined.special_token("eos_token").value_or(-1);

  // The model's tables grow for tokens that were added to its tokenizer.
  survey.vocabulary_origin = corpus.is_text ? "the bytes of " + path : "the tokenizer of " + of_data.origin();
  const bool lacks_rows = request.phase == Phase::training && !request.is_own && !corpus.is_text &&
                          config.model.vocab_size && of_data.size() > *config.model.vocab_size;
  if (lacks_rows && (config.given.contains("model.vocab_size") || of_model.size() == 0)) {
    throw InputError(fmt::format("{}, but must be at least {} for {}", config.quote("model.vocab_size"), of_data.size(),
                                 survey.vocabulary_origin));
  }
  if (!config.model.vocab_size || lacks_rows) survey.vocabulary = of_data.size();
  return survey;
}

}  // namespace

std::vector<TokenFile> Survey::files_of(DataSplit split) const {
  std::vector<TokenFile> some;
  for (std::size_t i = 0; i < files.size(); ++i) {
    if (splits[i] == split) some.push_back(files[i]);
  }
  return some;
}

NLOHMANN_DEFINE_TYPE_NON_INTRUSIVE(TokenFile, path, offset, tokens, width, is_signed, sequences, conversations)
NLOHMANN_DEFINE_TYPE_NON_INTRUSIVE(Survey, files, splits, scored, vocabulary, vocabulary_origin, end_token)

Survey survey_corpus(const Config& config, const DataRequest& request, const World& world) {
  Survey own;
  Survey survey = made_on_rank_0(world, [&] { return own = look_at_files(config, request); });
  survey.tokenizer = std::move(own.tokenizer);
  return survey;
}

}  // namespace vit
