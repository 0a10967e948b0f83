// A parameter as every rank knows it. Whatever treats parameters differently reads a field here, and never the name.
#pragma once

#include <functional>
#include <optional>
#include <string>
#include <vector>

#include "lib/mesh/mesh.hpp"

namespace vit {

// The initial value of an element of the whole parameter, or nothing if that element is drawn.
using FixedElements = std::function<std::optional<float>(Index row, Index col)>;

// Unless it is fixed, each element starts at `mean` plus `deviation` times a standard normal number.
struct Initial {
  float mean = 0;
  double deviation = 0;
  FixedElements fixed;
  bool by_column = false;  // the draws are numbered down the columns, and not along the rows
};

// How a parameter is stored in a Hugging Face folder.
struct HubLayout {
  // A fused weight is several tensors there. Its columns cycle through the parts, `width` columns from each.
  struct Part {
    std::string tensor;
    Index width = 1;
    Index first = 0;  // this part's first column in the tensor, if the parts share one
  };

  std::vector<Part> parts;   // without any, the parameter is one tensor of its own name
  bool transposed = true;    // PyTorch's matrices are [out, in]
  std::vector<Index> shape;  // of the tensor, if that is not a plain matrix or vector
  Index first_input = 0;     // if several parameters share the inputs of one matrix, whose `shape` is then given
};

// How the optimizer treats a parameter.
struct Training {
  bool frozen = false;  // then it has no gradient and no optimizer state, and a matrix is kept only in the compute type
  double lr_factor = 1;
  bool muon = false;

  auto operator<=>(const Training&) const = default;
};

struct ParameterSpec {
  // A matrix is the weight of a matmul, so it is rounded to the compute type and ZeRO splits it. An embedding
  // is added to the stream in f32. A vector is one row.
  enum class Kind : std::uint8_t { matrix, embedding, vector };

  std::string name;  // seeds the initial values, and is the key in checkpoints
  Kind kind;
  Split rows;
  Split cols;
  Axes summed;    // the axes that split the rows it sees and leave it whole, besides the data axes
  Axes gathered;  // the last of `rows.axes`, if they split a matrix only to store it
  Initial initial;
  HubLayout hub;
  bool decays = kind == Kind::matrix;  // its optimizer group: whether weight decay applies
  bool tied = false;                   // the model's first and last layers both declare it, and share it
  bool in_head = false;                // it belongs to the matmul that gives the logits
  Index row_multiple = 1;              // a matmul may round its rows up to this, so their memory has room for that

  // `Parameters::add` sets these three.
  Training training;
  std::optional<Index> block;  // the transformer block that it belongs to
  bool is_copy = false;        // the last stage's copy of a tied parameter, which is neither counted nor stored

  Axes split() const { return rows.all_axes() + cols.all_axes(); }

  // The axes of its pipeline stage along which ranks hold equal copies.
  Axes replicated() const { return stage_axes() - split(); }
};

using TrainingRule = std::function<Training(const ParameterSpec&)>;
using StageParameters = std::vector<std::vector<ParameterSpec>>;  // of the whole model, by pipeline stage

}  // namespace vit
