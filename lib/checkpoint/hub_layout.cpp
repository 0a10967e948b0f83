#include "lib/checkpoint/hub_layout.hpp"

#include "lib/parallel/transpose.hpp"

namespace vit {

HubMapping::HubMapping(const ParameterSpec& spec)
    : layout_(spec.hub),
      is_vector_(spec.kind == ParameterSpec::Kind::vector),
      rows_(spec.rows.size() / std::max<Index>(spec.hub.experts, 1)) {
  if (layout_.parts.empty()) layout_.parts.push_back({spec.name, spec.cols.size()});
  for (const HubLayout::Part& part : layout_.parts) cycle_ += part.width;
  std::map<std::string, Index> outputs;
  for (const HubLayout::Part& part : layout_.parts) outputs[part.tensor] += spec.cols.size() / cycle_ * part.width;
  for (const HubLayout::Part& part : layout_.parts) outputs_.push_back(outputs[part.tensor]);
  for (Index expert = 0; expert < std::max<Index>(layout_.experts, 1); ++expert) {
    for (const HubLayout::Part& part : layout_.parts) {
      std::string& name = names_.emplace_back(part.tensor);
      if (layout_.experts > 0) name.replace(name.find('*'), 1, std::to_string(expert));
    }
  }
}

std::map<std::string, Shape> HubMapping::tensors() const {
  std::map<std::string, Shape> tensors;
  for (std::size_t i = 0; i < names_.size(); ++i) {
    const Index outputs = outputs_[i % outputs_.size()];
    const Shape plain = is_vector_           ? Shape{outputs}
                        : layout_.transposed ? Shape{outputs, rows_}
                                             : Shape{rows_, outputs};
    tensors[names_[i]] = layout_.shape.empty() ? plain : layout_.shape;
  }
  return tensors;
}

std::vector<HubMapping::Run> HubMapping::runs(Range rows, Range cols) const {
  std::vector<Run> runs;
  const auto add = [&](const std::string& tensor, Index first, Index count) {
    const Index done = runs.empty() ? 0 : runs.back().in_shard.end;
    if (runs.empty() || runs.back().tensor != &tensor || runs.back().first + runs.back().in_shard.size() != first)
      runs.push_back({&tensor, first, {done, done}});
    runs.back().in_shard.end += count;
  };
  // Calls visit(part, its columns in the file) for each stretch of `cols` that lies in one part.
  const auto for_each_stretch = [&](const auto& visit) {
    for (Index col = cols.begin; col < cols.end;) {
      std::size_t part = 0;
      Index within = col % cycle_;
      for (; within >= layout_.parts[part].width; ++part) within -= layout_.parts[part].width;
      const auto& [tensor, width, offset] = layout_.parts[part];
      const Index first = offset + col / cycle_ * width + within;
      const Index count = std::min(width - within, cols.end - col);
      visit(part, Range{first, first + count});
      col += count;
    }
  };
  if (layout_.transposed) {
    const Index inputs = layout_.shape.size() == 2 ? layout_.shape[1] : rows_;
    for_each_stretch([&](std::size_t part, Range outputs) {
      for (Index output = outputs.begin; output < outputs.end; ++output) {
        for (Index row = rows.begin, count = 0; row < rows.end; row += count) {
          count = std::min(rows_ - row % rows_, rows.end - row);
          add(tensor_of(row, part), output * inputs + layout_.first_input + row % rows_, count);
        }
      }
    });
    return runs;
  }
  for (Index row = rows.begin; row < rows.end; ++row) {
    for_each_stretch([&](std::size_t part, Range outputs) {
      add(tensor_of(row, part), row % rows_ * outputs_[part] + outputs.begin, outputs.size());
    });
  }
  return runs;
}

std::vector<float> HubMapping::to_file_order(const std::vector<float>& shard, Range rows, Range cols) const {
  return layout_.transposed ? transpose(shard, rows.size(), cols.size()) : shard;
}

std::vector<float> HubMapping::from_file_order(const std::vector<float>& shard, Range rows, Range cols) const {
  return layout_.transposed ? transpose(shard, cols.size(), rows.size()) : shard;
}

std::map<std::string, Shape> hub_tensors(const StageParameters& stages) {
  std::map<std::string, Shape> tensors;
  for (const auto& stage : stages) {
    for (const ParameterSpec& spec : stage) tensors.merge(HubMapping(spec).tensors());
  }
  return tensors;
}

}  // namespace vit
