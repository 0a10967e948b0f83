// What a run leaves in output.dir, for those who write it and those who read it.
#pragma once

namespace vit {

inline constexpr const char* kConfigFile = "config.yaml";  // each checkpoint has one too
inline constexpr const char* kMetricsFile = "metrics.jsonl";
inline constexpr const char* kRanksFile = "ranks.json";
inline constexpr const char* kConfusionFile = "confusion.json";
inline constexpr const char* kTraceFile = "trace.json";
inline constexpr const char* kModelFolder = "model";

}  // namespace vit
