// What a run leaves in output.dir, for those who write it and those who read it.
#pragma once

#include <array>

namespace vit {

inline constexpr const char* kConfigFile = "config.yaml";  // each checkpoint has one too
inline constexpr const char* kRecordFile = "record.json";  // likewise
inline constexpr const char* kMetricsFile = "metrics.jsonl";
inline constexpr const char* kRanksFile = "ranks.json";
inline constexpr const char* kConfusionFile = "confusion.json";
inline constexpr const char* kTraceFile = "trace.json";
inline constexpr const char* kModelFolder = "model";
inline constexpr const char* kBestFolder = "best";
inline constexpr const char* kAdapterFolder = "adapter";
inline constexpr const char* kBestAdapterFolder = "best_adapter";

// In an adapter's folder.
inline constexpr const char* kAdapterFile = "adapter_config.json";
inline constexpr const char* kAdapterRecordFile = "vit_train.json";  // in one that a run has written
inline constexpr const char* kAdapterWeightsFile = "adapter_model.safetensors";

// In a model's folder.
inline constexpr const char* kModelFile = "config.json";
inline constexpr const char* kPreprocessorFile = "preprocessor_config.json";
inline constexpr const char* kScoreFile = "score.json";  // in the best model's
inline constexpr const char* kGenerationFile = "generation_config.json";
inline constexpr std::array kTokenizerFiles{
    "tokenizer.json", "tokenizer_config.json", "special_tokens_map.json", "added_tokens.json", "vocab.json",
    "merges.txt",     "tokenizer.model",       "chat_template.jinja"};

}  // namespace vit
