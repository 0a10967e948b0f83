// The layouts that a job may have, as a graph for the search to walk.
#pragma once

#include <optional>
#include <set>
#include <string>
#include <vector>

#include "lib/config/config.hpp"
#include "lib/mesh/mesh.hpp"

namespace vit {

// The keys of `parallel` that the search sets, without their section.
using LayoutKeys = std::set<std::string>;
const LayoutKeys& layout_keys();

inline std::string full_key(const std::string& key) { return "parallel." + key; }

// Whether the key is `null` or `auto`, so that its value is still to be worked out.
bool is_open(const Config& config, const std::string& key);

// How a mesh is driven. These choices change neither a shard nor a group.
struct Tuning {
  PipelineKind schedule;
  int chunks;
  int microbatches;
  bool recompute;
};

// The part of a layout that is not its tuning.
struct MeshChoice {
  std::size_t mode = 0;  // its index in `modes()`
  Mesh::Sizes sizes{};
  int ep = 1;
  Index stage = 1;  // of ZeRO
  SepMode sep_mode = SepMode::all_to_all;
  bool sharding_first = false;
  bool keeps_inputs = false;  // as `keep_gathered` says
  bool keeps_weights = false;

  int operator[](Axis axis) const { return sizes.at(static_cast<std::size_t>(axis)); }
  int tp() const { return (*this)[Axis::tp0] * (*this)[Axis::tp1] * (*this)[Axis::tp2]; }
  std::vector<Index> grid() const {
    const auto* first = &sizes.at(static_cast<std::size_t>(Axis::tp0));
    return {first, first + modes()[mode].axes.size()};
  }

  // Each kind of layout gets its share of the search. One kind is data parallelism with ZeRO alone, and one adds stages
  // or `sep` to that. Each mode is two more kinds: on a full grid, and on a grid with an axis of size 1.
  using Kind = std::pair<int, bool>;
  Kind kind() const {
    if (tp() == 1) return {-1, (*this)[Axis::pp] * (*this)[Axis::sep] == 1};
    return {mode, has_full_grid()};
  }

  bool has_full_grid() const {
    const std::vector<Index> sides = grid();
    return std::count(sides.begin(), sides.end(), 1) == 0;
  }

  MeshChoice keeping(KeepGathered keep) const {
    MeshChoice other = *this;
    other.keeps_inputs = keep.inputs;
    other.keeps_weights = keep.weights;
    return other;
  }

  // A tensor axis that splits rows does what `dp` does, or ZeRO stage 3 if it splits the weights too. This folds such
  // axes into those, and numbers the others alike in every mode, so two spellings of one layout compare equal.
  MeshChoice plain() const;

  auto operator<=>(const MeshChoice&) const = default;
};

// The layouts that the fixed keys allow, each under one spelling.
class Space {
 public:
  Space(const Config& config, int ranks, const LayoutKeys& fixed);

  // The meshes that the search starts from. For each mode and tensor size, they have the fewest, a middling number and
  // the most stages, and as much ZeRO as they can have.
  std::vector<MeshChoice> seeds() const;

  // In a neighbour, a prime factor moves from one axis to another, or one of the other choices changes.
  std::vector<MeshChoice> neighbours(const MeshChoice& choice) const;

  // The counts are doublings of 1 and of the number of stages, up to one microbatch for each sample.
  std::set<int> microbatch_counts(const MeshChoice& choice) const;

  std::vector<Tuning> tunings(const MeshChoice& choice, int microbatches) const;

  Config config_of(const MeshChoice& choice, const std::optional<Tuning>& tuning) const;

 private:
  bool is_fixed(const char* key) const { return fixed_.contains(key); }
  bool agrees(const char* key, const auto& given, const auto& value) const { return given == value || !is_fixed(key); }

  // The parallel sizes that divide `room`, and that `key` allows.
  std::vector<int> sizes_for(const char* key, Index given, int room) const;

  std::optional<MeshChoice> seed(std::size_t mode, int tp, int pp) const;

  // A mesh is allowed if it passes all of the tests below.
  bool allows(const MeshChoice& choice) const;
  bool has_fixed_sizes(const MeshChoice& choice) const;
  bool has_fixed_mode(const MeshChoice& choice) const;
  bool fits_fixed_order(const MeshChoice& choice) const;
  bool suits_model(const MeshChoice& choice) const;
  bool is_worth_offering(const MeshChoice& choice) const;

  bool is_simplest(const MeshChoice& choice) const;

  // Sets the choices that make no difference on this mesh to their defaults, and the fixed ones to their values.
  MeshChoice normalised(MeshChoice choice) const;

  const Config& config_;
  const ParallelConfig& given_;
  const LayoutKeys& fixed_;
  int ranks_;
  Index tokens_;   // of a sample
  Index experts_;  // of a layer, or 1
  std::vector<int> divisors_;
};

}  // namespace vit
