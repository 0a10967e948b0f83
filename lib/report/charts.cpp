#include "lib/report/charts.hpp"

#include <cmath>
#include <numeric>

#include "lib/base/units.hpp"

namespace vit::report {
namespace {

constexpr double kWidth = 400;
constexpr double kHeight = 220;
constexpr double kLeft = 54;
constexpr double kRight = kWidth - 16;
constexpr double kTop = 8;
constexpr double kBottom = kHeight - 22;

struct Extent {
  double least = std::numeric_limits<double>::infinity();
  double most = -least;

  void take(double value) {
    least = std::min(least, value);
    most = std::max(most, value);
  }
};

// The multiple of the unit in which numbers up to `most` read best.
std::pair<double, const char*> multiple_for(Unit unit, double most) {
  std::vector<std::pair<double, const char*>> multiples{{1, ""}, {1e3, "k"}, {1e6, "M"}, {1e9, "G"}};
  if (unit == Unit::percent) multiples = {{1, "%"}};
  if (unit == Unit::seconds) multiples = {{1, " s"}, {60, " min"}, {3600, " h"}};
  if (unit == Unit::bytes) multiples = {{1, " B"}, {0x1p10, " KiB"}, {0x1p20, " MiB"}, {0x1p30, " GiB"}};
  while (multiples.size() > 1 && most < 3 * multiples.back().first) multiples.pop_back();
  return multiples.back();
}

// Maps values to pixels, and has up to six ticks at round numbers.
class Scale {
 public:
  Scale(Extent extent, Unit unit, double from, double to) : extent_(extent), from_(from), to_(to) {
    const double size = std::max(std::abs(extent.least), std::abs(extent.most));
    if (extent.most - extent.least <= 1e-4 * size + 1e-30) {
      const double room = size > 1e-30 ? size / 10 : 1;
      extent_ = {size > 1e-30 ? extent.least - room : 0, extent.most + room};
    }
    std::tie(multiple_, suffix_) = multiple_for(unit, size);
    const double rough = (extent_.most - extent_.least) / multiple_ / 5;
    const double power = std::pow(10, std::floor(std::log10(rough)));
    tick_ = multiple_ * power * (rough <= power ? 1 : rough <= 2 * power ? 2 : rough <= 5 * power ? 5 : 10);
  }

  void end_on_ticks() {
    extent_ = {std::floor(extent_.least / tick_ + kSlack) * tick_, std::ceil(extent_.most / tick_ - kSlack) * tick_};
  }

  double operator()(double value) const {
    return std::lerp(from_, to_, std::clamp((value - extent_.least) / (extent_.most - extent_.least), 0.0, 1.0));
  }

  std::vector<std::pair<double, std::string>> ticks() const {
    std::vector<std::pair<double, std::string>> ticks;
    const auto last = static_cast<Index>(std::floor(extent_.most / tick_ + kSlack));
    for (auto i = static_cast<Index>(std::ceil(extent_.least / tick_ - kSlack)); i <= last; ++i) {
      const double value = static_cast<double>(i) * tick_;
      ticks.emplace_back((*this)(value), i == 0 ? "0" : label(value / multiple_));
    }
    return ticks;
  }

 private:
  static constexpr double kSlack = 1e-6;  // of a tick, for rounding

  // All ticks have as many decimals, unless they need too many digits for the margin.
  std::string label(double number) const {
    const auto decimals = static_cast<int>(std::ceil(-std::log10(tick_ / multiple_) - kSlack));
    if (std::abs(decimals) > 5) return fmt::format("{:.5g}{}", number, suffix_);
    return fmt::format("{:.{}f}{}", number, std::max(decimals, 0), suffix_);
  }

