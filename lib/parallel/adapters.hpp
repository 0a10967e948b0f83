#pragma once

#include "lib/parallel/context.hpp"
#include "lib/parallel/matmul_plan.hpp"

namespace vit {

// LoRA inside one rank's part of a matmul: it adds dropout(X) A B to the term that the rank reduces anyway. That is
// linear in the rank's ranges of K and N, so it is right in every mode, and no further activation travels.
//
// The adapters of a fused weight are multiplied together: their As side by side, and their Bs, scaled, one above the
// other with zeros in the other modules' columns. X and dY are gathered, and `rows` are the whole microbatch's.
class Adapters final : public DerivedWeights {
 public:
  // Declares the parameters that `context.adapters` asks for. It returns null if there are none.
  static std::shared_ptr<const Adapters> make(Context& context, const MatmulPlan& plan, const ParameterSpec& weight);

  Adapters(Context& context, const MatmulPlan& plan, const AdapterRule& rule, const std::vector<AdapterSpec>& specs);

  void add_to_y(const Rows& rows, const Tensor& x, const Tensor& y, const Epilogue& epilogue) const;

  Tensor low_rank_gradient(const Tensor& dy) const;  // dY B', from scratch
  void add_to_dx(const Rows& rows, const Tensor& d_low, const Tensor& dx, const Epilogue& epilogue) const;
  void backward_weights(const Rows& rows, const Tensor& x, const Tensor& dy, const Tensor& d_low) const;

  void refresh() override;
  void pass_on_gradients() override;

 private:
  struct Module {
    const Parameter* a;
    const Parameter* b;
    Index cycle;
    Range columns;
    Range ranks;  // its columns of the fused A, and its rows of the fused B

    Tensor part_of(const Tensor& fused_b) const {
      const Tensor own = fused_b.row_range(ranks);
      return own.reshaped(own.size() / cycle, cycle).col_range(columns);
    }
  };

  DropoutAdd dropout(const Rows& rows) const;
  Tensor dropped(const Rows& rows, const Tensor& x) const;
  Tensor low_rank(const Tensor& x) const;

  Context& context_;
  Layout multiplied_;
  float scale_;
  Dropout dropout_;
  std::vector<Module> modules_;
  Tensor a_, b_;      // in the compute type
  Tensor d_a_, d_b_;  // f32
};

}  // namespace vit
