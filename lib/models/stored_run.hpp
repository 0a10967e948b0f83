// Reads a run's record, and decides whether a job continues that run.
#pragma once

#include <functional>

#include "lib/engine/run_record.hpp"

namespace vit {

// Of a checkpoint's or a run's folder. It may lack the model's files. Throws InputError if it is damaged.
RunRecord read_record(const std::string& folder);

// The values of the keys that `wanted` accepts.
std::vector<Setting> settings_of(const Config& config, const std::function<bool(const std::string&)>& wanted);

// The folder of the model that `path` means. Throws InputError unless it has the weights that a LoRA run has adapted.
std::string require_base(const std::optional<std::string>& path, const RunRecord& run);

struct StoredRun {
  std::string folder;  // its newest checkpoint that has a whole record, or else its model
  RunRecord record;
};

// The run in `output.dir`, if it has a checkpoint or a model. All ranks call this, and rank 0 reads for them.
std::optional<StoredRun> find_run(const Config& given, const World& world);

// The config of a job that continues the run. The keys that the user gives neither now nor gave then keep the run's
// values, whatever their defaults would be now. All ranks call this, and throw InputError if it is another experiment.
Config continue_config(Config given, const RunRecord& run, bool changes_lr, const World& world);

}  // namespace vit
