#include "lib/report/diagrams.hpp"

#include <cmath>
#include <set>
#include <span>

#include "lib/base/units.hpp"
#include "lib/pipeline/timeline.hpp"
#include "lib/report/charts.hpp"

namespace vit::report {
namespace {

constexpr std::size_t kListLength = 10;

double ratio(Index part, Index whole) { return static_cast<double>(part) / static_cast<double>(whole); }

// The two fastest axes make a table of ranks, and each slower one a row of boxes around what is inside it.
class MeshPicture {
 public:
  explicit MeshPicture(const Cluster& cluster) : cluster_(cluster) {
    for (const Rank& rank : cluster.ranks) hosts_.emplace(rank.host, hosts_.size());
    const auto cells = [&] {
      Index product = 1;
      for (const auto& axis : cluster.axes) product *= std::min(axis.second, shown_);
      return product;
    };
    while (shown_ > 1 && cells() > kMostCells) --shown_;
  }

  Html draw() const {
    return html(R"(<div class="mesh">{}</div><p class="note">On {}{}: <bdi>{}</bdi></p>)", boxes(cluster_.axes, 0),
                counted(std::ssize(hosts_), "host"), hosts_.size() > 1 ? ", told apart by colour" : "",
                cluster_.device);
  }

 private:
  using MeshAxis = std::pair<std::string, Index>;
  static constexpr Index kMostCells = 64;

  Index shown(const MeshAxis& axis) const { return std::min(axis.second, shown_); }
  std::string rest(const MeshAxis& axis) const { return fmt::format("+{}", format_count(axis.second - shown_)); }

  // `outer` numbers the part of the mesh that the slower axes have picked.
  Html boxes(std::span<const MeshAxis> axes, Index outer) const {
    const MeshAxis none{"", 1};
    if (axes.size() <= 2)
      return table(axes.size() == 2 ? axes.front() : none, axes.empty() ? none : axes.back(), outer);
    Html all;
    for (Index i = 0; i < shown(axes[0]); ++i) {
      all += html("<fieldset><legend>{} {}</legend>{}</fieldset>", axes[0].first, i,
                  boxes(axes.subspan(1), outer * axes[0].second + i));
    }
    if (axes[0].second > shown_) all += html("<span>{} {}</span>", axes[0].first, rest(axes[0]));
    return all;
  }

  Html table(const MeshAxis& down, const MeshAxis& across, Index outer) const {
    Html rows;
    if (across.second > 1) rows += html(R"(<tr><th><th colspan="{}">{} →)", shown(across), across.first);
    for (Index row = 0; row < shown(down); ++row) {
      rows += html("<tr>");
      if (row == 0)
        rows += html(R"(<th class="down" rowspan="{}">{})", shown(down), down.second > 1 ? down.first + " →" : "");
      for (Index column = 0; column < shown(across); ++column) {
        const Index rank = (outer * down.second + row) * across.second + column;
        const std::size_t host = hosts_.at(cluster_.ranks[rank].host);
        rows += html(R"(<td class="{}" title="host {}">{})", colour(host), host, rank);
      }
      if (across.second > shown_) rows += html("<th>{}", row == 0 ? rest(across) : "");
    }
    if (down.second > shown_) rows += html("<tr><th><th>{}", rest(down));
    return html("<table>{}</table>", rows);
  }

