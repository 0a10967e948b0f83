#include "lib/engine/writer.hpp"

#include <nlohmann/json.hpp>

#include "lib/comm/values.hpp"
#include "lib/config/run_files.hpp"

namespace vit {

Writer::Writer(Run& run) : run_(run) {
  if (run.config.train.sample_prompts == 0) return;
  run.world.run_or_fail_on_all_ranks([&] { prompts_ = run.launch.data().prompts(run.config); });
  end_tokens_ = made_on_rank_0(run.world, [&] {
    const HubFiles files = run.hub_files();
    decode_ = run.launch.data().decoder(files);
    nlohmann::json json =
        nlohmann::json::parse(files.at(files.contains(kGenerationFile) ? kGenerationFile : kModelFile));
    std::vector<Index> ends;
    for (const nlohmann::json& token : json["eos_token_id"]) {
      if (token.is_number_integer()) ends.push_back(token);
    }
    return ends;
  });
}

// Texts share a sample if the model can keep them apart.
std::vector<WrittenSample> Writer::write(const StopCheck& stop) {
  const Config& config = run_.config;
  const Index length = config.sequence_length();
  std::vector<Draft> drafts;
  for (const Tokens& prompt : prompts_) {
    const Index size = std::min(length, std::ssize(prompt) + config.train.sample_tokens - 1);
    const Draft last = drafts.empty() ? Draft{{}, -1, {0, length}} : drafts.back();
    const bool fits = config.data.isolate_documents == true && last.room.end + size <= length;
    drafts.push_back(
        {prompt, last.sample + (fits ? 0 : 1), fits ? Range{last.room.end, last.room.end + size} : Range{0, size}});
  }

  const auto batch_of = [&](const Draft& draft) { return draft.sample / config.train.batch_size; };
  for (auto first = drafts.begin(); first != drafts.end();) {
    const std::span batch(first, std::ranges::upper_bound(drafts, batch_of(*first), {}, batch_of));
    while (!std::ranges::all_of(batch, &Draft::has_ended)) {
      add_tokens(batch);
      if (stop()) return {};
    }
    first += std::ssize(batch);
  }

  std::vector<WrittenSample> samples;
  for (std::size_t i = 0; decode_ && i < drafts.size(); ++i) {
    const Tokens written(drafts[i].tokens.begin() + std::ssize(prompts_[i]), drafts[i].tokens.end());
    samples.push_back({decode_(prompts_[i]), decode_(written), written});
  }
  return samples;
}

// Each text's last token gets a label, so that the loss leaves its prediction. Other ranks have a zero for it.
void Writer::add_tokens(std::span<Draft> drafts) {
  const Index length = run_.config.sequence_length();
  Batch batch{.size = drafts.back().sample - drafts.front().sample + 1};
  const auto [samples, inputs, tokens] = run_.worker.needs(batch.size);
  batch.records.resize(samples.size() * tokens.size());
  batch.targets.resize(batch.records.size(), {kNoLabel});
  std::vector<std::int32_t> positions(samples.size() * length, kPadding);
  std::vector<Index> rows(drafts.size(), -1);
  for (std::size_t i = 0; i < drafts.size(); ++i) {
    const Draft& draft = drafts[i];
    const Index sample = draft.sample - drafts.front().sample;
    if (draft.has_ended || !samples.contains(sample)) continue;
    for (std::int32_t position = 0; position < std::ssize(draft.tokens); ++position) {
      const Index token = draft.room.begin + position;
      const Index row = (sample - samples.begin) * tokens.size() + token - tokens.begin;
      positions[(sample - samples.begin) * length + token] = position;
      if (!tokens.contains(token)) continue;
      batch.records[row] = draft.tokens[position];
      if (position + 1 == std::ssize(draft.tokens)) batch.targets[rows[i] = row].label = 0;
    }
  }
  if (run_.config.data.isolate_documents == true) batch.positions = std::move(positions);

  const std::vector<float> predictions = run_.worker.predict(batch);
  std::vector<Index> next(drafts.size());
  for (std::size_t i = 0; i < drafts.size(); ++i) next[i] = rows[i] < 0 ? 0 : static_cast<Index>(predictions[rows[i]]);
  run_.world.max(next);
  for (std::size_t i = 0; i < drafts.size(); ++i) {
    Draft& draft = drafts[i];
    if (draft.has_ended) continue;
    draft.tokens.push_back(static_cast<std::int32_t>(next[i]));
    draft.has_ended = std::ssize(draft.tokens) > draft.room.size() || std::ranges::count(end_tokens_, next[i]) > 0;
  }
}

}  // namespace vit
