// Ranks arranged along named axes. This is arithmetic only, so it answers for any rank of a job of any size.
#pragma once

#include <array>
#include <cstdint>
#include <string>
#include <vector>

#include "kernels/range.hpp"
#include "lib/mesh/modes.hpp"

namespace vit {

// `tp` unfolds into its mode's axes, which the mode names. Those that it does not use have size 1.
// The last four add no ranks. They are the data axes as experts see them: `dp` is expert_dp x ep0, and `sharding` is
// expert_sharding x ep1.
enum class Axis : std::uint8_t { pp, dp, sharding, sep, tp0, tp1, tp2, expert_dp, expert_sharding, ep0, ep1 };
inline constexpr std::size_t kAxisCount = 7;  // without those four
inline constexpr std::size_t kAxisNames = 11;

using Axes = std::vector<Axis>;  // outermost first

inline Axes operator+(Axes outer, const Axes& inner) {
  outer.insert(outer.end(), inner.begin(), inner.end());
  return outer;
}

// The axes of `all` that are not in `some`.
Axes operator-(Axes all, const Axes& some);

inline Axes data_axes() { return {Axis::dp, Axis::sharding}; }
inline Axes expert_axes() { return {Axis::ep0, Axis::ep1}; }
inline Axes expert_data_axes() { return Axes{Axis::expert_dp, Axis::expert_sharding} + expert_axes(); }
inline Axes tensor_axes() { return {Axis::tp0, Axis::tp1, Axis::tp2}; }
inline Axes stage_axes() { return data_axes() + Axes{Axis::sep} + tensor_axes(); }
inline Axes all_axes() { return Axes{Axis::pp} + stage_axes(); }

class Mesh {
 public:
  using Sizes = std::array<int, kAxisCount>;

  // Ranks fill the mesh in row-major `order`, which lists every axis, slowest first. `ep_size` divides the replicas,
  // and takes what it can from `sharding`.
  Mesh(const Mode& mode, const Sizes& sizes, const Axes& order, int ep_size = 1);

  const Mode& mode() const { return *mode_; }
  const Axes& order() const { return order_; }
  int ranks() const { return ranks_; }
  int size(Axis axis) const { return sizes_[static_cast<std::size_t>(axis)]; }
  int size(const Axes& axes) const;
  int stride(Axis axis) const { return strides_[static_cast<std::size_t>(axis)]; }

  int first_rank_of_stage(int stage) const { return stage * stride(Axis::pp); }

  Axes mode_axes() const;
  Axes used_axes() const { return order_ - (order_ - canonical(order_)); }  // those above size 1, slowest first
  Axes axes_of(const std::vector<int>& group) const;
  Duty duty(Axis tensor_axis, Half half) const;

  // Drops axes of size 1 and sorts the rest, so that one group has one spelling whatever the mesh's order.
  Axes canonical(const Axes& axes) const;

  std::string name(Axis axis) const;
  std::string name(const Axes& axes) const;  // such as "dp+row"

 private:
  const Mode* mode_;
  std::array<int, kAxisNames> sizes_{};
  std::array<int, kAxisNames> strides_{};
  Axes order_;
  int ranks_ = 1;
};

// A tensor's dimension, as `count` units of `unit` elements that `axes` split one inside another.
struct Split {
  Index count = 1;
  Index unit = 1;
  Axes axes;
  Axes inner;  // split it further, by the element

  Index size() const { return count * unit; }
  Axes all_axes() const { return axes + inner; }
};

// One rank's view of the mesh.
class Place {
 public:
  Place(const Mesh& mesh, int rank) : mesh_(&mesh), rank_(rank) {}

  const Mesh& mesh() const { return *mesh_; }
  int rank() const { return rank_; }
  int coordinate(Axis axis) const { return rank_ / mesh_->stride(axis) % mesh_->size(axis); }

  // The ranks that differ from this one only along `axes`, in the order of their coordinates, and its place among them.
  std::vector<int> members(const Axes& axes) const;
  int index(const Axes& axes) const;

  Range shard(Range whole, const Axes& axes) const;
  Range shard(const Split& split) const {
    return shard(shard({0, split.count}, split.axes).scaled(split.unit), split.inner);
  }

 private:
  const Mesh* mesh_;
  int rank_;
};

// `count` ascending factors of `size`, as even as it allows.
std::vector<int> even_grid(int size, int count);

}  // namespace vit