  const Cluster& cluster_;
  std::map<Index, std::size_t> hosts_;
  Index shown_ = 8;  // the most coordinates of an axis
};

std::vector<Index> images_per_class(const Confusion& confusion) {
  std::vector<Index> images(confusion.labels.size());
  for (const Confusion::Cell& cell : confusion.cells) images[cell.truth] += cell.count;
  return images;
}

std::string shortened(const std::string& label) {
  constexpr Index kMostLetters = 13;
  Index letters = 0;
  for (std::size_t at = 0; at < label.size(); ++at) {
    const bool continues_a_letter = (static_cast<unsigned char>(label[at]) & 0xC0U) == 0x80U;
    if (!continues_a_letter && ++letters > kMostLetters) return label.substr(0, at) + "…";
  }
  return label;
}

}  // namespace

Html draw_mesh(const Cluster& cluster) { return MeshPicture(cluster).draw(); }

Html draw_memory(const Cluster& cluster) {
  BarChart chart{{"parameters", "gradients", "optimizer", "activations", "buffers"}, "peak resident on the host"};
  for (const Rank& rank : cluster.ranks)
    chart.bars.push_back({{rank.memory.begin(), rank.memory.end()}, rank.resident});
  return draw(chart);
}

Html draw_traffic(const Cluster& cluster) {
  std::set<std::string> groups;
  for (const Rank& rank : cluster.ranks) {
    for (const auto& sent : rank.sent) groups.insert(sent.first);
  }
  if (groups.empty()) return html(R"(<p class="note">Nothing is sent.</p>)");
  BarChart chart{{groups.begin(), groups.end()}};
  for (const Rank& rank : cluster.ranks) {
    Bar& bar = chart.bars.emplace_back();
    for (const std::string& group : groups) bar.parts.push_back(rank.sent.contains(group) ? rank.sent.at(group) : 0);
  }
  return draw(chart);
}

Html draw_timeline(const Cluster& cluster) {
  constexpr Index kMostPasses = 1 << 15;
  constexpr double kLeft = 56;
  constexpr double kWidth = 1240;
  constexpr std::array kKinds{"forward", "backward", "backward for the input", "backward for the weights"};
  const PipelineShape& shape = cluster.pipeline;
  if (Index{shape.stages} * shape.chunks * shape.microbatches > kMostPasses)
    return html(R"(<p class="note">This schedule has too many tasks to draw. <code>describe</code> outlines it.</p>)");

  const Timeline timeline(training_schedule(cluster.schedule, shape));
  const double unit = (kWidth - kLeft) / static_cast<double>(timeline.length);
  const double row = std::min(24.0, 400.0 / shape.stages);
  const double gap = unit > 4 ? 1 : 0;
  Html svg;
  std::set<std::size_t> kinds;
  for (int stage = 0; stage < shape.stages; ++stage) {
    const double top = row * stage;
    if (stage % static_cast<int>(std::ceil(12 / row)) == 0)
      svg += html(R"(<text x="0" y="{:.1f}">stage {}</text>)", top + std::max(row / 2, 6.0), stage);
    std::map<std::pair<std::size_t, bool>, std::string> outlines;  // by kind, and whether the chunk is odd
    Html numbers;
    for (const auto& [task, time] : timeline.stages[stage]) {
      const double left = kLeft + unit * static_cast<double>(time.begin);
      const double width = unit * static_cast<double>(time.size()) - gap;
      outlines[{static_cast<std::size_t>(task.kind), task.chunk % 2 == 1}] +=
          fmt::format("M{:.2f} {:.1f}h{:.2f}", left, top + row / 2, width);
      if (unit >= 14 && row >= 12) {
        numbers += html(R"(<text class="middle light" x="{:.1f}" y="{:.1f}">{}</text>)", left + width / 2,
                        top + row / 2, task.microbatch);
      }
    }
    for (const auto& [look, outline] : outlines) {
      kinds.insert(look.first);
      svg += html(R"(<path class="task {}" stroke-width="{:.2f}" opacity="{}" d="{}"/>)", colour(look.first),
                  0.88 * row, look.second ? 0.6 : 1.0, outline);
    }
    svg += numbers;
  }
  Html legend;
  for (const std::size_t kind : kinds) legend += swatch(colour(kind), kKinds.at(kind));
  return html(R"(<svg viewBox="0 0 {} {:.1f}">{}</svg><p class="note">{}{} with {}{}: {:.1f}% idle if chunks are )"
              "equal and a backward takes two forwards. This is the schedule, not a measurement.</p>",
              kWidth, row * shape.stages, svg, legend, cluster.schedule_name,
              counted(shape.microbatches, "microbatch", "microbatches"), shape.chunks > 1 ? ", odd chunks paler" : "",
              100 * timeline.idle_share());
}

// A cell's shade is the square root of its share of the row, so that rare mistakes show.
Html draw_confusion(const Confusion& confusion) {
  constexpr Index kMostRows = 100;
  constexpr double kMargin = 92;
  constexpr double kSide = 300;
  const Index classes = std::ssize(confusion.labels);
  const Index each = ceil_div(classes, kMostRows);
  const Index rows = ceil_div(classes, each);
  const double pitch = kSide / static_cast<double>(rows);
  const auto at = [&](Index row) { return pitch * static_cast<double>(row); };
  const auto name = [&](Index row) {
    if (each == 1) return confusion.labels[row];
    return fmt::format("classes {}-{}", row * each, std::min(classes, (row + 1) * each) - 1);
  };

  std::map<std::pair<Index, Index>, Index> counts;
  std::vector<Index> images(rows);
  for (const auto& [truth, predicted, count] : confusion.cells) {
    counts[{truth / each, predicted / each}] += count;
    images[truth / each] += count;
  }
  Html svg = html(R"(<rect class="grid" x="{0}" width="{1}" height="{1}"/>)", kMargin, kSide);
  for (const auto& [cell, count] : counts) {
    const double shade = std::sqrt(ratio(count, images[cell.first]));
    svg += html(R"(<rect class="c0" x="{0:.1f}" y="{1:.1f}" width="{2:.1f}" height="{2:.1f}" opacity="{3:.2f}">)"
                "<title>{4} taken for {5}: {6}</title></rect>",
                kMargin + at(cell.second), at(cell.first), pitch, shade, name(cell.first), name(cell.second), count);
    if (pitch >= 6.0 * static_cast<double>(fmt::formatted_size("{}", count)) + 4 && pitch >= 20) {
      svg += html(R"(<text class="middle {}" x="{:.1f}" y="{:.1f}">{}</text>)", shade > 0.65 ? "light" : "dark",
                  kMargin + at(cell.second) + pitch / 2, at(cell.first) + pitch / 2, count);
    }
  }
  const bool named = pitch >= 11;
  for (Index row = 0; row < rows; row += named ? 1 : 10) {
    const std::string label = named ? shortened(name(row)) : std::to_string(row * each);
    svg += html(R"~(<text class="end" x="{0}" y="{1:.1f}">{2}</text>)~"
                R"~(<text class="end" transform="translate({3:.1f} {4}) rotate(-50)">{2}</text>)~",
                kMargin - 5, at(row) + pitch / 2, label, kMargin + at(row) + pitch / 2, kSide + 7);
  }
  return html(
      R"(<svg viewBox="0 -6 400 {}">{}</svg><p class="note">Rows are true classes, and columns predicted.{}</p>)",
      kSide + (named ? 80 : 44), svg, each > 1 ? fmt::format(" Each holds {} classes.", each) : "");
}

Html list_weakest_classes(const Confusion& confusion) {
  const std::vector<Index> images = images_per_class(confusion);
  std::vector<Index> correct(images.size());
  for (const auto& [truth, predicted, count] : confusion.cells) correct[truth] += truth == predicted ? count : 0;
  std::set<std::pair<double, std::size_t>> weakest;
  for (std::size_t label = 0; label < images.size(); ++label) {
    if (images[label] > 0) weakest.emplace(ratio(correct[label], images[label]), label);
    if (weakest.size() > kListLength) weakest.erase(std::prev(weakest.end()));
  }
  Html rows;
  for (const auto& [accuracy, label] : weakest) {
    rows += html(R"(<tr><td>{}<td class="number">{}<td class="number">{:.1f}%)", confusion.labels[label],
                 format_count(images[label]), 100 * accuracy);
  }
  return html(R"(<table><tr><th>class<th class="number">images<th class="number">accuracy{}</table>)", rows);
}

Html list_commonest_mistakes(const Confusion& confusion) {
  std::set<std::array<Index, 3>> commonest;
  for (const auto& [truth, predicted, count] : confusion.cells) {
    if (truth != predicted) commonest.insert({-count, truth, predicted});
    if (commonest.size() > kListLength) commonest.erase(std::prev(commonest.end()));
  }
  Html rows;
  for (const auto& [negated, truth, predicted] : commonest) {
    rows += html(R"(<tr><td>{}<td>{}<td class="number">{})", confusion.labels[truth], confusion.labels[predicted],
                 format_count(-negated));
  }
  return html(R"(<table><tr><th>class<th>taken for<th class="number">images{}</table>)", rows);
}

}  // namespace vit::report
