#include <fmt/format.h>
#include <fmt/ranges.h>

#include <numeric>
#include <random>

#include "lib/data/images/batches.hpp"
#include "lib/data/tokens/batches.hpp"
#include "lib/engine/evaluation.hpp"
#include "lib/engine/verify.hpp"
#include "tests/support/catch.hpp"
#include "tests/support/jobs.hpp"

namespace vit::test {
namespace {

// As `awkward()` is for the ViT: 13 tokens of a vocabulary of 37, 5 layers, 53 MLP units and 11 samples. GPT-2 has 5
// heads and a tied table, and Llama has 6 heads on 3 key heads and an untied one.
std::string language_model(const std::string& type) {
  return fmt::format(
      "model.type={} data.source=generated model.vocab_size=37 model.max_position_embeddings=19 "
      "data.sequence_length=13 model.hidden_size=35 model.num_hidden_layers=5 model.intermediate_size=53 "
      "model.initializer_range=0.15 train.batch_size=11 model.attention_probs_dropout_prob=0.2 "
      "train.label_smoothing=0.1 train.grad_clip=1 optimizer.lr=0.01 optimizer.weight_decay=0.1 {} ",
      type,
      type == "gpt2" ? "model.num_attention_heads=5 model.hidden_dropout_prob=0.1"
                     : "model.num_attention_heads=6 model.num_key_value_heads=3 model.head_dim=6 model.pad_token_id=3");
}

// Documents end at token 0, so a sample of 13 has one or two.
std::string decoder(const std::string& type) {
  const std::string experts = "model.num_experts=5 model.router_aux_loss_coef=0.3 ";
  const std::map<std::string, std::string> own{
      {"qwen3", "model.sliding_window=4 model.full_attention_layers=[0] "},
      {"mixtral", experts},
      {"qwen3_moe", experts + "model.moe_intermediate_size=16 model.mlp_only_layers=[1] "}};
  return language_model(type) + "model.vocab_size=11 data.isolate_documents=true model.num_hidden_layers=3 " +
         (own.contains(type) ? own.at(type) : "");
}

std::string dinov2() {
  return awkward() + "model.type=dinov2 model.hidden_size=26 model.intermediate_size=52 model.layerscale_value=0.7 ";
}

// Runs work(job, its world) on as many ranks as the layout needs, while the others wait. Unless the words start with
// `model.type`, they change the awkward ViT.
void on_layout(const std::string& words, const std::function<void(const Job&, const World&)>& work) {
  INFO(words);
  Job job = job_of(words.starts_with("model.type=") || words.starts_with(awkward()) ? words : awkward() + words);
  REQUIRE(job.mesh.ranks() <= world().size());
  try {
    if (world().rank() < job.mesh.ranks()) {
      const World ranks = world().first(job.mesh.ranks());
      open_data(job, ranks);
      work(job, ranks);
    }
  } catch (const std::exception& error) {
    World::guard([&] { throw std::runtime_error(words + ": " + error.what()); });
  }
  world().run_or_fail_on_all_ranks([] {});
}

class LossOfLogits final : public Scorer {
 public:
  explicit LossOfLogits(const Dataset& images) : images_(images) {}

  void add(Index image, std::span<const float> logits) override {
    double sum = 0;
    for (const double logit : logits) sum += std::exp(logit - logits[images_.label(image)]);
    loss += std::log(sum);
  }

  double loss = 0;

