// A job as tables or as JSON, without launching a rank.
#pragma once

#include <optional>
#include <ostream>

#include "lib/train/job.hpp"

namespace vit {

// What to change, if a rank needs more than the `bytes` that `holder` has.
std::optional<std::string> memory_advice(const Job& job, Index bytes, const std::string& holder);

void describe_as_table(const Job& job, std::optional<int> ranks_per_host, std::ostream& out);
void describe_as_json(const Job& job, std::optional<int> ranks_per_host, std::ostream& out);

}  // namespace vit
