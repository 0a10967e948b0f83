#include "lib/mesh/mesh.hpp"

#include <algorithm>
#include <numeric>
#include <tuple>

namespace vit {
namespace {

std::size_t tensor_index(Axis axis) { return static_cast<std::size_t>(axis) - static_cast<std::size_t>(Axis::tp0); }

}  // namespace

Axes operator-(Axes all, const Axes& some) {
  std::erase_if(all, [&](Axis axis) { return std::find(some.begin(), some.end(), axis) != some.end(); });
  return all;
}

Mesh::Mesh(const Mode& mode, const Sizes& sizes, const Axes& order, int ep_size) : mode_(&mode), order_(order) {
  std::ranges::copy(sizes, sizes_.begin());
  ranks_ = size(order);
  int stride = ranks_;
  for (const Axis axis : order) strides_[static_cast<std::size_t>(axis)] = stride /= size(axis);
  const auto unfold = [this](Axis whole, Axis outer, Axis inner, int inner_size) {
    for (const auto& [part, count, step] :
         {std::tuple{outer, size(whole) / inner_size, inner_size}, {inner, inner_size, 1}}) {
      sizes_[static_cast<std::size_t>(part)] = count;
      strides_[static_cast<std::size_t>(part)] = step * this->stride(whole);
    }
  };
  unfold(Axis::sharding, Axis::expert_sharding, Axis::ep1, std::gcd(ep_size, size(Axis::sharding)));
  unfold(Axis::dp, Axis::expert_dp, Axis::ep0, ep_size / size(Axis::ep1));
}

int Mesh::size(const Axes& axes) const {
  int product = 1;
  for (const Axis axis : axes) product *= size(axis);
  return product;
}

Axes Mesh::mode_axes() const {
  Axes axes = tensor_axes();
  axes.resize(mode_->axes.size());
  return axes;
}

Axes Mesh::axes_of(const std::vector<int>& group) const {
  const Place first(*this, group.front());
  const Place last(*this, group.back());
  const auto varying = [&](Axes axes) {
    std::erase_if(axes, [&](Axis axis) { return first.coordinate(axis) == last.coordinate(axis); });
    return canonical(axes);
  };
  const Axes plain = varying(all_axes());
  return size(plain) == std::ssize(group) ? plain : varying(all_axes() - data_axes() + expert_data_axes());
}

Duty Mesh::duty(Axis tensor_axis, Half half) const {
  const ModeAxis& axis = mode_->axes.at(tensor_index(tensor_axis));
  return half == Half::first ? axis.first : axis.second;
}

Axes Mesh::canonical(const Axes& axes) const {
  Axes kept = axes;
  std::erase_if(kept, [&](Axis axis) { return size(axis) == 1; });
  std::sort(kept.begin(), kept.end());
  return kept;
}

std::string Mesh::name(Axis axis) const {
  constexpr std::array kNames{"pp", "dp", "sharding", "sep"};
  if (axis > Axis::tp2)
    return axis == Axis::expert_dp ? "expert_dp" : axis == Axis::expert_sharding ? "expert_sharding" : "ep";
  if (axis < Axis::tp0) return kNames.at(static_cast<std::size_t>(axis));
  return std::string(mode_->axes.at(tensor_index(axis)).name);
}

std::string Mesh::name(const Axes& axes) const {
  std::string joined;
  const bool has_both = (expert_axes() - axes).empty();  // which have one name
  for (const Axis axis : has_both ? axes - Axes{Axis::ep1} : axes) joined += (joined.empty() ? "" : "+") + name(axis);
  return joined;
}

std::vector<int> Place::members(const Axes& axes) const {
  std::vector<int> ranks{rank_};
  for (const Axis axis : axes) {
    std::vector<int> wider;
    for (const int rank : ranks) {
      for (int i = 0; i < mesh_->size(axis); ++i) wider.push_back(rank + (i - coordinate(axis)) * mesh_->stride(axis));
    }
    ranks = std::move(wider);
  }
  return ranks;
}

int Place::index(const Axes& axes) const {
  int index = 0;
  for (const Axis axis : axes) index = index * mesh_->size(axis) + coordinate(axis);
  return index;
}

Range Place::shard(Range whole, const Axes& axes) const {
  for (const Axis axis : axes) whole = whole.share(mesh_->size(axis), coordinate(axis));
  return whole;
}

std::vector<int> even_grid(int size, int count) {
  if (count == 1) return {size};
  std::vector<int> best;
  for (int first = 1; first <= size / first; ++first) {
    if (size % first != 0) continue;
    std::vector<int> grid = even_grid(size / first, count - 1);
    if (grid.front() < first) continue;
    grid.insert(grid.begin(), first);
    if (best.empty() || grid.back() <= best.back()) best = grid;
  }
  return best;
}

}  // namespace vit