  Extent extent_;
  double from_;
  double to_;
  double multiple_ = 1;
  const char* suffix_ = "";
  double tick_;
};

Scale upright_scale(Extent extent, Unit unit, Html& svg) {
  Scale scale(extent, unit, kBottom, kTop);
  scale.end_on_ticks();
  for (const auto& [y, label] : scale.ticks()) {
    svg += html(R"(<path class="grid" d="M{} {:.1f}H{}"/><text class="end" x="{}" y="{:.1f}">{}</text>)", kLeft, y,
                kRight, kLeft - 5, y, label);
  }
  return scale;
}

Html bottom_label(double x, const std::string& label) {
  return html(R"(<text class="middle" x="{:.1f}" y="{}">{}</text>)", x, kBottom + 13, label);
}

Html framed(const Html& svg) { return html(R"(<svg viewBox="0 0 {} {}">{}</svg>)", kWidth, kHeight, svg); }

// A line through the means, in a band from the least values to the most.
Html draw_curve(const Curve& curve, std::size_t index, std::size_t clock, const Scale& x, const Scale& y) {
  constexpr std::size_t kMostDots = 40;
  const std::vector<Series::Point>& points = curve.series->points();
  std::string line;
  std::string band;
  Html dots;
  for (const Series::Point& point : points) {
    const double across = x(point.at[clock]);
    line += fmt::format("{:.1f},{:.1f} ", across, y(point.value));
    if (points.front().count > 1)
      band = fmt::format("{0:.1f},{1:.1f} {2}{0:.1f},{3:.1f} ", across, y(point.most), band, y(point.least));
    if (points.size() <= kMostDots) {
      dots += html(R"(<circle cx="{:.1f}" cy="{:.1f}" r="2.4"><title>{}, step {}: {:.4g}</title></circle>)", across,
                   y(point.value), curve.name, point.at[0], point.value);
    }
  }
  constexpr std::array kDashes{"none", "6 3", "2 2"};  // once the colours have all been used
  return html(R"(<g class="curve {} run{}"><title>{}</title><polygon points="{}"/>)"
              R"(<polyline stroke-dasharray="{}" points="{}"/>{}</g>)",
              colour(index), index, curve.name, band, kDashes.at(index / 8 % kDashes.size()), line, dots);
}

Index height(const Bar& bar) { return std::accumulate(bar.parts.begin(), bar.parts.end(), Index{0}); }

}  // namespace

std::string colour(std::size_t index) { return fmt::format("c{}", index % 8); }

Html swatch(const std::string& colour_class, const std::string& label) {
  return html(R"(<span class="key"><i class="{}"></i><bdi>{}</bdi></span> )", colour_class, label);
}

// The scale fits the means, so that one spike does not flatten the rest.
Html draw(const LineChart& chart) {
  Extent across{0, 0};
  Extent up = chart.from_zero ? Extent{0, 0} : Extent{};
  bool any = false;
  for (const Curve& curve : chart.curves) {
    for (const Series::Point& point : curve.series->points()) {
      across.take(point.at[chart.clock]);
      up.take(point.value);
      any = true;
    }
  }
  if (!any) return framed(html(R"(<text class="middle" x="{}" y="{}">nothing yet</text>)", kWidth / 2, kHeight / 2));

  Html svg;
  if (chart.clock_unit == Unit::number) across.take(5);  // so that no tick is a fraction of a step
  across.most *= 1.005;                                  // the last mean lies a little before the run's end
  const Scale x(across, chart.clock_unit, kLeft, kRight);
  const Scale y = upright_scale(up, chart.unit, svg);
  for (const auto& [at, label] : x.ticks()) svg += bottom_label(at, label);
  for (std::size_t i = 0; i < chart.curves.size(); ++i) svg += draw_curve(chart.curves[i], i, chart.clock, x, y);
  return framed(svg);
}

Html draw(const BarChart& chart) {
  constexpr Index kMostBars = 64;
  constexpr Index kMostLabels = 8;
  const Index ranks = std::ssize(chart.bars);
  const Index each = ceil_div(ranks, kMostBars);
  const Index count = ceil_div(ranks, each);
  Extent up{0, 0};
  for (const Bar& bar : chart.bars) up.take(static_cast<double>(std::max(height(bar), bar.mark)));

  Html svg;
  const Scale scale = upright_scale(up, Unit::bytes, svg);
  const auto y = [&](Index bytes) { return scale(static_cast<double>(bytes)); };
  const double pitch = (kRight - kLeft) / static_cast<double>(count);
  const double width = std::min(0.8 * pitch, 56.0);
  for (Index i = 0; i < count; ++i) {
    const auto first = chart.bars.begin() + i * each;
    const auto bar = std::ranges::max_element(first, first + std::min(each, ranks - i * each), {}, height);
    const Index rank = bar - chart.bars.begin();
    const double middle = kLeft + (static_cast<double>(i) + 0.5) * pitch;
    Index below = 0;
    for (std::size_t part = 0; part < bar->parts.size(); below += bar->parts[part++]) {
      const Index bytes = bar->parts[part];
      svg += html(R"(<rect class="{}" x="{:.1f}" y="{:.1f}" width="{:.1f}" height="{:.1f}">)"
                  "<title>rank {}, {}: {} of {}</title></rect>",
                  colour(part), middle - width / 2, y(below + bytes), width, y(below) - y(below + bytes), rank,
                  chart.part_names[part], format_bytes(bytes), format_bytes(height(*bar)));
    }
    if (bar->mark > 0) {
      svg += html(R"(<path class="mark" d="M{:.1f} {:.1f}h{:.1f}"><title>rank {}, {}: {}</title></path>)",
                  middle - width / 2, y(bar->mark), width, rank, chart.mark_name, format_bytes(bar->mark));
    }
    if (i % ceil_div(count, kMostLabels) == 0) svg += bottom_label(middle, std::to_string(i * each));
  }

  Html legend;
  for (std::size_t part = 0; part < chart.part_names.size(); ++part)
    legend += swatch(colour(part), chart.part_names[part]);
  if (!chart.mark_name.empty()) legend += swatch("mark", chart.mark_name);
  if (each > 1) legend += html("Each bar is the tallest of {} ranks.", each);
  return html(R"({}<p class="note">{}</p>)", framed(svg), legend);
}

}  // namespace vit::report
