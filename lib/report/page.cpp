#include "lib/report/page.hpp"

#include <cctype>
#include <cmath>
#include <filesystem>
#include <functional>
#include <set>
#include <utility>

#include "lib/base/error.hpp"
#include "lib/base/file.hpp"
#include "lib/base/text.hpp"
#include "lib/base/units.hpp"
#include "lib/config/keys.hpp"
#include "lib/report/charts.hpp"
#include "lib/report/diagrams.hpp"
#include "lib/report/style.hpp"

namespace vit::report {
namespace {

constexpr std::string_view kOpening = "<!DOCTYPE html>\n<!-- vit_train report -->\n";
constexpr const char* kUnknown = "–";

Html figure(const std::string& title, const Html& content, const char* style = "") {
  return html("<figure class=\"{}\"><figcaption>{}</figcaption>{}</figure>\n", style, title, content);
}

std::string layout_of(const Cluster& cluster) {
  std::string text = counted(std::ssize(cluster.ranks), "rank");
  const char* separator = " = ";
  for (const auto& [name, size] : cluster.axes)
    text += fmt::format("{}{} {}", std::exchange(separator, " × "), name, size);
  return cluster.tp_mode.empty() ? text : text + ", " + cluster.tp_mode;
}

bool has_language_model(const std::vector<Run>& runs) {
  return std::ranges::any_of(runs, [](const Run& run) { return run.history.counts_tokens; });
}

// What the runs count. One that has taken no step has no say.
std::string targets_of(const std::vector<Run>& runs) {
  const auto counts_images = [](const Run& run) { return !run.history.counts_tokens && run.history.end[1] > 0; };
  if (!has_language_model(runs)) return "images";
  return std::ranges::any_of(runs, counts_images) ? "images or tokens" : "tokens";
}

// What the runs' evaluations score, if they are language models' and agree on it.
std::string split_of(const std::vector<Run>& runs) {
  const auto all_score = [&](const char* split) {
    return has_language_model(runs) &&
           std::ranges::all_of(runs, [&](const Run& run) { return run.history.split == split; });
  };
  return all_score("val") ? "Validation" : all_score("test") ? "Test" : "Evaluation";
}

// A language model is judged by its loss, and a classifier by its accuracy.
std::vector<std::pair<std::string, std::string>> scores_of(const History& history, const std::vector<Run>& runs) {
  const auto step = [](double number) { return format_count(std::llround(number)); };
  const auto percent = [](double value) { return fmt::format("{:.2f}%", value); };
  const std::string split = split_of(runs) == "Evaluation" ? "eval" : lower_case(split_of(runs));
  const std::pair accuracy{split + " accuracy", percent(history.last_accuracy.value_or(0))};
  if (!has_language_model(runs))
    return {accuracy, {"best", percent(history.best_accuracy)}, {"at step", step(history.best_step)}};
  return {
      {split + " loss", fmt::format("{:.4f}", history.last_test_loss)},
      {"best", fmt::format("{:.4f}", history.best_loss)},
      {"at step", step(history.best_loss_step)},
      accuracy,
      {split + " perplexity", history.last_perplexity ? fmt::format("{:.2f}", *history.last_perplexity) : kUnknown}};
}

Html summary_row(const std::vector<Run>& runs, std::size_t index) {
  const Run& run = runs[index];
  const History& history = run.history;
  const auto [step, targets, seconds] = history.end;
  const auto count = [](double number) { return format_count(std::llround(number)); };
  std::string steps = count(step);
  if (!run.finished) steps += run.cluster ? " of " + format_count(run.cluster->last_step) : " so far";
  Html row = html(R"(<tr><td><label title="{}"><input type="checkbox" id="run{}" checked>{}</label><td>{})", run.folder,
                  index, swatch(colour(index), run.name), run.cluster ? layout_of(*run.cluster) : kUnknown);
  for (const std::string& cell : {run.cluster ? format_count(run.cluster->parameters) : kUnknown, steps,
                                  format_duration(seconds), seconds > 0 ? count(targets / seconds) : kUnknown,
                                  seconds > 0 ? fmt::format("{:.4f}", history.loss.points().back().value) : kUnknown}) {
    row += html(R"(<td class="number">{})", cell);
  }
  for (const auto& [name, score] : scores_of(history, runs))
    row += html(R"(<td class="number">{})", history.last_accuracy ? score : kUnknown);
  return row;
}

Html summary(const std::vector<Run>& runs) {
  Html rows = html("<tr><th>run<th>layout");
  std::vector<std::string> names{"parameters", "steps", "training time", targets_of(runs) + "/s", "training loss"};
  for (const auto& [name, score] : scores_of({}, runs)) names.push_back(name);
  for (const std::string& name : names) rows += html(R"(<th class="number">{})", name);
  Html problems;
  for (std::size_t i = 0; i < runs.size(); ++i) {
    rows += summary_row(runs, i);
    for (const std::string& problem : runs[i].problems) problems += html(R"(<p class="problem">{}</p>)", problem);
  }
  return html("<div class=\"card\"><table id=\"runs\">{}</table></div>{}\n", rows, problems);
}

// They are drawn against each clock, and the style sheet shows the set that is picked.
Html curves(const std::vector<Run>& runs) {
  struct Kind {
    std::string title;
    Series History::*series;
    Unit unit;
    bool from_zero;
  };
  const std::string targets = targets_of(runs);
  const std::string speed = static_cast<char>(std::toupper(targets[0])) + targets.substr(1) + " a second";
  std::vector<Kind> kinds{{"Training loss", &History::loss, Unit::number, false},
                          {split_of(runs) + " accuracy", &History::accuracy, Unit::percent, false},
                          {split_of(runs) + " loss", &History::test_loss, Unit::number, false},
                          {speed, &History::speed, Unit::number, true},
                          {"Learning rate", &History::lr, Unit::number, true},
                          {"Gradient norm", &History::grad_norm, Unit::number, true}};
  if (has_language_model(runs)) {
    std::swap(kinds[1], kinds[2]);
    kinds.insert(kinds.begin() + 2, {split_of(runs) + " perplexity", &History::perplexity, Unit::number, false});
  }
  if (std::ranges::any_of(runs, [](const Run& run) { return !run.history.loads.empty(); })) {
    kinds.insert(kinds.end(), {{"Balancing loss", &History::balancing_loss, Unit::number, true},
                               {"Least load of an expert, over the mean", &History::least_load, Unit::number, true},
                               {"Most load of an expert, over the mean", &History::most_load, Unit::number, true}});
  }
  const std::array<std::pair<std::string, Unit>, 3> clocks{
      {{"steps", Unit::number}, {targets, Unit::number}, {"training time", Unit::seconds}}};
  Html picks;
  Html sets;
  for (std::size_t clock = 0; clock < clocks.size(); ++clock) {
    picks += html(R"(<input type="radio" name="clock" id="clock{0}"{1}><label for="clock{0}">{2}</label>)", clock,
                  clock == 0 ? " checked" : "", clocks[clock].first);
    Html figures;
    for (const Kind& kind : kinds) {
      LineChart chart{{}, clock, clocks[clock].second, kind.unit, kind.from_zero};
      for (const Run& run : runs) chart.curves.push_back({run.name, &(run.history.*kind.series)});
      figures += figure(kind.title, draw(chart));
    }
    sets += html(R"(<div class="figures clock{}">{}</div>)", clock, figures);
  }
  return html("<section id=\"curves\"><h2>Curves against</h2>{}{}</section>\n", picks, sets);
}

using Settings = std::map<std::string, std::string>;

// A row for each key that `wanted` picks from its values, in the order of config.yaml.
Html settings_table(const std::vector<std::pair<Html, Settings>>& columns,
                    const std::function<bool(const std::string&, const std::set<std::string>&)>& wanted) {
  std::vector<std::string> names;
  for (const Key& key : config_keys()) names.push_back(key.name);
  Html head;
  for (const auto& [title, settings] : columns) {
    head += html("<th>{}", title);
    for (const auto& setting : settings) {
      if (std::ranges::find(names, setting.first) == names.end()) names.push_back(setting.first);
    }
  }
  Html rows;
  for (const std::string& name : names) {
    std::set<std::string> values;
    Html row = html("<tr><td>{}", name);
    for (const auto& [title, settings] : columns)
      row += html("<td>{}", *values.insert(settings.contains(name) ? settings.at(name) : kUnknown).first);
    if (wanted(name, values)) rows += row;
  }
  if (rows.markup.empty()) return html(R"(<p class="note">Nothing.</p>)");
  return html(R"(<div class="card"><table class="settings"><tr><th>key{}{}</table></div>)", head, rows);
}

Html configs(const std::vector<Run>& runs) {
  std::vector<std::pair<Html, Settings>> columns;
  for (std::size_t i = 0; i < runs.size(); ++i) {
    if (!runs[i].config.empty()) columns.emplace_back(swatch(colour(i), runs[i].name), runs[i].config);
  }
  if (columns.empty()) return {};
  const Html all = settings_table(columns, [](const auto&, const auto&) { return true; });
  const bool alone = columns.size() == 1;
  if (alone) {
    Settings& defaults = columns.emplace_back(html("default"), Settings{}).second;
    for (const Key& key : config_keys()) defaults[key.name] = key.show(Config{});
  }
  const auto differs = [](const auto& key, const auto& values) { return values.size() > 1 && key != "output.dir"; };
  return html(
      "<section id=\"configs\"><h2>What differs {}</h2>{}<details><summary>All keys</summary>{}</details>"
      "</section>\n",
      alone ? "from the defaults" : "between the configs", settings_table(columns, differs), all);
}

Html load_table(const History& history) {
  Html rows = html(R"(<tr><th>layer<th class="number">least<th class="number">most)");
  for (const auto& [layer, load] : history.loads)
    rows += html(R"(<tr><td>{}<td class="number">{:.2f}<td class="number">{:.2f})", layer, load[0], load[1]);
  return html("<table>{}</table>", rows);
}

// Each prompt, and what followed it at a few of the evaluations, with the first and the last among them.
Html sample_table(const History& history) {
  constexpr Index kMostSteps = 6;
  const auto lines = [](const std::string& text) {
    Html block;
    for (std::size_t begin = 0, end = 0; end != std::string::npos; begin = end + 1) {
      end = text.find('\n', begin);
      block += html("{}<br>", text.substr(begin, end - begin));
    }
    return html(R"(<td style="white-space: pre-wrap; overflow-wrap: anywhere"><bdi>{}</bdi>)", block);
  };
  const auto& newest = history.samples.rbegin()->second;
  const Index last = std::ssize(history.samples) - 1;
  Html rows;
  for (std::size_t i = 0; i < newest.size(); ++i) {
    rows += html("<tr><th>prompt{}", lines(newest[i][0]));
    for (Index place = 0; const auto& [step, samples] : history.samples) {
      const bool is_shown = place == last || place % ceil_div(last + 1, kMostSteps) == 0;
      if (is_shown && i < samples.size() && samples[i][0] == newest[i][0])
        rows += html("<tr><td>step {}{}", format_count(step), lines(samples[i][1]));
      ++place;
    }
  }
  return html("<table>{}</table>", rows);
}

Html run_section(const Run& run, std::size_t index) {
  Html figures;
  if (!run.history.samples.empty()) figures += figure("What the model writes", sample_table(run.history), "wide");
  if (!run.history.loads.empty())
    figures += figure("Load of each layer's experts in the last step, over the mean", load_table(run.history));
  if (const auto& cluster = run.cluster) {
    figures += figure("Mesh", draw_mesh(*cluster));
    figures += figure("Memory of each rank", draw_memory(*cluster));
    figures += figure("Sent by each rank in a step", draw_traffic(*cluster));
    if (cluster->pipeline.stages > 1) figures += figure("Pipeline", draw_timeline(*cluster), "wide");
  }
  if (const auto& confusion = run.confusion) {
    figures += figure("Confusion matrix at step " + format_count(confusion->step), draw_confusion(*confusion));
    figures += figure("Weakest classes", list_weakest_classes(*confusion));
    figures += figure("Commonest mistakes", list_commonest_mistakes(*confusion));
  }
  Html missing;
  if (!run.cluster) missing += html("The mesh, memory and traffic need ranks.json, which a run's first step writes. ");
  if (!run.confusion && !run.history.counts_tokens) missing += html("The confusion matrix needs confusion.json.");
  return html(R"(<section class="run{}"><h2>{}</h2><div class="figures">{}</div><p class="note">{}</p></section>)",
              index, swatch(colour(index), run.name), figures, missing);
}

Html page(const std::vector<Run>& runs) {
  Html style{kStyle};
  Html sections;
  for (std::size_t i = 0; i < runs.size(); ++i) {
    style += html("body:has(#run{0}:not(:checked)) .run{0} {{ display: none }}\n", i);
    sections += run_section(runs[i], i);
  }
  return html(R"({0}<html lang="en"><meta charset="utf-8"><meta name="viewport" content="width=device-width">
<meta http-equiv="Content-Security-Policy" content="default-src 'none'; style-src 'unsafe-inline'">
<title>vit_train: {1}</title><style>{2}</style>
<body><h1>vit_train: <bdi>{1}</bdi></h1>
{3}{4}{5}{6}
</body></html>
)",
              Html{std::string(kOpening)}, runs.size() == 1 ? runs[0].name : counted(std::ssize(runs), "run"), style,
              summary(runs), curves(runs), configs(runs), sections);
}

void require_replaceable(const std::string& path) {
  if (!std::filesystem::exists(path)) return;
  const File file = File::open(path);
  std::string start(std::min(file.size(), std::ssize(kOpening)), ' ');
  file.read(0, start.data(), std::ssize(start));
  if (!start.empty() && start != kOpening)
    throw InputError(path + ": this file is not a report, so it is not replaced; name another with --output");
}

}  // namespace

std::string write_page(const std::vector<std::string>& folders, const std::string& path, std::ostream& warnings) {
  const std::vector<Run> runs = read_runs(folders);
  const Html whole = page(runs);
  try {
    require_replaceable(path);
    replace_text(std::filesystem::weakly_canonical(path), whole.markup);  // through a link, and not over it
  } catch (const InputError&) {
    throw;
  } catch (const std::runtime_error& error) {
    throw InputError(fmt::format("--output is {}, which cannot be written: {}", path, error.what()));
  }
  for (const Run& run : runs) {
    for (const std::string& problem : run.problems) warnings << "warning: " << escape_line(problem) << '\n';
  }
  return fmt::format("the report of {} is in {}\n", counted(std::ssize(runs), "run"), escape_line(path));
}

}  // namespace vit::report
