#include "apps/description.hpp"

#include <fmt/format.h>
#include <fmt/ranges.h>

#include <nlohmann/json.hpp>
#include <set>
#include <utility>

#include "lib/base/table.hpp"
#include "lib/base/units.hpp"
#include "lib/data/tokens/folder.hpp"
#include "lib/data/tokens/tokenizer.hpp"
#include "lib/engine/summary.hpp"
#include "lib/models/model_folder.hpp"
#include "lib/nn/chunk.hpp"
#include "lib/pipeline/timeline.hpp"

namespace vit {
namespace {

using Json = nlohmann::ordered_json;

// Of a checkpoint's tensors, its config, and the model's text files as far as those are at hand.
Index bytes_on_disk(const Job& job) {
  const Config& config = job.config;
  Index bytes = checkpoint_bytes(job) + std::ssize(config.to_yaml());
  try {
    Tokenizer beside;
    if (config.model.vocab_size && config.data.source == DataSource::files && stamp_of(config.data.path)) {
      const Corpus corpus = find_corpus(config.data.path);
      if (corpus.is_text) beside = Tokenizer::of_bytes();
      for (const std::string& folder : corpus.folders) beside = beside.joined_with(Tokenizer::read(folder));
    }
    for (const auto& file : job.model->hub_files(config, stored_model(config), {.tokenizer = beside.files()}))
      bytes += std::ssize(file.second);
  } catch (const InputError&) {
    return bytes;  // a run says what is wrong with them
  }
  return bytes;
}

Place first_of_stage(const Mesh& mesh, std::size_t stage) {
  return {mesh, mesh.first_rank_of_stage(static_cast<int>(stage))};
}

// The five axes, `data`, and the mode's own.
std::vector<std::pair<std::string, Axes>> named_groups(const Mesh& mesh) {
  std::vector<std::pair<std::string, Axes>> groups;
  for (const Axis axis : all_axes() - tensor_axes()) groups.emplace_back(mesh.name(axis), Axes{axis});
  groups.emplace_back("data", data_axes());
  if (mesh.size(expert_axes()) > 1) groups.emplace_back("ep", expert_axes());
  groups.emplace_back("tp", tensor_axes());
  for (const Axis axis : mesh.mode_axes()) {
    if (mesh.name(axis) != "tp") groups.emplace_back(mesh.name(axis), Axes{axis});
  }
  return groups;
}

std::vector<Index> shape(const ParameterSpec& spec, Index rows, Index cols) {
  return spec.kind == ParameterSpec::Kind::vector || spec.kind == ParameterSpec::Kind::statistic
             ? std::vector{cols}
             : std::vector{rows, cols};
}

std::vector<Index> global_shape(const ParameterSpec& spec) { return shape(spec, spec.rows.size(), spec.cols.size()); }

std::vector<Index> local_shape(const ParameterSpec& spec, const Place& place) {
  return shape(spec, place.shard(spec.rows).size(), place.shard(spec.cols).size());
}

std::string spans_text(const std::vector<Range>& spans) {
  std::vector<std::string> texts;
  texts.reserve(spans.size());
  for (const Range& span : spans)
    texts.push_back(span.size() == 1 ? std::to_string(span.begin) : fmt::format("{}-{}", span.begin, span.end - 1));
  return fmt::format("{}", fmt::join(texts, ","));
}

// The blocks of each chunk that has any, by pipeline stage.
std::vector<std::vector<Range>> stage_blocks(const Job& job) {
  const std::vector<LayerSpec> layers = job.model->layers(job.config);
  std::vector<std::vector<Range>> stages(job.pipeline.stages);
  Index chunk = 0;
  Index done = 0;
  for (const Range& cut : cut_into_chunks(layers, Index{job.pipeline.stages} * job.pipeline.chunks)) {
    const Index blocks = std::count_if(layers.begin() + cut.begin, layers.begin() + cut.end,
                                       [](const LayerSpec& layer) { return layer.block.has_value(); });
    if (blocks > 0) stages[chunk % job.pipeline.stages].push_back({done, done + blocks});
    done += blocks;
    ++chunk;
  }
  return stages;
}

// Short even for a long axis.
std::string members_text(const Place& place, Axis axis) {
  const Mesh& mesh = place.mesh();
  if (mesh.size(axis) <= 4) return fmt::format("{}", fmt::join(place.members({axis}), ","));
  const int step = mesh.stride(axis);
  const int first = place.rank() - place.coordinate(axis) * step;
  return fmt::format("{},{},..,{}", first, first + step, first + (mesh.size(axis) - 1) * step);
}

std::string schedule_text(const Job& job) {
  constexpr Index kColumns = 110;
  const Timeline timeline(job.training);
  Table table({"stage", "live",
               "F forward, B backward, I and W its input and weight halves, odd chunks in lower case, . idle"});
  for (int stage = 0; stage < job.pipeline.stages; ++stage) {
    table.add({std::to_string(stage), std::to_string(job.training[stage].tapes), timeline.draw(stage, kColumns)});
  }
  return fmt::format(
      "\nSchedule {}: {:.1f}% idle if chunks are equal and a backward takes two forwards; live is the peak of "
      "microbatches held\n{}",
      job.config.show("parallel.pp_schedule"), 100 * timeline.idle_share(), table.text());
}

std::string hosts_text(const Job& job, int ranks_per_host) {
  const Hosts hosts = fill_hosts(job.mesh.ranks(), ranks_per_host);
  Table table({"group", "size", "placement"});
  for (const auto& [name, axes] : named_groups(job.mesh)) {
    if (job.mesh.size(axes) == 1) continue;
    table.add({name, std::to_string(job.mesh.size(axes)),
               crosses_hosts(job.mesh, axes, hosts) ? "crosses hosts" : "within a host"});
  }
  const std::optional<std::string> advice = placement_advice(job, hosts);
  return fmt::format("\nWith {} on each host\n{}{}", counted(ranks_per_host, "rank"), table.text(),
                     advice ? "warning: " + *advice + "\n" : "");
}

Table stage_table(const Job& job, const std::vector<Footprint>& stages) {
  Table table({"stage", "layers", "parameters", "gradients", "optimizer", "activations", "buffers", "sent per step"});
  const auto blocks = stage_blocks(job);
  for (std::size_t stage = 0; stage < stages.size(); ++stage) {
    const Footprint& bytes = stages[stage];
    std::vector<std::string> sent;
    sent.reserve(bytes.sent.size());
    for (const auto& [axes, count] : bytes.sent) sent.push_back(job.mesh.name(axes) + " " + format_bytes(count));
    table.add({std::to_string(stage), spans_text(blocks[stage]), format_bytes(bytes.parameters),
               format_bytes(bytes.gradients), format_bytes(bytes.optimizer), format_bytes(bytes.activations),
               format_bytes(bytes.buffers), fmt::format("{}", fmt::join(sent, ", "))});
  }
  return table;
}

// The parameters that are alike but for their layer.
struct ParameterRow {
  std::vector<std::string> cells;  // the name has * in place of the layer's number
  std::set<Index> layers;
  std::set<Index> stages;
};

std::string numbers_text(const std::set<Index>& numbers) {
  std::vector<Range> spans;
  for (const Index number : numbers) {
    if (spans.empty() || spans.back().end < number) spans.push_back({number, number});
    ++spans.back().end;
  }
  return spans_text(spans);
}

Table parameter_table(const Job& job) {
  const Mesh& mesh = job.mesh;
  const auto stages = job.parameters();
  const auto text = [](const std::vector<Index>& sizes) { return fmt::format("{}", fmt::join(sizes, " x ")); };
  std::vector<ParameterRow> rows;
  for (Index stage = 0; stage < std::ssize(stages); ++stage) {
    const Place first = first_of_stage(mesh, stage);
    const Place last(mesh, mesh.ranks() - 1);
    for (const ParameterSpec& spec : stages[stage]) {
      std::string name = spec.name;
      const std::string number = fmt::format(".{}.", spec.block.value_or(-1));
      if (const std::size_t at = name.find(number); at != std::string::npos) name.replace(at, number.size(), ".*.");
      const std::vector cells{name,
                              text(global_shape(spec)),
                              text(local_shape(spec, first)),
                              text(local_shape(spec, last)),
                              mesh.name(spec.rows.all_axes()),
                              mesh.name(spec.cols.axes)};
      auto row = std::ranges::find(rows, cells, &ParameterRow::cells);
      if (row == rows.end()) row = rows.insert(row, {cells});
      if (spec.block) row->layers.insert(*spec.block);
      row->stages.insert(stage);
    }
  }
  Table table(
      {"parameter", "layers", "stages", "global", "largest shard", "smallest shard", "rows over", "columns over"});
  for (ParameterRow& row : rows) {
    row.cells.insert(row.cells.begin() + 1, {numbers_text(row.layers), numbers_text(row.stages)});
    table.add(row.cells);
  }
  return table;
}

Table rank_table(const Job& job) {
  const Mesh& mesh = job.mesh;
  const Axes axes = mesh.used_axes();
  std::vector<std::string> header{"rank", "layers"};
  for (const Axis axis : axes) header.push_back(mesh.name(axis) + ": group");
  Table table(header);
  const auto blocks = stage_blocks(job);
  for (int rank = 0; rank < mesh.ranks(); ++rank) {
    const Place place(mesh, rank);
    std::vector<std::string> row{std::to_string(rank), spans_text(blocks[place.coordinate(Axis::pp)])};
    for (const Axis axis : axes)
      row.push_back(fmt::format("{}: {}", place.coordinate(axis), members_text(place, axis)));
    table.add(row);
  }
  return table;
}

Json rank_json(const Job& job, const Place& place, const std::vector<Range>& blocks,
               const std::vector<ParameterSpec>& specs) {
  Json json{{"rank", place.rank()}};
  for (const auto& [name, axes] : named_groups(job.mesh)) {
    json["coordinates"][name] = place.index(axes);
    json["groups"][name] = place.members(axes);
  }
  json["layers"] = Json::array();
  for (const Range& layers : blocks) {
    for (Index layer = layers.begin; layer < layers.end; ++layer) json["layers"].push_back(layer);
  }
  for (const ParameterSpec& spec : specs) {
    json["parameters"].push_back({{"name", spec.name},
                                  {"global_shape", global_shape(spec)},
                                  {"local_shape", local_shape(spec, place)},
                                  {"offset", shape(spec, place.shard(spec.rows).begin, place.shard(spec.cols).begin)}});
  }
  return json;
}

}  // namespace

void describe_as_table(const Job& job, std::optional<int> ranks_per_host, std::ostream& out) {
  const std::vector<Footprint> stages = dry_run_stages(job);
  out << summarise(job, stages, Detail::full) << '\n';
  out << fmt::format("disk     {} for each checkpoint, of which {} kept\n", format_bytes(bytes_on_disk(job)),
                     counted(job.config.checkpoint.keep, "is", "are"));
  out << "\nThe first rank of each stage, which has its largest shards\n" << stage_table(job, stages).text();
  if (job.pipeline.stages > 1) out << schedule_text(job);
  if (ranks_per_host) out << hosts_text(job, *ranks_per_host);
  out << "\nParameters, with matrices as inputs x outputs\n" << parameter_table(job).text();
  out << "\nEach rank's coordinate on each axis, and the ranks along it\n" << rank_table(job).text();
}

// A rank at a time, because all of them together can be gigabytes.
void describe_as_json(const Job& job, std::optional<int> ranks_per_host, std::ostream& out) {
  const Mesh& mesh = job.mesh;
  Json head{{"tp_mode", mesh.mode().name},
            {"parameter_count", count_parameters(job)},
            {"checkpoint_bytes", bytes_on_disk(job)}};
  if (job.model->expert_layers(job.config) > 0) head["active_parameter_count"] = count_parameters(job, Counted::active);
  for (const auto& [name, axes] : named_groups(mesh)) {
    head["sizes"][name] = mesh.size(axes);
    if (ranks_per_host)
      head["crosses_hosts"][name] = crosses_hosts(mesh, axes, fill_hosts(mesh.ranks(), *ranks_per_host));
  }
  head["idle_share"] = Timeline(job.training).idle_share();
  for (const Footprint& stage : dry_run_stages(job)) {
    const int live = job.training[head["stages"].size()].tapes;
    head["stages"].push_back({{"parameter_bytes", stage.parameters},
                              {"gradient_bytes", stage.gradients},
                              {"optimizer_bytes", stage.optimizer},
                              {"activation_bytes", stage.activations},
                              {"buffer_bytes", stage.buffers},
                              {"comm_bytes", stage.all_sent()},
                              {"live_microbatches", live}});
  }
  std::string text = head.dump();
  text.pop_back();
  out << text << ",\"ranks\":[";
  const auto blocks = stage_blocks(job);
  const auto stages = job.parameters();
  for (int rank = 0; rank < mesh.ranks(); ++rank) {
    const Place place(mesh, rank);
    out << (rank > 0 ? ",\n" : "\n")
        << rank_json(job, place, blocks[place.coordinate(Axis::pp)], stages[place.coordinate(Axis::pp)]).dump();
  }
  out << "\n]}\n";
}

}  // namespace vit