 private:
  const Dataset& images_;
};

// The logits that rank 0 gathers must give the loss that the ranks add up without them.
double loss_of_logits(const Job& job, const World& ranks, Worker& worker, const Dataset& images) {
  Loader loader = worker.loader(image_batches(images, job.config, Phase::evaluation), Phase::evaluation);
  LossOfLogits scorer(images);
  const Totals totals = evaluate(job, ranks, worker, loader, scorer);
  if (ranks.rank() == 0) CHECK(std::abs(scorer.loss / totals.loss - 1) < 1e-5);
  return totals.loss;
}

double loss_of_five_samples(const Job& job, const World& ranks, Worker& worker) {
  const Config& config = job.config;
  if (job.task().batch_shape(config).logits > 0)
    return loss_of_logits(job, ranks, worker,
                          *generate_images(config.model.image_size, config.model.num_labels, 5).train);
  const Vocabulary vocabulary{config.model.vocab_size.value()};
  const TokenStream tokens = generate_tokens(vocabulary.size, 5 * config.sequence_length() + 1);
  Loader loader =
      worker.loader(token_batches({.test = tokens}, vocabulary, config, Phase::evaluation), Phase::evaluation);
  return worker.evaluate(loader).loss;
}

// For a decay of a half, after two steps. The third step's weights count 4 in 7, whichever rank holds them.
void check_ema(const Job& job, const World& ranks, Launch& launch) {
  Worker& worker = launch.worker();
  Parameters& parameters = worker.context().parameters;
  const auto download = [&](const Slot& slot) {
    std::vector<std::vector<float>> shards;
    shards.reserve(slot.shards.size());
    for (const Tensor& shard : slot.shards)
      shards.push_back(shard.given() ? parameters.download(shard) : std::vector<float>{});
    return shards;
  };
  const std::vector<Slot>& slots = worker.optimizer().slots();
  const auto before = download(slots.back());
  Loader loader = launch.loader(Phase::training);
  worker.step(loader.get(2), 3, 0.01);
  const auto weights = download(slots.front());
  const auto average = download(slots.back());
  bool follows = true;
  for (std::size_t i = 0; i < weights.size(); ++i) {
    for (std::size_t j = 0; j < average[i].size(); ++j)
      follows &= std::abs(average[i][j] - (3.0 * before[i][j] + 4.0 * weights[i][j]) / 7) < 1e-6;
  }
  CHECK(follows);

  double averaged = 0;
  worker.optimizer().with_ema([&] { averaged = loss_of_five_samples(job, ranks, worker); });
  CHECK((download(slots.front()) == weights));
  for (std::size_t i = 0; i < average.size(); ++i) {
    if (!average[i].empty()) parameters.set(parameters.all()[i], average[i]);
  }
  parameters.refresh_compute_weights();
  CHECK(loss_of_five_samples(job, ranks, worker) == averaged);
}

// The loss, the gradient norm and every raw gradient agree with one rank, and replicas agree to the bit.
void check_matches(const std::string& words, Index steps = 2) {
  on_layout(words, [&](const Job& job, const World& ranks) {
    Launch launch(job, ranks, ranks.connector());
    const Verdict verdict = compare_with_one_rank(job, ranks, launch, steps);
    CHECK(launch.worker().footprint().sent == dry_run(job, ranks.rank()).sent);
    if (job.config.train.weight_average) check_ema(job, ranks, launch);
    if (ranks.rank() != 0) return;
    INFO(verdict.worst().name << " differs by " << verdict.worst().error << ", and " << verdict.drifted.size()
                              << " replicas drifted");
    CHECK(verdict.passed());
  });
}

std::string without_spaces(std::string text) {
  std::erase(text, ' ');
  return text;
}

void check_all(const std::vector<std::string>& layouts) {
  for (const std::string& words : layouts) check_matches(words);
}

TEST_CASE("every tensor mode matches one rank", "[.][8 ranks]") {
  check_all(
      {"dp_size=3", "tp_size=2", "tp_size=7", "tp_size=2 model.num_attention_heads=3", "tp_mode=2d tp_size=4",
       "tp_mode=2d tp_size=6", "tp_mode=2d tp_size=6 tp_grid=[3,2]", "tp_mode=2d tp_size=7", "tp_mode=2.5d tp_size=8",
       "tp_mode=3d tp_size=8 train.batch_size=1", "tp_mode=3d tp_size=8 train.batch_size=6",
       "tp_mode=3d tp_size=8 train.batch_size=100 num_microbatches=4 model.patch_size=4 model.num_hidden_layers=2",
       "tp_mode=3d tp_size=6 model.image_size=19 model.patch_size=5", "tp_mode=3d tp_size=8 precision=bf16",
       "tp_mode=2d tp_size=4 precision=fp16"});
  check_matches(
      "tp_mode=2d tp_size=8 model.hidden_size=3 model.num_attention_heads=1 model.intermediate_size=1 "
      "model.num_labels=2 model.layer_norm_eps=0.01");
}

TEST_CASE("every schedule matches one rank", "[.][8 ranks]") {
  for (const std::string schedule :
       {"gpipe", "1f1b", "zero_bubble", "interleaved virtual_pp_size=2 model.num_hidden_layers=8"}) {
    for (const std::string shape :
         {"pp_size=2 num_microbatches=1", "pp_size=2 num_microbatches=2", "pp_size=2 num_microbatches=4", "pp_size=4",
          "num_microbatches=2", "pp_size=3 num_microbatches=3 train.batch_size=8",
          "pp_size=2 dp_size=2 num_microbatches=4 train.batch_size=3"}) {
      check_matches(fmt::format("pp_schedule={} {}", schedule, shape));
    }
  }
}

TEST_CASE("ZeRO, split tokens and recompute match one rank", "[.][8 ranks]") {
  for (const std::string stage : {"1", "2", "3"}) {
    check_matches("sharding_size=3 num_microbatches=2 sharding_stage=" + stage);
    check_matches("sharding_size=2 tp_mode=2d tp_size=4 precision=bf16 train.weight_average=0.5 sharding_stage=" +
                  stage);
  }
  for (const std::string split :
       {"sequence_parallel=true tp_size", "sep_mode=all_to_all sep_size", "sep_mode=ring_attn sep_size"}) {
    for (const std::string size :
         {"=2 model.patch_size=4", "=4 model.patch_size=4", "=7 model.patch_size=16", "=3 precision=fp16"})
      check_matches(split + size);
  }
  check_all({"sequence_parallel=true tp_size=2 sep_size=3 sep_mode=ring_attn", "tp_mode=2.5d tp_size=8 recompute=true",
             "pp_size=2 num_microbatches=3 pp_schedule=zero_bubble recompute=true sharding_size=2 sharding_stage=3"});
}

TEST_CASE("slices, kept operands and the types on the wire match one rank", "[.][8 ranks]") {
  for (const std::string layout :
       {"tp_size=3", "tp_size=2 sequence_parallel=true sep_size=2", "tp_mode=2d tp_size=6", "tp_mode=2.5d tp_size=8",
        "tp_mode=3d tp_size=8", "tp_mode=2d tp_size=4 sharding_size=2 sharding_stage=3 recompute=true",
        "tp_mode=3d tp_size=4 pp_size=2 pp_schedule=zero_bubble", "sharding_size=3 sharding_stage=3 dp_size=2"}) {
    const std::string sliced = layout + " train.batch_size=27 num_microbatches=2 num_slices=3 ";
    check_all({sliced, sliced + "keep_gathered=all precision=bf16 reduce_gradients_in_fp32=false"});
  }
  check_all({"tp_mode=3d tp_size=8 precision=fp16 reduce_activations_in_fp32=true keep_gathered=inputs",
             "sharding_size=2 dp_size=2 precision=fp16 reduce_gradients_in_fp32=false"});
}

TEST_CASE("the patch embedding and a stem match one rank with every strategy", "[.][8 ranks]") {
  const std::array layouts{"tp_mode=2d tp_size=6", "tp_mode=3d tp_size=8",
                           "tp_size=3 sequence_parallel=true sep_size=2", "tp_mode=2.5d tp_size=8 precision=bf16",
                           "tp_mode=2d tp_size=4 sharding_size=2 sharding_stage=3 num_microbatches=2 "
                           "pp_schedule=zero_bubble"};
  std::size_t turn = 0;
  for (const ConvStrategy& strategy : conv_strategies()) {
    const std::string name = without_spaces(strategy.name);
    for (const char* stem : {"[]", "[5,4] model.image_size=19", "[3,5] model.stem_init=identity"}) {
      check_matches(fmt::format("model.num_hidden_layers=1 conv_strategy={} model.stem_channels={} {}", name, stem,
                                layouts[turn++ % layouts.size()]));
    }
  }
}

TEST_CASE("a few layouts that reach most of the code match one rank", "[.][8 ranks][few]") {
  const std::string small = " model.num_hidden_layers=2 train.batch_size=5";
  for (const std::string& words :
       {awkward() + "tp_mode=2d tp_size=4 model.stem_channels=[3] num_slices=2 precision=bf16",
        dinov2() + "pp_size=2 pp_schedule=zero_bubble num_microbatches=2 sep_size=2 model.freeze_layers=0",
        language_model("gpt2") + "tp_mode=3d tp_size=4 recompute=true optimizer.name=muon",
        language_model("llama") + "sep_size=2 sep_mode=ring_attn sharding_size=2 sharding_stage=3 precision=fp16",
        decoder("qwen3_moe") + "dp_size=2 ep_size=2 tp_size=2 lora.r=3 lora.dropout=0.2",
        decoder("mixtral") + "sharding_size=3 ep_size=3"})
    check_matches(words + small);
}

TEST_CASE("square and cubic grids of three match one rank", "[.][27 ranks]") {
  check_all(
      {"tp_mode=2d tp_size=9", "tp_mode=2.5d tp_size=18",
       "tp_mode=3d tp_size=27 train.batch_size=100 num_microbatches=4 model.patch_size=4 model.num_hidden_layers=2"});
}

// VIT_TEST_SEED draws other cases.
class Draw {
 public:
  Draw() {
    const char* seed = std::getenv("VIT_TEST_SEED");
    random_.seed(seed != nullptr ? std::stoul(seed) : 1);
  }

