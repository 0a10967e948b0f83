#include "lib/report/run.hpp"

#include <fmt/format.h>
#include <fmt/ranges.h>

#include <filesystem>
#include <fstream>
#include <nlohmann/json.hpp>
#include <set>

#include "lib/base/error.hpp"
#include "lib/base/file.hpp"
#include "lib/base/json.hpp"
#include "lib/base/text.hpp"
#include "lib/base/units.hpp"
#include "lib/config/keys.hpp"
#include "lib/config/run_files.hpp"
#include "lib/config/values.hpp"

namespace vit::report {
namespace {

namespace fs = std::filesystem;
using Json = nlohmann::json;

constexpr Index kLargestFile = Index{256} << 20U;
constexpr Index kLargestCount = Index{1} << 46U;  // so that sums stay within 64 bits

Index whole(const Json& json, Index least = 0, Index most = kLargestCount) {
  if (!json.is_number_integer() || json < least || json > most)
    throw std::runtime_error(fmt::format("{} is no whole number from {} to {}", printable(json.dump()), least, most));
  return json.get<Index>();
}

double real(const Json& json) {
  const auto value = json.get<double>();
  if (std::abs(value) > std::numeric_limits<float>::max()) throw std::runtime_error("too large");
  return value;
}

// The exponential of a diverged run's loss can be too large to draw, or to write as a number.
std::optional<double> perplexity_of(const Json& line) {
  const Json value = line.value("perplexity", Json());
  if (!value.is_number() || std::abs(value.get<double>()) > std::numeric_limits<float>::max()) return std::nullopt;
  return value.get<double>();
}

// Throws before it has changed anything, if a field is missing.
void add_line(History& history, const Json& line) {
  if (line.at("event") != "step" && line.at("event") != "eval") return;
  const auto step = static_cast<double>(whole(line.at("step")));
  const double loss = real(line.at("loss"));
  if (line.at("event") == "eval") {
    std::vector<std::array<std::string, 2>> samples;
    for (const Json& sample : line.value("samples", Json::array()))
      samples.push_back({sample.at("prompt"), sample.at("text")});
    const std::string split = line.value("split", "");
    const bool is_first = !history.last_accuracy;
    history.last_accuracy = 100 * real(line.at("accuracy"));
    history.split = split;
    if (!samples.empty()) history.samples[std::llround(step)] = std::move(samples);
    history.last_test_loss = loss;
    if (is_first || loss < history.best_loss)
      std::tie(history.best_loss, history.best_loss_step) = std::tie(loss, step);
    if (is_first || *history.last_accuracy > history.best_accuracy) history.best_step = step;
    history.best_accuracy = std::max(history.best_accuracy, *history.last_accuracy);
    history.accuracy.add({step, history.end[1], history.end[2]}, *history.last_accuracy);
    history.last_perplexity = perplexity_of(line);
    if (history.last_perplexity)
      history.perplexity.add({step, history.end[1], history.end[2]}, *history.last_perplexity);
    return history.test_loss.add({step, history.end[1], history.end[2]}, loss);
  }
  const double grad_norm = real(line.at("grad_norm"));
  const double lr = real(line.at("lr"));
  const bool counts_tokens = line.contains("tokens");
  const auto targets = static_cast<double>(whole(line.at(counts_tokens ? "tokens" : "images")));
  const double seconds = std::clamp(real(line.at("seconds")), 1e-9, 1e9);
  std::map<Index, std::array<double, 2>> loads;
  const Json layers = line.value("expert_load", Json::object());
  for (const auto& [layer, load] : layers.items())
    loads[std::stol(layer)] = {real(load.at("least")), real(load.at("most"))};
  const double balancing_loss = real(line.value("balancing_loss", Json(0)));
  history.counts_tokens = counts_tokens;
  history.end = {step, history.end[1] + targets, history.end[2] + seconds};
  history.loss.add(history.end, loss);
  history.grad_norm.add(history.end, grad_norm);
  history.lr.add(history.end, lr);
  history.speed.add(history.end, targets / seconds);
  if (loads.empty()) return;
  std::array<double, 2> all = loads.begin()->second;
  for (const auto& [layer, load] : loads) all = {std::min(all[0], load[0]), std::max(all[1], load[1])};
  history.balancing_loss.add(history.end, balancing_loss);
  history.least_load.add(history.end, all[0]);
  history.most_load.add(history.end, all[1]);
  history.loads = std::move(loads);
}

// A last line without its line end is still being written, or was cut short by a kill.
void read_history(const std::string& path, Run& run) {
  std::ifstream lines(File::open(path).path(), std::ios::binary);
  Index number = 0;
  Index bad = 0;
  Index first_bad = 0;
  for (std::string line; std::getline(lines, line) && !lines.eof();) {
    ++number;
    try {
      add_line(run.history, Json::parse(line));
    } catch (const std::exception&) {
      if (bad++ == 0) first_bad = number;
    }
  }
  if (lines.bad()) throw InputError(path + ": cannot read");
  if (bad > 0 && bad == number) throw InputError(path + ": no line of this file is a run's step or evaluation");
  if (bad > 0)
    run.problems.push_back(fmt::format("{}:{}: {} left out as damaged", path, first_bad, counted(bad, "line")));
}

// Not load_config, which needs model.init_from to be there still, and refuses another version's keys.
std::map<std::string, std::string> read_config(const std::string& path) {
  Config config;
  std::map<std::string, std::string> texts;
  for (const Setting& setting : read_config_file(path)) {
    try {
      const Key* key = find_key(setting.key);
      if (key == nullptr) throw values::BadValue("is unknown");
      key->read(config, setting);
    } catch (const values::BadValue&) {
      const std::string items = fmt::format("{}", fmt::join(setting.items, ", "));
      texts[setting.key] = setting.form == Setting::Form::list ? "[" + items + "]" : items.empty() ? "null" : items;
    }
  }
  for (const Key& key : config_keys()) texts.emplace(key.name, key.show(config));
  return texts;
}

Rank read_rank(const Json& json) {
  Rank rank{
      .host = whole(json.at("host")),
      .memory = {whole(json.at("parameter_bytes")), whole(json.at("gradient_bytes")), whole(json.at("optimizer_bytes")),
                 whole(json.at("activation_bytes")), whole(json.at("buffer_bytes"))},
      .resident = whole(json.at("resident_bytes"))};
  for (const auto& [group, bytes] : json.at("group_bytes").items()) rank.sent[group] = whole(bytes);
  return rank;
}

Cluster read_cluster(const std::string& path) {
  const Json json = parse_json_object(read_text(path, kLargestFile), path);
  const Json& pipeline = json.at("pipeline");
  const auto size = [&](const char* name) { return static_cast<int>(whole(pipeline.at(name), 1, 1 << 20)); };
  Cluster cluster{.last_step = whole(json.at("last_step")),
                  .parameters = whole(json.at("parameter_count")),
                  .device = json.at("device"),
                  .tp_mode = json.at("tp_mode"),
                  .schedule_name = pipeline.at("schedule"),
                  .pipeline = {size("stages"), size("chunks"), size("microbatches")}};
  Config config;
  find_key("parallel.pp_schedule")->read(config, {.form = Setting::Form::scalar, .items = {cluster.schedule_name}});
  cluster.schedule = config.parallel.pp_schedule;
  if (cluster.pipeline.chunks > 1 && cluster.schedule != PipelineKind::interleaved)
    throw std::runtime_error("only an interleaved schedule has chunks");
  for (const Json& rank : json.at("ranks")) cluster.ranks.push_back(read_rank(rank));
  Index ranks = 1;
  for (const Json& axis : json.at("mesh"))
    ranks *= cluster.axes.emplace_back(axis.at("axis"), whole(axis.at("size"), 2, kLargestCount / ranks)).second;
  if (ranks != std::ssize(cluster.ranks)) throw std::runtime_error("its mesh and its list of ranks differ in size");
  return cluster;
}

Confusion read_confusion(const std::string& path) {
  const Json json = parse_json_object(read_text(path, kLargestFile), path);
  Confusion confusion{whole(json.at("step")), json.at("labels").get<std::vector<std::string>>()};
  const Index last = std::ssize(confusion.labels) - 1;
  for (const Json& cell : json.at("cells"))
    confusion.cells.push_back({whole(cell.at(0), 0, last), whole(cell.at(1), 0, last), whole(cell.at(2), 1, 1 << 30)});
  if (confusion.cells.empty()) throw std::runtime_error("it has no cells");
  return confusion;
}

// Only the metrics are needed. Another file may be missing, and costs its own part of the page if it is damaged.
Run read_run(const fs::path& folder) {
  Run run{.folder = folder};
  read_history(folder / kMetricsFile, run);
  const auto attempt = [&](const char* name, auto& part, const auto& read) {
    const std::string path = folder / name;
    try {
      if (fs::exists(path)) part = read(File::open(path).path());  // which refuses a pipe
    } catch (const InputError& error) {
      run.problems.emplace_back(error.what());
    } catch (const std::exception& error) {
      run.problems.push_back(fmt::format("{}: the file is damaged: {}", path, printable(error.what())));
    }
  };
  attempt(kConfigFile, run.config, read_config);
  attempt(kRanksFile, run.cluster, read_cluster);
  attempt(kConfusionFile, run.confusion, read_confusion);
  run.finished = fs::exists(folder / kModelFolder) &&
                 (!run.cluster || run.history.end[0] >= static_cast<double>(run.cluster->last_step));
  return run;
}

bool is_run(const fs::path& folder) {
  std::error_code unreadable;
  return fs::exists(folder / kMetricsFile, unreadable);
}

std::set<fs::path> runs_in(const fs::path& folder) {
  if (is_run(folder)) return {folder};
  std::set<fs::path> found;
  std::error_code error;
  for (const fs::directory_entry& entry : fs::directory_iterator(folder, error)) {
    if (is_run(entry)) found.insert(entry);
  }
  if (!found.empty()) return found;
  throw InputError(fmt::format("{}: this is not a run's folder: {}", folder.string(),
                               error ? error.message() : "it has no metrics.jsonl, nor does a folder in it"));
}

}  // namespace

// A run goes by its folder's name, unless another has that too.
std::vector<Run> read_runs(const std::vector<std::string>& folders) {
  std::vector<Run> runs;
  std::set<fs::path> seen;
  std::map<std::string, int> namesakes;
  for (const std::string& given : folders) {
    for (const fs::path& folder : runs_in(values::expand_home(given))) {
      if (!seen.insert(fs::canonical(folder)).second) continue;
      runs.push_back(read_run(folder));
      runs.back().name = (fs::absolute(folder) / "").lexically_normal().parent_path().filename();
      ++namesakes[runs.back().name];
    }
  }
  for (Run& run : runs) {
    if (namesakes[run.name] > 1) run.name = run.folder;
  }
  return runs;
}

}  // namespace vit::report
