#include <nlohmann/json.hpp>

#include "apps/jobs.hpp"
#include "lib/base/json.hpp"
#include "lib/engine/evaluation.hpp"
#include "lib/engine/launch.hpp"

namespace vit {
namespace {

class EvalCommand final : public Command {
 public:
  About about() const override { return {.name = "eval", .summary = "Score a trained model", .uses_ranks = true}; }

  void declare(Options& options) override { model_.declare(options); }

  int run(const ConfigArguments& arguments, const World& world) const override {
    TrainedModel trained = read_trained_model(arguments, model_.folder, world);
    const std::shared_ptr<const Data> data = open_data_to_score(trained, world);
    const Job job = evaluation_job(trained, data, world);
    Launch launch(job, world, world.connector());
    launch.check_data();
    launch.warn();
    if (!model_.json) launch.introduce_inputs();

    Loader loader = launch.loader(Phase::evaluation);
    const std::unique_ptr<Scorer> scorer = job.data->scorer(job.config);
    Totals totals;
    World::guard([&] { totals = evaluate(job, world, launch.worker(), loader, *scorer); });
    require_finite_logits(totals, job.config);

    const EvalRecord record(job.task(), trained.knows_data ? DataSplit::train : data->listing().scored, totals,
                            *scorer);
    nlohmann::ordered_json json{{"model", job.source.adapter ? job.source.adapter->folder : job.source.folder}};
    record.add_fields(json);
    scorer->add_fields(json);
    answer(world, (model_.json ? json_line(json) : scorer->table() + "\n" + record.text()) + "\n");
    return 0;
  }

 private:
  ModelArguments model_;
};

}  // namespace

std::unique_ptr<Command> eval_command() { return std::make_unique<EvalCommand>(); }

}  // namespace vit
