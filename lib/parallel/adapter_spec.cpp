#include "lib/parallel/adapter_spec.hpp"

#include <cmath>

namespace vit {

// As in PEFT, B starts at zero, and A with the variance of a uniform draw within 1 / sqrt(inputs).
std::vector<AdapterSpec> adapters_of(const ParameterSpec& weight, Index rank) {
  if (weight.kind != ParameterSpec::Kind::matrix || !weight.block || weight.hub.experts > 0) return {};
  const Split inputs{weight.rows.count, weight.rows.unit, weight.rows.axes - weight.gathered};
  const Axes summed = stage_axes() - data_axes();
  std::vector<AdapterSpec> adapters;
  const auto add = [&](const std::string& tensor, Index cycle, Range columns) {
    const std::string module = tensor.substr(0, tensor.rfind('.'));
    const Split outputs{weight.cols.count, weight.cols.unit / cycle * columns.size(), weight.cols.axes};
    const Initial initial{.deviation = 1 / std::sqrt(3 * static_cast<double>(inputs.size()))};
    adapters.push_back({module,
                        {module + ".lora_A.weight", ParameterSpec::Kind::adapter, inputs, {rank}, summed, {}, initial},
                        {module + ".lora_B.weight", ParameterSpec::Kind::adapter, {rank}, outputs, summed},
                        cycle,
                        columns});
  };
  const std::vector<HubLayout::Part>& parts = weight.hub.parts;
  if (parts.empty() || parts.front().tensor == parts.back().tensor) {
    add(parts.empty() ? weight.name : parts.front().tensor, 1, {0, 1});
    ParameterSpec& b = adapters[0].b;
    for (const HubLayout::Part& part : parts) b.hub.parts.push_back({b.name, part.width, part.first});
    return adapters;
  }
  Index cycle = 0;
  for (const HubLayout::Part& part : parts) cycle += part.width;
  for (Range columns; const HubLayout::Part& part : parts)
    add(part.tensor, cycle, columns = {columns.end, columns.end + part.width});
  return adapters;
}

void merge_adapter(const AdapterSpec& adapter, float scale, const ReadRectangle& read, Range rows, Range cols,
                   std::span<float> shard) {
  const Index rank = adapter.a.cols.size();
  const Index width = adapter.columns.size();
  const Range own = Range{cols.begin / adapter.cycle, cols.end / adapter.cycle}.scaled(width);
  const std::vector<float> a = read(adapter.a, rows, {0, rank});
  const std::vector<float> b = read(adapter.b, {0, rank}, own);
  std::vector<float> sums(own.size());
  for (Index row = 0; row < rows.size(); ++row) {
    std::ranges::fill(sums, 0.0F);
    for (Index r = 0; r < rank; ++r) {
      for (Index col = 0; col < own.size(); ++col) sums[col] += a[row * rank + r] * b[r * own.size() + col];
    }
    for (Index col = 0; col < own.size(); ++col)
      shard[row * cols.size() + col / width * adapter.cycle + adapter.columns.begin + col % width] += scale * sums[col];
  }
}

}  // namespace vit
