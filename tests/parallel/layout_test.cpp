#include <fmt/format.h>
#include <fmt/ranges.h>

#include <random>

#include "lib/train/evaluation.hpp"
#include "lib/train/verify.hpp"
#include "tests/support/catch.hpp"
#include "tests/support/helpers.hpp"

namespace vit::test {
namespace {

// Runs work(job, its world) on as many ranks as the layout needs, while the others wait.
void on_layout(const std::string& words, const std::function<void(const Job&, const World&)>& work) {
  INFO(words);
  const Job job(config_of(awkward() + words), std::nullopt);
  REQUIRE(job.mesh.ranks() <= world().size());
  try {
    if (world().rank() < job.mesh.ranks()) work(job, world().first(job.mesh.ranks()));
  } catch (const std::exception& error) {
    World::guard([&] { throw std::runtime_error(words + ": " + error.what()); });
  }
  world().together([] {});
}

// The logits that rank 0 gathers must give the loss that the ranks add up without them.
double loss_of_logits(const Job& job, const World& ranks, Worker& worker, const Dataset& images) {
  Loader loader = worker.loader(images, Loader::Use::evaluation);
  double loss = 0;
  const Totals totals = evaluate_logits(job, ranks, worker, loader, [&](Index image, std::span<const float> logits) {
    double sum = 0;
    for (const double logit : logits) sum += std::exp(logit - logits[images.label(image)]);
    loss += std::log(sum);
  });
  if (ranks.rank() == 0) CHECK(std::abs(loss / totals.loss - 1) < 1e-5);
  return totals.loss;
}

// For a decay of a half, after two steps. The third step's weights count 4 in 7, whichever rank holds them.
void check_average(const Job& job, const World& ranks, Launch& launch) {
  Worker& worker = launch.worker();
  Parameters& parameters = worker.context().parameters;
  const auto download = [&](const Slot& slot) {
    std::vector<std::vector<float>> shards;
    shards.reserve(slot.shards.size());
    for (const Tensor& shard : slot.shards) shards.push_back(parameters.download(shard));
    return shards;
  };
  const std::vector<Slot>& slots = worker.optimizer().slots();
  const auto before = download(slots.back());
  Loader loader = worker.loader(*launch.data().train, Loader::Use::training);
  worker.step(loader.get(2), 3, 0.01);
  const auto weights = download(slots.front());
  const auto average = download(slots.back());
  bool follows = true;
  for (std::size_t i = 0; i < weights.size(); ++i) {
    for (std::size_t j = 0; j < weights[i].size(); ++j)
      follows &= std::abs(average[i][j] - (3.0 * before[i][j] + 4.0 * weights[i][j]) / 7) < 1e-6;
  }
  CHECK(follows);

  const Data data = generate_data(job.config.model.image_size, job.config.model.num_labels, 5);
  double averaged = 0;
  worker.optimizer().with_average([&] { averaged = loss_of_logits(job, ranks, worker, *data.train); });
  CHECK((download(slots.front()) == weights));
  for (std::size_t i = 0; i < average.size(); ++i) parameters.set(parameters.all()[i], average[i]);
  parameters.publish();
  CHECK(loss_of_logits(job, ranks, worker, *data.train) == averaged);
}

// The loss, the gradient norm and every raw gradient agree with one rank, and replicas agree to the bit.
void check_matches(const std::string& words) {
  on_layout(words, [](const Job& job, const World& ranks) {
    Launch launch(job, ranks, ranks.connector());
    const Verdict verdict = compare_with_one_rank(job, ranks, launch, 2);
    CHECK(launch.worker().footprint().sent == rehearse(job, ranks.rank()).sent);
    if (job.config.train.weight_average) check_average(job, ranks, launch);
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
    for (const char* stem : {"[]", "[5,4] model.image_size=19"}) {
      check_matches(fmt::format("model.num_hidden_layers=1 conv_strategy={} model.stem_channels={} {}", name, stem,
                                layouts[turn++ % layouts.size()]));
    }
  }
}

TEST_CASE("square and cubic grids of three match one rank", "[.][27 ranks]") {
  check_all(
      {"tp_mode=2d tp_size=9", "tp_mode=2.5d tp_size=18",
       "tp_mode=3d tp_size=27 train.batch_size=100 num_microbatches=4 model.patch_size=4 model.num_hidden_layers=2"});
}

// VIT_TEST_SEED draws other cases.
TEST_CASE("drawn shapes, grids and orders match one rank", "[.][12 ranks]") {
  const char* seed = std::getenv("VIT_TEST_SEED");
  std::mt19937 random(seed != nullptr ? std::stoul(seed) : 1);
  const auto draw = [&](int least, int most) { return least + static_cast<int>(random() % (most - least + 1)); };
  for (int done = 0; done < 60;) {
    const Mode& mode = modes()[random() % modes().size()];
    std::vector<int> grid(mode.axes.size());
    int tp = 1;
    for (int& size : grid) tp *= size = draw(1, 3);
    std::vector<std::string> order{"dp", "pp", "sharding", "sep", "tp"};
    for (int i = 1; i < 5; ++i) std::swap(order[i], order[draw(0, i)]);
    const std::array<int, 6> sizes{draw(1, 3), draw(1, 2), draw(1, 2), draw(1, 3), draw(0, 3), draw(1, 5)};
    const auto [pp, dp, sharding, sep, schedule, heads] = sizes;
    if (tp * pp * dp * sharding * sep > world().size()) continue;
    const int chunks = schedule == 2 ? 2 : 1;
    std::string words = fmt::format(
        "tp_mode={} sequence_parallel={} tp_size={} tp_grid=[{}] topo_order=[{}] pp_size={} dp_size={} "
        "sharding_size={} sep_size={} pp_schedule={} virtual_pp_size={} model.num_attention_heads={}",
        mode.name, mode.sequence_parallel, tp, fmt::join(grid, ","), fmt::join(order, ","), pp, dp, sharding, sep,
        std::array{"gpipe", "1f1b", "interleaved", "zero_bubble"}[schedule], chunks, heads);
    words += draw(0, 1) == 1 ? " sep_mode=ring_attn" : "";
    words += draw(0, 1) == 1 ? " recompute=true" : "";
    words += done % 2 == 0 ? " model.drop_path_rate=0.4" : "";
    words += fmt::format(" num_slices={} keep_gathered={}", 1 + done % 3,
                         std::array{"none", "inputs", "weights", "all"}[done / 3 % 4]);
    words += done % 5 == 0 ? " train.weight_average=0.5" : "";
    for (const auto& [key, least, most] : {std::tuple{"sharding_stage", 1, 3},
                                           {"num_microbatches", 1, 5},
                                           {"train.batch_size", 1, 14},
                                           {"model.num_hidden_layers", pp * chunks, pp * chunks + 2},
                                           {"model.hidden_size", 10, 50},
                                           {"model.intermediate_size", 1, 60},
                                           {"model.patch_size", 5, 20},
                                           {"model.num_labels", 2, 12}}) {
      words += fmt::format(" {}={}", key, draw(least, most));
    }
    if (draw(0, 3) == 0) words += " model.stem_channels=[3] model.image_size=9 model.patch_size=4";
    if (draw(0, 1) == 0) words += " conv_strategy=" + without_spaces(conv_strategies()[draw(0, 15)].name);
    check_matches(words);
    ++done;
  }
}

TEST_CASE("topo_order changes no bit of the run", "[.][12 ranks]") {
  std::vector<std::vector<double>> runs;
  for (const std::string order : {"pp_first", "sharding_first", "[tp,sharding,pp,dp]"}) {
    on_layout("dp_size=3 sharding_size=2 tp_size=2 topo_order=" + order, [&](const Job& job, const World& ranks) {
      Launch launch(job, ranks, ranks.connector());
      Loader loader = launch.worker().loader(*launch.data().train, Loader::Use::training);
      runs.emplace_back();
      for (Index step = 1; step <= 4; ++step)
        runs.back().push_back(launch.worker().step(loader.get(step - 1), step, 0.01).loss);
      CHECK(runs.back() == runs.front());
    });
  }
}

TEST_CASE("evaluation scores each image once, also where ranks have none", "[.][8 ranks]") {
  const Data data = generate_data(32, 10, 7);
  std::vector<Totals> scores;
  for (const std::string words :
       {"", "dp_size=3", "dp_size=2 pp_size=2 num_microbatches=3 train.batch_size=6",
        "tp_mode=3d tp_size=8 train.batch_size=2", "tp_mode=2d tp_size=4 train.batch_size=5 num_slices=2",
        "sep_size=2 tp_size=2 sequence_parallel=true"}) {
    on_layout(words, [&](const Job& job, const World& ranks) {
      Launch launch(job, ranks, ranks.connector());
      Loader loader = launch.worker().loader(*data.train, Loader::Use::evaluation);
      scores.push_back(launch.worker().evaluate(loader));
      CHECK(loss_of_logits(job, ranks, launch.worker(), *data.train) == scores.back().loss);
      CHECK(scores.back().samples == 7);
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
