#include "lib/parallel/scatterer.hpp"

#include <utility>

namespace vit {

Scatterer::Scatterer(Backend& backend, Parameters& parameters, Level level)
    : backend_(backend),
      parameters_(parameters),
      level_(level),
      inner_(level == Level::tensor && !parameters.keeps_accumulators()
                 ? std::make_unique<Scatterer>(backend, parameters, Level::zero)
                 : nullptr) {}

void Scatterer::allocate(Storage& storage) {
  if (inner_) inner_->allocate(storage);
  const std::optional<Index> size = parameters_.largest_split_matrix(level_, Parameters::Which::trained);
  scatters_ = size.has_value();
  if (!size) return;
  for (Slot& slot : slots_) slot = {storage.take(1, *size, DType::f32), parameters_.gradient_reduction(storage, *size)};
}

Scatterer::Target Scatterer::open(const Parameter& matrix) {
  if (passes(matrix)) return open_share(matrix);
  land(slots_.at(next_));
  return {gradient_in(slots_.at(next_), matrix), false};
}

void Scatterer::close(const Parameter& matrix) {
  if (passes(matrix)) return close_share(matrix);
  Slot& slot = slots_.at(std::exchange(next_, 1 - next_));
  const RowSplit& split = matrix.split(level_);
  slot.sum.start(backend_, *split.group, reduce_scatter(gradient_in(slot, matrix), split.unit));
  slot.matrix = &matrix;
}

void Scatterer::finish() {
  land(slots_.at(next_));
  land(slots_.at(1 - next_));
  next_ = 0;  // so that every step uses the same buffers
  if (inner_) inner_->finish();
}

void Scatterer::land(Slot& slot) {
  if (slot.matrix == nullptr) return;
  const Parameter& matrix = *std::exchange(slot.matrix, nullptr);
  const Tensor share = slot.sum.wait();
  const auto [gradient, accumulate] = open_share(matrix);
  backend_.run(DropoutAdd{.from = share, .to = gradient, .plus = accumulate ? gradient : Tensor{}});
  close_share(matrix);
}

}  // namespace vit
