#include "lib/parallel/loss.hpp"

namespace vit {

Loss::Loss(Context& context, const Layout& layout, Index classes)
    : context_(context),
      parts_(context.groups.over(layout.features)),
      all_classes_(classes),
      classes_(context.place.shard({0, classes}, layout.features)),
      counts_(context.place.index(stage_axes() - data_axes() - layout.row_axes()) == 0) {}

void Loss::run(const Tensor& logits, const Target* targets, double smoothing, const Tensor& d_logits,
               float* predictions) const {
  const Arena::Scope scope(context_.scratch());
  const Collective gathering =
      all_gather(context_.scratch().take(parts_.size() * logits.rows, kSummaryCols, DType::f32), 1);
  if (parts_.size() > 1) {
    context_.run(SummariseLogits{logits, targets, classes_.begin, parts_.piece(gathering)});
    parts_.run(gathering);
  }
  context_.run(CrossEntropy{.logits = logits,
                            .targets = targets,
                            .first_class = classes_.begin,
                            .all_classes = all_classes_,
                            .summaries = gathering.data,
                            .smoothing = static_cast<float>(smoothing),
                            .state = context_.state.row<StepState>(0),
                            .totals = counts_ ? context_.totals.row<Totals>(0) : nullptr,
                            .d_logits = d_logits,
                            .summarises = parts_.size() == 1,
                            .predictions = predictions});
}

}  // namespace vit
