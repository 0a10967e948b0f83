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
  Index experts =
      0;  // whose matrices the rows hold, one above the other. Each has its number for the * in the parts' names
};

// How the optimizer treats a parameter.
struct Training {
  bool frozen = false;  // then it has no gradient and no optimizer state, and a matrix is kept only in the compute type
  double lr_factor = 1;
  bool muon = false;
  bool is_statistic = false;  // which no gradient moves: it becomes the mean of what a step has added to `grad`

  auto operator<=>(const Training&) const = default;
};

struct ParameterSpec {
  // A matrix is the weight of a matmul, so it is rounded to the compute type and ZeRO splits it. An embedding
  // is added to the stream in f32. A vector is one row. The last two are not part of the model's folder: an adapter is
  // one of LoRA's two factors, and a statistic is a vector that one step leaves for the next.
  enum class Kind : std::uint8_t { matrix, embedding, vector, adapter, statistic };

  std::string name;  // seeds the initial values, and is the key in checkpoints
  Kind kind;
  Split rows;
  Split cols;
  Axes summed;    // the axes that split the rows it sees and leave it whole, besides the data axes
  Axes gathered;  // the last of `rows.axes` or the first of `rows.inner`, if they split a matrix only to store it
  Initial initial;
  HubLayout hub;
  bool decays = kind == Kind::matrix || kind == Kind::adapter;  // its optimizer group: whether weight decay applies
  bool tied = false;        // the model's first and last layers both declare it, and share it
  bool in_head = false;     // it belongs to the matmul that gives the logits
  Index row_multiple = 1;   // a matmul may round its rows up to this, so their memory has room for that
  Axes data = data_axes();  // or an expert's

  // `Parameters::add` sets these three.
  Training training;
  std::optional<Index> block;  // the transformer block that it belongs to
  bool is_copy = false;        // the last stage's copy of a tied parameter, which is neither counted nor stored

  bool is_of_the_model() const { return kind < Kind::adapter; }
  Axis zero_axis() const { return data[1]; }
  Axes split() const { return rows.all_axes() + cols.all_axes(); }

  // The axes of its pipeline stage along which ranks hold equal copies.
  Axes replicated() const { return data + (stage_axes() - data_axes()) - split(); }
};

inline constexpr const char* kLoadEnding = ".load";  // of a statistic's name

using TrainingRule = std::function<Training(const ParameterSpec&)>;
using StageParameters = std::vector<std::vector<ParameterSpec>>;  // of the whole model, by pipeline stage

}  // namespace vit
