// Runs of formats 1 and 2, which have no record. No other code knows of them.
#pragma once

#include "lib/models/stored_run.hpp"

namespace vit {

// The record of a checkpoint's or a run's folder, if it is of such a run.
std::optional<RunRecord> migrate_record(const std::string& folder);

// All ranks call this. For such a run, it throws InputError unless the job reads the data that the run has read.
void require_data_of_older_run(const StoredRun& run, const Job& job, const World& world);

}  // namespace vit
