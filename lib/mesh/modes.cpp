#include "lib/mesh/modes.hpp"

namespace vit {

const std::vector<Mode>& modes() {
  using enum Role;
  using enum Stored;
  // clang-format off
  static const std::vector<Mode> table{
      //         axis      first matmul           second matmul
      {"1d",   {{"tp",     {n, whole},             {k, whole}}}},
      {"1d",   {{"tp",     {n, split_on_tokens},   {k, split_on_tokens}}}, /*sequence_parallel=*/true},
      {"2d",   {{"row",    {r, split_on_k},        {r, split_on_k}},
                {"col",    {n, split_on_k},        {k, split_on_n}}}},
      {"2.5d", {{"depth",  {r, whole},             {r, whole}},
                {"row",    {r, split_on_k},        {r, split_on_k}},
                {"col",    {n, split_on_k},        {k, split_on_n}}}},
      {"3d",   {{"output", {k, split_on_samples},  {n, split_on_samples}},
                {"input",  {n, split_on_samples},  {k, split_on_samples}},
                {"weight", {r, split_on_k},        {r, split_on_k}}}},
  };
  // clang-format on
  return table;
}

const Mode* find_mode(std::string_view name, bool sequence_parallel) {
  for (const Mode& mode : modes()) {
    if (mode.name == name && mode.sequence_parallel == sequence_parallel) return &mode;
  }
  return nullptr;
}

}  // namespace vit
