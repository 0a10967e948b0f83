#include "lib/data/tokens/splits.hpp"

#include <fmt/format.h>

#include "lib/base/units.hpp"
#include "lib/data/tokens/batches.hpp"
#include "lib/data/tokens/conversations.hpp"
#include "lib/data/tokens/scan.hpp"
#include "lib/data/tokens/survey.hpp"
#include "lib/data/tokens/tokenizer.hpp"
#include "lib/platform/cores.hpp"

namespace vit {
namespace {

constexpr Index kGeneratedTestSamples = 50;

void settle(Listing& listing, const char* key, Index size, const std::string& origin) {
  listing.sizes.push_back({key, origin, Setting::Form::scalar, {std::to_string(size)}});
}

TokenSplits generate(const Config& config) {
  const Index test = kGeneratedTestSamples * config.sequence_length() + 1;
  const Index train = generated_samples(config) * config.sequence_length() + 1;
  const TokenStream all = generate_tokens(config.model.vocab_size.value_or(kByteVocabulary), test + train);
  TokenSplits data{all.part({test, all.size()}), all.part({0, test})};
  data.listing.scored = config.data.eval_split.value_or(DataSplit::test);
  if (!config.model.vocab_size) settle(data.listing, "model.vocab_size", kByteVocabulary, "the generated tokens");
  return data;
}

std::shared_ptr<const FileSet> list(const std::vector<TokenFile>& files, const World& world) {
  std::vector<std::string> paths(files.size());
  std::ranges::transform(files, paths.begin(), &TokenFile::path);
  return std::make_shared<const FileSet>(std::move(paths), world);
}

void hold_out(TokenSplits& data, double fraction) {
  constexpr double kSlack = 1e-6;  // 1 - 0.9 is a little less than a tenth
  const auto kept = static_cast<Index>(static_cast<double>(data.train.size()) * (1 - fraction) + kSlack);
  data.test = data.train.part({kept, data.train.size()});
  data.train = data.train.part({0, kept});
  data.listing.held_out = true;
}

void require_enough(const TokenSplits& data, const Config& config, Phase phase) {
  const std::string& path = config.data.path;
  if (data.test.size() < 2) {
    throw InputError(fmt::format("{}: scoring needs at least 2 tokens, and has {}{}", path, data.test.size(),
                                 data.listing.held_out ? " when " + config.quote("data.val_fraction") : ""));
  }
  if (phase == Phase::evaluation) return;
  const Index samples = count_windows(data.train.size(), config.sequence_length(), Phase::training);
  const std::string length =
      config.quote(config.data.sequence_length ? "data.sequence_length" : "model.max_position_embeddings");
  if (samples == 0) {
    throw InputError(fmt::format("{}: there are only {} to train on, and a sample needs {}, since {}", path,
                                 counted(data.train.size(), "token"), format_count(config.sequence_length() + 1),
                                 length));
  }
  if (samples >= config.train.batch_size || !config.data.drop_last) return;
  throw InputError(fmt::format("{}, but {} has only {} when {}; lower it, or set data.drop_last to false",
                               config.quote("train.batch_size"), path, counted(samples, "training sample"), length));
}

// A run's own data was checked at its start, and an evaluation need not read the splits that it does not score.
void check_content(const Survey& survey, const Config& config, const DataRequest& request, const World& world,
                   Listing& listing) {
  const Config sized = with_listing(config, listing);
  const std::optional<Index> size = sized.model.vocab_size;
  if (request.is_own && size) return;
  const bool reads_all = request.phase == Phase::training || listing.held_out || !size;
  const std::vector<TokenFile> files = reads_all ? survey.files : survey.files_of(survey.scored);
  const Vocabulary allowed{
      size.value_or(kLargestVocabulary),
      size ? sized.quote("model.vocab_size") : fmt::format("model.vocab_size can be at most {}", kLargestVocabulary)};
  const Index threads = config.data.threads.value_or(fair_threads(world.gather_on_host(own_cpus())));
  const auto set = files.size() == survey.files.size() ? listing.files : list(files, world);
  const Index largest = scan_tokens(files, *set, allowed, world, threads);
  if (!size) settle(listing, "model.vocab_size", largest + 1, "the largest token of " + config.data.path);
}

TokenSplits open_files(const Config& config, const DataRequest& request, const World& world) {
  Survey survey = survey_corpus(config, request, world);
  const auto files = list(survey.files, world);
  const std::vector<TokenFile> scored = survey.files_of(survey.scored);
  TokenSplits data{join_files(survey.files_of(DataSplit::train), files),
                   join_files(scored, files),
                   {.files = files, .scored = survey.scored, .tokenizer = std::move(survey.tokenizer)}};
  for (const TokenFile& file : scored) data.listing.scored_files.push_back(file.path);
  data.end_token = survey.end_token;
  if (survey.files[0].conversations > 0) {
    world.run_or_fail_on_all_ranks([&] { pack_conversations(data, survey, config, request); });
  } else {
    if (scored.empty()) hold_out(data, config.data.val_fraction);
    require_enough(data, config, request.phase);
    if (config.data.isolate_documents == true && data.end_token < 0)
      throw InputError(config.quote("data.isolate_documents") +
                       ", but the data has no tokenizer with an end token, which tells where a document ends");
  }
  if (survey.vocabulary > 0) settle(data.listing, "model.vocab_size", survey.vocabulary, survey.vocabulary_origin);
  check_content(survey, config, request, world, data.listing);

  std::vector<Index> words{data.listing.held_out ? 1 : 0};
  for (std::size_t i = 0; i < survey.files.size(); ++i)
    words.insert(words.end(), {static_cast<Index>(survey.splits[i]), survey.files[i].tokens, survey.files[i].width});
  data.listing.checksum = checksum(std::as_bytes(std::span(words)));
  if (request.phase == Phase::training && !request.is_own && world.rank() == 0 && data.listing.tokenizer.empty())
    data.listing.summary += "; the model will have no tokenizer, unless data.tokenizer names one";
  return data;
}

// A text that is shorter than a batch is not padded to fill it.
void fit_batch_to(TokenSplits& data, const Config& config) {
  const Index targets = data.test.size() - 1;
  const Index samples = ceil_div(targets, config.sequence_length());
  const std::string origin = "the length of " + config.data.path;
  if (targets < config.sequence_length()) settle(data.listing, "data.sequence_length", targets, origin);
  if (samples < config.train.batch_size) settle(data.listing, "train.batch_size", samples, origin);
}

}  // namespace

TokenSplits open_tokens(const Config& config, const DataRequest& request, const World& world) {
  TokenSplits data = is_generated(config, world) ? generate(config) : open_files(config, request, world);
  if (data.test_samples) return data;
  const char* scored = data.listing.scored == DataSplit::val ? "validation" : "test";
  std::string sizes = fmt::format("{} {} tokens", format_count(data.test.size()), scored);
  if (request.phase == Phase::training) sizes.insert(0, format_count(data.train.size()) + " training and ");
  data.listing.summary.insert(0, sizes);
  if (request.phase == Phase::evaluation) fit_batch_to(data, config);
  return data;
}

}  // namespace vit
