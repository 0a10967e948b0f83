// The `parallel` section of the config.
#pragma once

#include <optional>
#include <string>
#include <vector>

#include "kernels/range.hpp"

namespace vit {

enum class PipelineKind : std::uint8_t { gpipe, one_f_one_b, interleaved, zero_bubble };
enum class SepMode : std::uint8_t { all_to_all, ring_attn };

// What a rank keeps of the operands that it has gathered, rather than gathering them again.
struct KeepGathered {
  bool inputs = false;   // from forward until backward
  bool weights = false;  // for a whole step

  bool operator==(const KeepGathered&) const = default;
};

struct ParallelConfig {  // NOLINT(clang-analyzer-optin.performance.Padding): it follows the order of the keys
  std::string tp_mode = "1d";
  Index tp_size = 1;
  std::optional<Index> tp_depth;
  std::optional<std::vector<Index>> tp_grid;
  bool sequence_parallel = false;
  Index pp_size = 1;
  Index num_microbatches = 1;
  PipelineKind pp_schedule = PipelineKind::one_f_one_b;
  Index virtual_pp_size = 1;
  Index sharding_size = 1;
  Index sharding_stage = 1;
  Index sep_size = 1;
  SepMode sep_mode = SepMode::all_to_all;
  Index ep_size = 1;
  std::optional<Index> dp_size;
  std::vector<std::string> topo_order{"pp", "dp", "sharding", "sep", "tp"};
  std::string conv_strategy = "auto";
  bool recompute = false;
  KeepGathered keep_gathered;
  std::optional<Index> num_slices;
  bool reduce_activations_in_fp32 = false;
  bool reduce_gradients_in_fp32 = true;
  std::optional<std::string> machine;
  std::optional<double> timeout_seconds = 1800;
};

}  // namespace vit
