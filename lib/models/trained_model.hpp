// For the commands that use a trained model: which model that is, and which data it is scored on.
#pragma once

#include "lib/engine/run_record.hpp"

namespace vit {

struct TrainedModel {
  Config config;  // `model.init_from` is the model's folder, and the keys that are not given follow it and its run
  StoredModel model;
  std::optional<RunRecord> run;  // that has trained it, if that is known. Its `data.path` starts from here
  bool knows_data = false;       // whether it is scored on files among the run's training data. Only rank 0 can tell
};

// The model is that of `folder`, or else that of the run in `output.dir`, or else `model.init_from`'s.
TrainedModel load_trained_model(Config given, const std::optional<std::string>& folder);

// Opens the data to score, and completes the config. That is all of the data, unless it has a split to score, or is
// what the model's run has trained on. All ranks call this, and throw InputError rather than
// take training data for a part that was held out.
std::shared_ptr<const Data> open_data_to_score(TrainedModel& trained, const World& world);

}  // namespace vit
