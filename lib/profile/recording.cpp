#include "lib/profile/recording.hpp"

#include <fmt/format.h>

#include <map>

#include "lib/base/table.hpp"
#include "lib/base/units.hpp"
#include "lib/comm/values.hpp"

namespace vit {
namespace {

struct Sum {
  double calls = 0;
  double seconds = 0;
  double flops = 0;
  double bytes = 0;
  std::map<std::size_t, double> by_rank;  // seconds

  void add(std::size_t rank, const Span& span) {
    calls += span.is_call ? 1 : 0;
    seconds += span.seconds;
    flops += span.flops;
    bytes += span.bytes;
    by_rank[rank] += span.seconds;
  }

  double longest() const {
    double most = 0;
    for (const auto& [rank, own] : by_rank) most = std::max(most, own);
    return most;
  }
};

}  // namespace

NLOHMANN_DEFINE_TYPE_NON_INTRUSIVE(Span, kind, name, start, seconds, flops, bytes, is_call)

Recording collect(const World& world, const std::vector<Span>& own) {
  return joined_on_rank_0(world, [&] { return Recording{own}; });
}

std::string profile_table(const Recording& recording) {
  using enum Span::Kind;
  std::map<std::pair<Span::Kind, std::string>, Sum> by_name;
  std::map<Span::Kind, Sum> by_kind;
  for (std::size_t rank = 0; rank < recording.size(); ++rank) {
    for (const Span& span : recording[rank]) {
      by_kind[span.kind].add(rank, span);
      if (span.kind != step) by_name[{span.kind, span.name}].add(rank, span);
    }
  }
  const Sum& steps = by_kind[step];  // on all ranks
  const double each_rank = steps.calls / static_cast<double>(recording.size());
  const auto share = [&](double seconds) { return fmt::format("{:.1f}%", 100 * seconds / steps.seconds); };

  std::vector<std::pair<std::pair<Span::Kind, std::string>, Sum>> rows(by_name.begin(), by_name.end());
  std::sort(rows.begin(), rows.end(), [](const auto& a, const auto& b) { return a.second.seconds > b.second.seconds; });
  Table table({"in a step, on the mean rank", "calls", "ms", "share", "most ms", "GFLOP/s", "GB/s", "sent"});
  for (const auto& [key, sum] : rows) {
    const bool computes = key.first == operation;
    const auto rate = [&, seconds = sum.seconds](double amount) {
      return computes && amount > 0 ? fmt::format("{:.1f}", amount / seconds / 1e9) : "";
    };
    table.add({key.second, fmt::format("{:.4g}", sum.calls / steps.calls),
               fmt::format("{:.2f}", 1e3 * sum.seconds / steps.calls), share(sum.seconds),
               fmt::format("{:.2f}", 1e3 * sum.longest() / each_rank), rate(sum.flops), rate(sum.bytes),
               computes ? "" : format_bytes(static_cast<Index>(sum.bytes / steps.calls))});
  }
  const double rest = steps.seconds - by_kind[operation].seconds - by_kind[traffic].seconds - by_kind[pipeline].seconds;
  return fmt::format(
      "{}\nA step takes {:.2f} ms, over {}: {} computing, {} waiting for traffic, {} idle in the pipeline, {} the "
      "rest.\n"
      "It achieves {:.1f} GFLOP/s over {}.",
      table.text(), 1e3 * steps.seconds / steps.calls, counted(static_cast<Index>(each_rank), "step"),
      share(by_kind[operation].seconds), share(by_kind[traffic].seconds), share(by_kind[pipeline].seconds), share(rest),
      by_kind[operation].flops / steps.longest() / 1e9, counted(std::ssize(recording), "rank"));
}

// Names are our own words, so they need no escaping.
std::string profile_trace(const Recording& recording) {
  constexpr std::array kKinds{"step", "operation", "traffic", "pipeline"};
  std::string text = R"({"displayTimeUnit":"ms","traceEvents":[)";
  for (std::size_t rank = 0; rank < recording.size(); ++rank) {
    text += rank > 0 ? ",\n" : "\n";
    text += fmt::format(R"({{"ph":"M","name":"process_name","pid":{},"args":{{"name":"rank {}"}}}})", rank + 1, rank);
    for (const Span& span : recording[rank]) {
      text +=
          ",\n" +
          fmt::format(
              R"({{"ph":"X","name":"{}","cat":"{}","pid":{},"tid":{},"ts":{:.3f},"dur":{:.3f},"args":{{"flops":{},"bytes":{}}}}})",
              span.name, kKinds.at(static_cast<std::size_t>(span.kind)), rank + 1, rank + 1, 1e6 * span.start,
              1e6 * span.seconds, span.flops, span.bytes);
    }
  }
  return text + "\n]}\n";
}

}  // namespace vit
