#include "lib/nn/initialise.hpp"

#include <cmath>
#include <numbers>

#include "lib/parallel/transpose.hpp"

namespace vit {
namespace {

// FNV-1a
std::uint32_t hash(const std::string& name) {
  std::uint32_t value = 2166136261U;
  for (const char letter : name) value = (value ^ static_cast<unsigned char>(letter)) * 16777619U;
  return value;
}

// Four standard normal numbers, by the Box-Muller transform.
std::array<float, 4> normals(const RandomWords& words) {
  std::array<float, 4> out{};
  for (std::size_t i = 0; i < 4; i += 2) {
    const float radius = std::sqrt(-2 * std::log(static_cast<float>((words[i] >> 8U) + 1) * 0x1p-24F));
    const float angle = static_cast<float>(words[i + 1] >> 8U) * 0x1p-23F * std::numbers::pi_v<float>;
    out[i] = radius * std::cos(angle);
    out[i + 1] = radius * std::sin(angle);
  }
  return out;
}

// The values of a part of a matrix that has `all_cols` columns.
std::vector<float> drawn(const ParameterSpec& spec, const RandomStream& random, Range rows, Range cols,
                         Index all_cols) {
  std::vector<float> values(rows.size() * cols.size(), spec.initial.mean);
  if (spec.initial.deviation == 0) return values;
  const std::uint32_t name = hash(spec.name);
  auto out = values.begin();
  std::array<float, 4> draws{};
  for (Index row = rows.begin; row < rows.end; ++row) {
    for (Index col = cols.begin; col < cols.end; ++col) {
      const Index element = row * all_cols + col;
      if (col == cols.begin || element % 4 == 0) draws = normals(random.draw(name, element / 4));
      *out += draws[element % 4] * static_cast<float>(spec.initial.deviation);
      if (spec.initial.fixed) *out = spec.initial.fixed(row, col).value_or(*out);
      ++out;
    }
  }
  return values;
}

}  // namespace

std::vector<float> initial_values(const Parameter& parameter, std::uint64_t seed) {
  const RandomStream random{seed, Purpose::initial_weights};
  const ParameterSpec& spec = parameter.spec;
  const Range down = parameter.rows;
  const Range across = parameter.cols;
  if (!spec.initial.by_column) return drawn(spec, random, down, across, spec.cols.size());
  return transpose(drawn(spec, random, across, down, spec.rows.size()), across.size(), down.size());
}

}  // namespace vit
