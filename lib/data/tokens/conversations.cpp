#include "lib/data/tokens/conversations.hpp"

#include <fmt/format.h>

#include <cmath>

#include "lib/base/error.hpp"
#include "lib/base/units.hpp"

namespace vit {
namespace {

using Conversations = std::vector<Conversation>;

Conversations list_in(const std::vector<TokenFile>& files) {
  Conversations all;
  Index start = 0;
  for (const TokenFile& file : files) {
    std::ranges::copy(file.list_conversations(start), std::back_inserter(all));
    start += file.tokens;
  }
  return all;
}

// Room for the longest, and for several short ones, but no more than all of them fill.
Index default_length(const Config& config, const std::array<const Conversations*, 2>& splits) {
  constexpr Index kLeast = 1024;
  Index longest = 1;
  Index all = 0;
  for (const Conversations* split : splits) {
    for (const Conversation& one : *split) {
      longest = std::max(longest, one.positions());
      all += one.positions();
    }
  }
  return std::min(config.model.max_position_embeddings, round_up(std::max(longest, std::min(all, kLeast)), 128));
}

// Returns how many were too long.
Index fit_into(Conversations& conversations, const TokenStream& stream, const Config& config) {
  const Index length = config.sequence_length();
  const auto is_long = [&](const Conversation& one) { return one.positions() > length; };
  const Index count = std::ranges::count_if(conversations, is_long);
  if (count > 0 && config.data.long_conversations == LongConversations::refuse) {
    throw InputError(fmt::format(
        "{}: {} of {} too long for a sample, since {}. The longest needs {} positions. Raise that key, or set "
        "data.long_conversations to skip or cut",
        config.data.path, format_count(count),
        counted(std::ssize(conversations), "conversation is", "conversations are"),
        config.quote(length < config.model.max_position_embeddings ? "data.sequence_length"
                                                                   : "model.max_position_embeddings"),
        format_count(std::ranges::max(conversations, {}, &Conversation::tokens).positions())));
  }
  for (Conversation& one : conversations) {
    if (!is_long(one)) continue;
    one.tokens = length + 1;
    one.targets =
        config.data.long_conversations == LongConversations::cut ? std::ranges::count(marks_of(stream, one), 1) : 0;
  }
  std::erase_if(conversations, [](const Conversation& one) { return one.targets == 0; });
  return count;
}

std::string in_words(const PackedSamples& samples, const char* split, Index length) {
  return fmt::format("{} {} with {}, in {} that {} {:.1f}% full", format_count(std::ssize(samples.conversations())),
                     split, counted(samples.targets(), "target"), counted(samples.size(), "sample"),
                     samples.size() == 1 ? "is" : "are",
                     100 * static_cast<double>(samples.positions()) / static_cast<double>(samples.size() * length));
}

}  // namespace

// The first token has nothing before it, and so is never a target.
std::vector<Index> marks_of(const TokenStream& stream, const Conversation& conversation) {
  std::vector<Index> marks(conversation.positions());
  stream.source->read(conversation.first + 1, marks, Field::mark);
  return marks;
}

void pack_conversations(TokenSplits& data, const Survey& survey, const Config& given, const DataRequest& request) {
  const bool trains = request.phase == Phase::training;
  Conversations train = list_in(survey.files_of(DataSplit::train));
  Conversations test = list_in(survey.files_of(survey.scored));
  if (test.empty()) {
    const auto held = std::max<Index>(1, std::llround(static_cast<double>(train.size()) * given.data.val_fraction));
    test.assign(train.end() - held, train.end());
    train.resize(train.size() - held);
    data.test = data.train;
    data.listing.held_out = true;
  }
  if (!trains) train.clear();

  if (given.data.isolate_documents == false)
    throw InputError(given.quote("data.isolate_documents") + ", but conversations are always isolated");
  const auto settle = [&](const char* key, const std::string& value) {
    data.listing.sizes.push_back({key, "for the conversations of " + given.data.path, Setting::Form::scalar, {value}});
  };
  settle("data.isolate_documents", "true");
  if (!given.given.contains("data.drop_last")) settle("data.drop_last", "false");
  if (!given.data.sequence_length || (!trains && !request.is_own && !given.given.contains("data.sequence_length")))
    settle("data.sequence_length", std::to_string(default_length(given, {&train, &test})));
  const Config config = with_settings(given, data.listing.sizes);
  const Index length = config.sequence_length();

  const Index too_long = fit_into(train, data.train, config) + fit_into(test, data.test, config);
  if (test.empty() || (trains && train.empty())) {
    throw InputError(fmt::format(
        "{}: no conversation is left to {}{}", config.data.path, test.empty() ? "score" : "train on",
        too_long > 0 ? ", since " + config.quote("data.sequence_length") : ", since one is held out for validation"));
  }
  data.train_samples = std::make_shared<const PackedSamples>(std::move(train), length);
  data.test_samples = std::make_shared<const PackedSamples>(std::move(test), length);
  if (trains && config.data.drop_last && data.train_samples->size() < config.train.batch_size) {
    throw InputError(fmt::format("{}, but {} fills only {}; lower it, or set data.drop_last to false",
                                 config.quote("train.batch_size"), config.data.path,
                                 counted(data.train_samples->size(), "sample")));
  }
  if (!trains && data.test_samples->size() < config.train.batch_size)
    settle("train.batch_size", std::to_string(data.test_samples->size()));

  std::string& summary = data.listing.summary;
  if (trains) summary = in_words(*data.train_samples, "training conversations", length) + "; ";
  summary += in_words(*data.test_samples,
                      survey.scored == DataSplit::val ? "validation conversations" : "test conversations", length);
  if (too_long > 0)
    summary += fmt::format("; {} too long, and {}", counted(too_long, "is", "are"),
                           config.data.long_conversations == LongConversations::cut ? "cut" : "skipped");
}

}  // namespace vit
