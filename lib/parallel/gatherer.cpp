#include "lib/parallel/gatherer.hpp"

#include <stdexcept>
#include <utility>

namespace vit {

Gatherer::Gatherer(Backend& backend, const Parameters& parameters, Level level)
    : backend_(backend),
      parameters_(parameters),
      level_(level),
      inner_(level == Level::tensor && !parameters.keeps_operands()
                 ? std::make_unique<Gatherer>(backend, parameters, Level::zero)
                 : nullptr) {}

void Gatherer::allocate(Storage& storage, bool keep) {
  const std::optional<Index> largest = parameters_.largest_split_matrix(level_, Parameters::Which::all);
  gathers_ = largest.has_value();
  if (inner_) inner_->allocate(storage, keep && !gathers_);
  if (!largest) return;
  if (!keep) {
    for (Tensor& buffer : buffers_) buffer = storage.take(1, *largest, parameters_.compute());
    return;
  }
  for (const Parameter& parameter : parameters_.all()) {
    if (parameter.spec.kind != ParameterSpec::Kind::matrix || passes(parameter)) continue;
    const Index rows = parameter.split(level_).rows;
    kept_[&parameter] = {
        storage.take(1, parameter.room(rows), parameters_.compute()).reshaped(rows, parameter.cols.size())};
  }
}

void Gatherer::begin_walk(bool training) {
  if (inner_) inner_->begin_walk(training);
  order_ = &orders_.at(training ? 1 : 0);
  next_ = 0;
  for (auto& [matrix, kept] : kept_) kept.gathered = false;
}

Tensor Gatherer::gather(const Parameter& matrix) {
  if (passes(matrix)) return share_of(matrix);
  const auto kept = kept_.find(&matrix);
  if (kept != kept_.end() && std::exchange(kept->second.gathered, true)) return kept->second.buffer;

  const std::size_t use = next_++;
  const bool is_new = use == order_->size();
  if (is_new) order_->push_back(&matrix);
  if ((*order_)[use] != &matrix) throw std::logic_error("the order of the matmuls has changed");
  if (is_new || use == 0) start(use);
  Pending arriving = pending_;
  pending_ = {};
  if (use + 1 < order_->size()) start(use + 1);
  arriving.wait();
  return gathering(use).data;
}

Collective Gatherer::gathering(std::size_t use) const {
  const Parameter& matrix = *(*order_)[use];
  const RowSplit& split = matrix.split(level_);
  const Tensor& buffer = kept_.empty() ? buffers_.at(use % 2) : kept_.at(&matrix).buffer;
  return all_gather(buffer.reshaped(split.rows, matrix.cols.size()), split.unit);
}

void Gatherer::start(std::size_t use) {
  const Parameter& matrix = *(*order_)[use];
  Group& group = *matrix.split(level_).group;
  backend_.run(Copy{.from = share_of(matrix), .to = group.piece(gathering(use))});
  pending_ = group.start(gathering(use));
}

}  // namespace vit
