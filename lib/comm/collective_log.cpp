#include "lib/comm/collective_log.hpp"

#include <fmt/format.h>

#include <optional>
#include <sstream>

#include "lib/base/units.hpp"

namespace vit {
namespace {

// A hang is the whole process's. These are never destroyed, so that a collective log of any lifetime can sign off.
std::vector<const CollectiveLog*>& logs() {
  static auto* const all = new std::vector<const CollectiveLog*>;
  return *all;
}

Call awaited;

struct Counts {
  Index collectives = 0;
  Index messages = 0;
};

// An answer is a line that says what its rank waits for, and then "group collectives messages" for each group.
std::optional<Counts> counts_of(const std::map<int, std::string>& answers, int rank, const std::string& group) {
  if (!answers.contains(rank)) return std::nullopt;
  std::istringstream lines(answers.at(rank).substr(answers.at(rank).find('\n')));
  Counts counts;
  for (std::string name; lines >> name >> counts.collectives >> counts.messages;) {
    if (name == group) return counts;
  }
  return Counts{};
}

// Such as "ranks 0-3, 8".
std::string list_ranks(std::vector<int> ranks) {
  std::sort(ranks.begin(), ranks.end());
  std::string text = ranks.size() == 1 ? "rank " : "ranks ";
  for (std::size_t first = 0, last = 0; first < ranks.size(); first = ++last) {
    while (last + 1 < ranks.size() && ranks[last + 1] == ranks[last] + 1) ++last;
    text += fmt::format("{}{}", first > 0 ? ", " : "", ranks[first]);
    if (last > first) text += fmt::format("-{}", ranks[last]);
  }
  return text;
}

}  // namespace

CollectiveLog::CollectiveLog(std::string name, std::vector<int> ranks)
    : name_(std::move(name)), ranks_(std::move(ranks)), messages_(ranks_.size()) {
  logs().insert(logs().begin(), this);
}

CollectiveLog::~CollectiveLog() { std::erase(logs(), this); }

Awaiting::Awaiting(Call call) { awaited = call; }
Awaiting::~Awaiting() { awaited = {}; }

std::string CollectiveLog::describe(Index number) const {
  const char* kind = collectives_ - number < std::ssize(kinds_) ? kinds_[number % kinds_.size()] : "collective";
  return fmt::format("{} of group {} ({})",
                     number == 0 ? "an exchange of messages" : fmt::format("{} number {}", kind, format_count(number)),
                     name_, list_ranks(ranks_));
}

std::string CollectiveLog::answer(int asker) {
  std::string text = (awaited.log != nullptr ? awaited.log->describe(awaited.number) : "its device") + "\n";
  for (const CollectiveLog* log : logs()) {
    const auto member = std::find(log->ranks_.begin(), log->ranks_.end(), asker);
    if (member == log->ranks_.end()) continue;
    text += fmt::format("{} {} {}\n", log->name_, log->collectives_, log->messages_[member - log->ranks_.begin()]);
  }
  return text;
}

std::vector<int> CollectiveLog::missing(Index number, int rank, const std::map<int, std::string>& answers) const {
  std::vector<int> found;
  for (std::size_t member = 0; member < ranks_.size(); ++member) {
    const Counts theirs = counts_of(answers, ranks_[member], name_).value_or(Counts{});
    const bool behind = number > 0 ? theirs.collectives < number : theirs.messages < messages_[member];
    if (behind && ranks_[member] != rank) found.push_back(ranks_[member]);
  }
  return found;
}

// The first collective that an answering member has not issued, or else the latest.
Index CollectiveLog::first_unmatched(const std::map<int, std::string>& answers) const {
  Index number = collectives_;
  for (const int member : ranks_) {
    if (const auto theirs = counts_of(answers, member, name_)) number = std::min(number, theirs->collectives + 1);
  }
  return number;
}

std::string CollectiveLog::explain_hang(int rank, int ranks, const std::map<int, std::string>& answers) {
  // A host that waits for its device has issued a whole step's calls, and any of them may be the one.
  Call call = awaited;
  for (const CollectiveLog* log : logs()) {
    for (const Index number : {log->first_unmatched(answers), Index{0}}) {
      if (call.log == nullptr && !log->missing(number, rank, answers).empty()) call = {log, number};
    }
  }
  std::string text = "its device, though no rank is behind in any of its groups";
  if (call.log != nullptr) {
    const std::vector<int> absent = call.log->missing(call.number, rank, answers);
    text = call.log->describe(call.number) +
           (absent.empty() ? ", which all have joined" : ", which is missing " + list_ranks(absent));
    std::map<std::string, std::vector<int>> elsewhere;
    for (const int other : absent) {
      if (answers.contains(other))
        elsewhere[answers.at(other).substr(0, answers.at(other).find('\n'))].push_back(other);
    }
    for (const auto& [what, who] : elsewhere) text += fmt::format(". Waiting for {}: {}", what, list_ranks(who));
  }
  std::vector<int> silent;
  for (int other = 0; other < ranks; ++other) {
    if (other != rank && !answers.contains(other)) silent.push_back(other);
  }
  return silent.empty() ? text : text + ". Not answering, so stopped, stuck or still computing: " + list_ranks(silent);
}

}  // namespace vit