  int operator()(int least, int most) { return least + static_cast<int>(random_() % (most - least + 1)); }

  // Each key with a value from its range.
  std::string keys(const std::vector<std::tuple<const char*, int, int>>& ranges) {
    std::string words;
    for (const auto& [key, least, most] : ranges) words += fmt::format(" {}={}", key, (*this)(least, most));
    return words;
  }

 private:
  std::mt19937 random_;
};

struct DrawnLayout {
  std::string words;  // with the sizes that all families share, except the width
  int heads;
};

// Options that are not drawn take turns, by the case's `number`.
DrawnLayout draw_layout(Draw& draw, int number) {
  const Mode& mode = modes()[draw(0, static_cast<int>(modes().size()) - 1)];
  std::vector<int> grid(mode.axes.size());
  int tp = 1;
  for (int& size : grid) tp *= size = draw(1, 3);
  std::vector<std::string> order{"dp", "pp", "sharding", "sep", "tp"};
  for (int i = 1; i < 5; ++i) std::swap(order[i], order[draw(0, i)]);
  const std::array<int, 6> sizes{draw(1, 3), draw(1, 2), draw(1, 2), draw(1, 3), draw(0, 3), draw(1, 5)};
  const auto [pp, dp, sharding, sep, schedule, heads] = sizes;
  if (tp * pp * dp * sharding * sep > world().size()) return draw_layout(draw, number);
  const int chunks = schedule == 2 ? 2 : 1;
  std::string words = fmt::format(
      "tp_mode={} sequence_parallel={} tp_size={} tp_grid=[{}] topo_order=[{}] pp_size={} dp_size={} "
      "sharding_size={} sep_size={} pp_schedule={} virtual_pp_size={}",
      mode.name, mode.sequence_parallel, tp, fmt::join(grid, ","), fmt::join(order, ","), pp, dp, sharding, sep,
      std::array{"gpipe", "1f1b", "interleaved", "zero_bubble"}[schedule], chunks);
  words += draw(0, 1) == 1 ? " sep_mode=ring_attn" : "";
  words += draw(0, 1) == 1 ? " recompute=true" : "";
  words += fmt::format(" num_slices={} keep_gathered={}", 1 + number % 3,
                       std::array{"none", "inputs", "weights", "all"}[number / 3 % 4]);
  words += number % 5 == 0 ? " train.weight_average=0.5" : "";
  words += draw.keys({{"sharding_stage", 1, 3},
                      {"num_microbatches", 1, 5},
                      {"train.batch_size", 1, 14},
                      {"model.num_hidden_layers", pp * chunks, pp * chunks + 2}});
  return {words, heads};
}

TEST_CASE("drawn shapes, grids and orders match one rank", "[.][12 ranks]") {
  Draw draw;
  for (int number = 0; number < 60; ++number) {
    auto [words, heads] = draw_layout(draw, number);
    words += fmt::format(" model.num_attention_heads={}", heads);
    words += number % 2 == 0 ? " model.drop_path_rate=0.4" : "";
    words += draw.keys({{"model.hidden_size", 10, 50},
                        {"model.intermediate_size", 1, 60},
                        {"model.patch_size", 5, 20},
                        {"model.num_labels", 2, 12}});
    if (draw(0, 3) == 0) words += " model.stem_channels=[3] model.image_size=9 model.patch_size=4";
    if (draw(0, 1) == 0) words += " conv_strategy=" + without_spaces(conv_strategies()[draw(0, 15)].name);
    check_matches(words);
  }
}

TEST_CASE("drawn shapes of GPT-2 and Llama match one rank", "[.][12 ranks]") {
  Draw draw;
  const int cases = test_device() == "cpu" ? 36 : 12;  // the GPU emulator takes several times as long for each
  for (int number = 0; number < cases; ++number) {
    auto [words, heads] = draw_layout(draw, number);
    const bool is_gpt2 = number % 2 == 0;
    words += draw(0, 1) == 0 ? " model.tie_word_embeddings=true" : " model.tie_word_embeddings=false";
    // A vocabulary in the hundreds makes the head cost several blocks, so that the last chunk may hold none.
    words += draw.keys({{"model.vocab_size", 4, draw(0, 3) == 0 ? 400 : 40},
                        {"data.sequence_length", 2, 19},
                        {"model.intermediate_size", 1, 60}});
    if (is_gpt2) {
      words += fmt::format(" model.num_attention_heads={} model.hidden_size={}", heads, round_up(draw(10, 50), heads));
    } else {
      words += fmt::format(" model.num_key_value_heads={} model.num_attention_heads={}", heads, heads * draw(1, 3));
      words += fmt::format(" model.head_dim={}", 2 * draw(1, 5));
      words += draw.keys({{"model.hidden_size", 10, 50}});
      words += draw(0, 1) == 0 ? " model.attention_bias=true model.mlp_bias=true" : "";
    }
    check_matches(language_model(is_gpt2 ? "gpt2" : "llama") + words);
  }
}

TEST_CASE("drawn shapes with documents, windows, adapters and experts match one rank", "[.][12 ranks]") {
  Draw draw;
  for (int number = 0; number < (test_device() == "cpu" ? 35 : 10); ++number) {
    auto [words, heads] = draw_layout(draw, number);
    const std::string type = std::array{"mixtral", "qwen3_moe", "qwen3", "mixtral", "gpt2"}[number % 5];
    if (type == "qwen3_moe") words += " model.mlp_only_layers=[]";
    words += draw.keys({{"data.sequence_length", 2, 19}});
    if (type == "gpt2" || draw(0, 2) == 0)
      words += draw.keys({{"lora.r", 1, 9}}) + (draw(0, 1) == 0 ? " lora.dropout=0.3" : "");
    if (type != "gpt2") words += draw.keys({{"model.sliding_window", 2, 25}, {"model.hidden_size", 10, 50}});
    if (type == "mixtral" || type == "qwen3_moe") {
      const int replicas = job_of(decoder(type) + words).mesh.size(data_axes());
      words += fmt::format(" ep_size={}", std::gcd(replicas, std::array{4, 4, 2, 1}[draw(0, 3)]));
      words += draw.keys(
          {{"model.num_experts", 3, 9}, {"model.num_experts_per_tok", 2, 3}, {"model.intermediate_size", 1, 40}});
    }
    check_matches(decoder(type) + words);
  }
}

// A router of zeros ties all experts, so every token takes the first two.
TEST_CASE("any routing matches one rank", "[.][8 ranks]") {
  for (const std::string layout :
       {"dp_size=8 ep_size=8", "dp_size=3 sharding_size=2 ep_size=6 sharding_stage=3 train.batch_size=2",
        "sharding_size=4 ep_size=2 tp_mode=2d tp_size=2 tp_grid=[2,1] sharding_stage=2 recompute=true",
        "dp_size=2 ep_size=2 tp_mode=3d tp_size=4 num_slices=2 model.num_experts=2 precision=bf16",
        "dp_size=2 ep_size=2 sep_size=2 model.freeze_layers=1 model.num_experts=2 precision=fp16"})
    check_matches(decoder("mixtral") + layout, 3);
  on_layout(decoder("mixtral") + "dp_size=4 ep_size=4", [](const Job& job, const World& ranks) {
    Launch launch(job, ranks, ranks.connector());
    Parameters& parameters = launch.worker().context().parameters;
    for (const Parameter& one : parameters.all()) {
      if (one.spec.name.ends_with(".gate.weight")) parameters.set(one, std::vector<float>(one.value.size()));
    }
    const Verdict verdict = compare_with_one_rank(job, ranks, launch, 1);
    if (ranks.rank() == 0) CHECK(verdict.passed());
    for (const Parameter& one : parameters.all()) {
      if (one.spec.training.is_statistic) CHECK(parameters.download(one.value) == std::vector<float>{1, 1, 0, 0, 0, 0});
    }
  });
}

TEST_CASE("adapters of image models, with whole modules, match one rank", "[.][8 ranks]") {
  check_matches("lora.r=3 lora.dropout=0.2 tp_mode=3d tp_size=8 train.weight_average=0.5");
  check_matches(
      "lora.r=8 lora.target_modules=[query,fc2] lora.modules_to_save=[layernorm_after] tp_mode=2d tp_size=4 sep_size=2 "
      "precision=bf16");
  check_matches(
      dinov2() +
      "lora.r=2 lora.modules_to_save=[projection] pp_size=2 pp_schedule=zero_bubble sharding_size=3 sharding_stage=3");
}

TEST_CASE("GPT-2 and Llama match one rank in every mode, schedule and ZeRO stage", "[.][8 ranks]") {
  for (const std::string type : {"gpt2", "llama"}) {
    for (const std::string layout :
         {"tp_size=3 sequence_parallel=true sep_size=2 sep_mode=ring_attn", "sep_size=3 recompute=true precision=fp16",
          "sep_size=4 sep_mode=ring_attn precision=bf16", "sep_size=7 sep_mode=ring_attn data.sequence_length=5",
          "tp_mode=2d tp_size=6 train.batch_size=27 num_slices=3", "tp_mode=2.5d tp_size=8",
          "tp_mode=3d tp_size=8 precision=bf16", "pp_size=3 num_microbatches=3 pp_schedule=gpipe sharding_size=2",
          "pp_size=2 num_microbatches=4 tp_size=2 sharding_size=2 sharding_stage=2 precision=fp16",
          "pp_size=2 num_microbatches=2 pp_schedule=interleaved virtual_pp_size=2 dp_size=3",
          "num_microbatches=3 pp_schedule=zero_bubble tp_mode=2d tp_size=4 sharding_size=2 sharding_stage=3"}) {
      check_matches(language_model(type) + layout);
    }
  }
}

TEST_CASE("DINOv2 matches one rank, also where its tokens are split", "[.][8 ranks]") {
  for (const std::string layout :
       {"tp_size=3 sequence_parallel=true sep_size=2 sep_mode=ring_attn",
        "sep_size=7 model.patch_size=16 precision=fp16",
        "tp_mode=2d tp_size=6 train.batch_size=27 num_slices=3 recompute=true", "tp_mode=2.5d tp_size=8",
        "tp_mode=3d tp_size=8 precision=bf16 train.batch_size=3",
        "pp_size=2 num_microbatches=3 pp_schedule=zero_bubble tp_size=2 sharding_size=2 sharding_stage=3"}) {
    check_matches(dinov2() + layout);
  }
}

TEST_CASE("frozen layers, their rates and class weights match one rank", "[.][8 ranks]") {
  const std::string tuned = "optimizer.layer_decay=0.7 model.num_hidden_layers=4 ";
  const std::string images = tuned + "train.class_weights=balanced optimizer.head_lr=0.05 ";
  const std::array models{awkward() + images, dinov2() + images, language_model("gpt2") + tuned,
                          language_model("llama") + tuned};
  const std::array layouts{
      "tp_mode=3d tp_size=8 num_slices=2", "pp_size=3 num_microbatches=3 sharding_size=2 train.weight_average=0.5",
      "tp_mode=2d tp_size=4 sharding_size=2 sharding_stage=3 recompute=true precision=bf16",
      "pp_size=2 num_microbatches=2 pp_schedule=zero_bubble sep_size=2 sharding_size=2 sharding_stage=2"};
  std::size_t turn = 0;
  for (const std::string& model : models) {
    for (const std::string frozen : {"0", "3", "all"}) {
      const std::string words =
          fmt::format("{}model.freeze_layers={} {}", model, frozen, layouts[turn++ % layouts.size()]);
      const bool is_tied = model.starts_with("model.type=gpt2");
      check_matches(words + (is_tied && frozen == "all" ? " model.tie_word_embeddings=false" : ""));
    }
  }
}

// Each rank also trains the whole model alone, and compares how its own shards have moved.
void check_updates_match(const std::string& words) {
  on_layout(words, [&](const Job& job, const World& ranks) {
    using Weights = std::map<std::string, std::vector<float>>;
    const auto moves = [](Launch& launch) {
      const Parameters& parameters = launch.worker().context().parameters;
      Weights moved;
      for (const Parameter& one : parameters.all()) moved[one.spec.name] = parameters.download(one.value);
      Loader loader = launch.loader(Phase::training);
      for (Index step = 1; step <= 3; ++step) launch.worker().step(loader.get(step - 1), step, 0.01);
      for (const Parameter& one : parameters.all()) {
        std::vector<float>& own = moved[one.spec.name];
        std::ranges::transform(parameters.download(one.value), own, own.begin(), std::minus<>());
      }
      return moved;
    };
    Launch launch(job, ranks, ranks.connector());
    Weights got = moves(launch);
    CHECK(launch.worker().footprint().sent == dry_run(job, ranks.rank()).sent);

    Config config = job.config;
    config.parallel = {};
    config.device = Device::cpu;
    Job whole(*job.model, config, 1);
    whole.data = job.data;
    const World alone = World::alone();
    Launch reference(whole, alone, {});
    Weights wanted = moves(reference);
    for (const Parameter& one : launch.worker().context().parameters.all()) {
      INFO(one.spec.name);
      Index mismatches = 0;
      for (Index i = 0; i < one.value.size(); ++i) {
        const Index element =
            (one.rows.begin + i / one.cols.size()) * one.spec.cols.size() + one.cols.begin + i % one.cols.size();
        mismatches += std::abs(got[one.spec.name][i] - wanted[one.spec.name][element]) < 2e-5 ? 0 : 1;  // of about 6e-3
      }
      CHECK(mismatches == 0);
    }
  });
}

TEST_CASE("Muon's updates match one rank's", "[.][8 ranks]") {
  const std::string muon = "optimizer.name=muon optimizer.eps=0.001 ";
  check_updates_match(muon + "tp_mode=2d tp_size=6");
  check_updates_match(muon + "tp_mode=3d tp_size=8 model.stem_channels=[5,4] optimizer.muon_convolutions=true");
  check_updates_match(muon + "tp_size=2 sharding_size=2 sharding_stage=3 pp_size=2 optimizer.muon_convolutions=true");
  check_updates_match(muon + "tp_size=7 model.freeze_layers=1");
  check_updates_match(language_model("gpt2") + muon + "tp_mode=2.5d tp_size=8");
  check_updates_match(language_model("llama") + muon + "tp_mode=3d tp_size=4 sharding_size=2 sharding_stage=3");
  check_updates_match(language_model("llama") + muon + "pp_size=2 num_microbatches=2 dp_size=2 sharding_size=2");
  check_matches(muon + "tp_size=2 dp_size=3 precision=bf16 train.weight_average=0.5", 3);
}

TEST_CASE("a head that works in several chunks of rows matches one rank", "[.][8 ranks]") {
  const std::string large =
      "model.vocab_size=66001 model.hidden_size=10 model.num_hidden_layers=1 model.max_position_embeddings=129 "
      "data.sequence_length=129 train.batch_size=3 ";
  // Where two ranks split the samples, the first has two chunks and the second has one.
  for (const std::string& words : {language_model("gpt2") + large + "tp_mode=2d tp_size=4",
                                   language_model("llama") + large + "tp_mode=3d tp_size=8 train.batch_size=7",
                                   language_model("llama") + large + "sharding_size=2 sharding_stage=3"}) {
    int chunks = 0;
    for_each_operation(job_of(words), 0,
                       [&](const Op& op) { chunks += std::holds_alternative<CrossEntropy>(op) ? 1 : 0; });
    INFO(words);
    CHECK(chunks > 1);
    check_matches(words, 1);
  }
}

// Before each step, the comparison with one rank looks at every copy of a weight, and the last stage's is one of them.
TEST_CASE("a tied table on 3 stages with ZeRO stage 3 matches one rank, and its copies stay equal", "[.][8 ranks]") {
  const std::string tied =
      "model.tie_word_embeddings=true pp_size=3 num_microbatches=3 sharding_size=2 sharding_stage=3 ";
  for (const std::string& words :
       {language_model("gpt2") + tied, language_model("llama") + tied + "pp_schedule=zero_bubble precision=bf16"}) {
    CHECK(std::ranges::count(job_of(words).parameters().back(), true, &ParameterSpec::is_copy) == 1);
    check_matches(words, 5);
  }
}

TEST_CASE("a vocabulary of 7 tokens on 9 ranks matches one rank", "[.][12 ranks]") {
  for (const std::string type : {"gpt2", "llama"}) {
    for (const std::string grid : {"tp_mode=1d", "tp_mode=2d", "tp_mode=2d tp_grid=[1,9]"})
      check_matches(language_model(type) + "model.vocab_size=7 tp_size=9 " + grid);
  }
}

TEST_CASE("one key head on 4 ranks matches one rank", "[.][8 ranks]") {
  for (const std::string layout : {"tp_size=4", "tp_mode=2d tp_size=4", "sep_size=4", "sep_size=4 sep_mode=ring_attn"})
    check_matches(language_model("llama") + "model.num_key_value_heads=1 " + layout);
}

TEST_CASE("topo_order changes no bit of the run", "[.][12 ranks]") {
  std::vector<std::vector<double>> runs;
  for (const std::string order : {"pp_first", "sharding_first", "[tp,sharding,pp,dp]"}) {
    on_layout("dp_size=3 sharding_size=2 tp_size=2 topo_order=" + order, [&](const Job& job, const World& ranks) {
      Launch launch(job, ranks, ranks.connector());
      Loader loader = launch.loader(Phase::training);
      runs.emplace_back();
      for (Index step = 1; step <= 4; ++step)
        runs.back().push_back(launch.worker().step(loader.get(step - 1), step, 0.01).loss);
      CHECK(runs.back() == runs.front());
    });
  }
}

TEST_CASE("evaluation scores each image once, also where ranks have none", "[.][8 ranks]") {
  const ImageSplits data = generate_images(32, 10, 7);
  std::vector<Totals> scores;
  for (const std::string words :
       {"", "dp_size=3", "dp_size=2 pp_size=2 num_microbatches=3 train.batch_size=6",
        "tp_mode=3d tp_size=8 train.batch_size=2", "tp_mode=2d tp_size=4 train.batch_size=5 num_slices=2",
        "sep_size=2 tp_size=2 sequence_parallel=true"}) {
    on_layout(words, [&](const Job& job, const World& ranks) {
      Launch launch(job, ranks, ranks.connector());
      Loader loader =
          launch.worker().loader(image_batches(*data.train, job.config, Phase::evaluation), Phase::evaluation);
      scores.push_back(launch.worker().evaluate(loader));
      CHECK(loss_of_logits(job, ranks, launch.worker(), *data.train) == scores.back().loss);
      CHECK(scores.back().targets == 7);
      CHECK(scores.back().correct == scores.front().correct);
      CHECK(std::abs(scores.back().loss / scores.front().loss - 1) < 1e-5);
    });
  }
}

// Leaves out the sums of one kind of collective.
class Forgetful final : public Transport {
 public:
  Forgetful(std::unique_ptr<Transport> inner, Collective::Kind kind) : inner_(std::move(inner)), kind_(kind) {}

  int start(const Collective& collective) override {
    return collective.kind == kind_ && collective.data.dtype == DType::f32 ? inner_->start(std::span<const Message>())
                                                                           : inner_->start(collective);
  }
  int start(std::span<const Message> messages) override { return inner_->start(messages); }
  void wait(int ticket) override { inner_->wait(ticket); }

 private:
  std::unique_ptr<Transport> inner_;
  Collective::Kind kind_;
};

TEST_CASE("verify fails when a reduction is missing", "[.][8 ranks]") {
  using enum Collective::Kind;
  for (const auto& fault : {std::pair{"dp_size=2", all_reduce},
                            {"tp_mode=2d tp_size=2 tp_grid=[2,1] precision=bf16", reduce_scatter},
                            {"sharding_size=2 sharding_stage=2", reduce_scatter}}) {
    on_layout(fault.first, [&](const Job& job, const World& ranks) {
      const Connect connect = [&](const std::vector<int>& members) {
        return std::make_unique<Forgetful>(ranks.connector()(members), fault.second);
      };
      CHECK_THROWS_AS(verify(job, ranks, connect), RunError);
    });
  }
}

}  // namespace
}  // namespace vit::test
