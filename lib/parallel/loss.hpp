#pragma once

#include "lib/parallel/context.hpp"

namespace vit {

// Cross-entropy over split classes. Ranks exchange a few numbers for each row, and never the logits.
class Loss {
 public:
  Loss(Context& context, const Layout& layout, Index classes);

  // Adds to the totals, and writes the logits' gradient if that is given. `targets` are those of the logits' rows.
  // Other slices get no turn, so a slice may call it any number of times.
  void run(const Tensor& logits, const Target* targets, double smoothing, const Tensor& d_logits,
           float* predictions = nullptr) const;

 private:
  Context& context_;
  Group& parts_;
  Index all_classes_;
  Range classes_;
  bool counts_;  // true on one of the ranks that have the same rows, so that the totals count each row once
};

}  // namespace vit
