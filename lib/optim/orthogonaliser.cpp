#include "lib/optim/orthogonaliser.hpp"

#include <algorithm>
#include <cmath>
#include <map>
#include <tuple>
#include <utility>

namespace vit {
namespace {

using enum Message::Direction;

// Each expert's rows are a matrix of their own.
Index height_of(const ParameterSpec& spec) { return spec.rows.size() / std::max<Index>(spec.hub.experts, 1); }
Index side_of(const ParameterSpec& spec) { return std::min(height_of(spec), spec.cols.size()); }
Index elements_of(const ParameterSpec& spec) { return spec.rows.size() * spec.cols.size(); }

}  // namespace

Orthogonaliser::Orthogonaliser(Context& context) : context_(context) {
  std::map<std::pair<Axes, Axes>, std::vector<const Parameter*>> by_axes;
  std::map<std::size_t, Group*> replicas;  // of each bucket
  for (const Parameter& parameter : context.parameters.all()) {
    if (!parameter.spec.training.muon) continue;
    const Mesh& mesh = context.place.mesh();
    by_axes[{mesh.canonical(parameter.spec.split() - expert_axes()), mesh.canonical(parameter.spec.replicated())}]
        .push_back(&parameter);
    replicas[parameter.bucket] = &context.groups.over(parameter.spec.replicated());
  }
  for (const auto& [axes, matrices] : by_axes) deal(matrices, axes.first, axes.second);
  for (const auto& [bucket, group] : replicas)
    replicated_.emplace_back(group, context.parameters.buckets()[bucket].grad);

  Index elements = 0;
  Index side = 0;
  for (const Round& round : rounds_) {
    if (round.shards.empty()) continue;
    const ParameterSpec& spec = round.matrices[round.holders->index()]->spec;
    elements = std::max(elements, held_rows(spec).size() * spec.cols.size());
    side = std::max(side, side_of(spec));
  }
  if (elements > 0) take_buffers(elements, side);
}

// The dearest matrices come first, so that those of one round take about equally long.
void Orthogonaliser::deal(std::vector<const Parameter*> matrices, const Axes& split, const Axes& replicated) {
  const auto cost = [&](const Parameter* one) {
    return std::tuple(elements_of(one->spec), side_of(one->spec), one->spec.name);
  };
  std::ranges::sort(matrices, std::greater<>(), cost);
  const Place& place = context_.place;
  Group& holders = context_.groups.over(split);
  Index dealt = 0;
  for (Index i = 0; i < std::ssize(matrices); ++i) {
    if (i % place.mesh().size(replicated) != place.index(replicated)) {
      others_.push_back(matrices[i]);
      continue;
    }
    const Index owner = dealt++ % holders.size();
    if (owner == 0) rounds_.push_back({&holders});
    rounds_.back().matrices.push_back(matrices[i]);
    if (owner != holders.index()) continue;
    for (const int rank : place.members(split)) {
      const Place holder(place.mesh(), rank);
      rounds_.back().shards.push_back({holder.shard(matrices[i]->spec.rows).relative_to(held_rows(matrices[i]->spec)),
                                       holder.shard(matrices[i]->spec.cols)});
    }
  }
}

// All of a matrix, or the experts of this rank's place along `ep`.
Range Orthogonaliser::held_rows(const ParameterSpec& spec) const {
  return context_.place.shard(Split{spec.rows.count, spec.rows.unit, spec.hub.experts > 0 ? expert_axes() : Axes{}});
}

void Orthogonaliser::take_buffers(Index elements, Index side) {
  Storage& storage = context_.storage;
  for (Tensor* buffer : {&whole_, &x_, &next_}) *buffer = storage.take(1, elements, DType::f32);
  for (Tensor* buffer : {&gram_, &polynomial_}) *buffer = storage.take(side, side, DType::f32);
  norm_ = storage.take(1, sizeof(Totals), DType::u8);
  if (context_.compute == DType::f32) return;
  rounded_x_ = storage.take(1, elements, context_.compute);
  rounded_gram_ = storage.take(side, side, context_.compute);
}

void Orthogonaliser::run() {
  for (const Round& round : rounds_) {
    exchange(round, send);
    if (!round.shards.empty()) work_on(round);
    exchange(round, receive);
  }
  for (const Parameter* matrix : others_) context_.run(Zero{matrix->grad});
  std::vector<Pending> sums;
  sums.reserve(replicated_.size());
  for (const auto& [group, grad] : replicated_) sums.push_back(group->start(all_reduce(grad)));
  for (Pending& sum : sums) sum.wait();
}

// Where each member's shard of this rank's matrix lies, as one dense tensor.
std::vector<Tensor> Orthogonaliser::staged(const Round& round) const {
  std::vector<Tensor> tensors;
  Index first = 0;
  for (const auto& [rows, cols] : round.shards) {
    const int member = static_cast<int>(tensors.size());
    tensors.push_back(member == round.holders->index()
                          ? round.matrices[member]->grad
                          : next_.col_range({first, next_.cols}).reshaped(rows.size(), cols.size()));
    first += tensors.back().size();
  }
  return tensors;
}

void Orthogonaliser::exchange(const Round& round, Message::Direction own_shards) {
  std::vector<Message> messages;
  const auto add = [&](Message::Direction direction, int peer, const Tensor& shard) {
    if (peer != round.holders->index() && shard.size() > 0) messages.push_back({direction, peer, shard});
  };
  for (int owner = 0; owner < std::ssize(round.matrices); ++owner) add(own_shards, owner, round.matrices[owner]->grad);
  for (int holder = 0; const Tensor& shard : staged(round)) add(own_shards == send ? receive : send, holder++, shard);
  if (round.holders->size() > 1) round.holders->start(messages).wait();
}

void Orthogonaliser::work_on(const Round& round) {
  const ParameterSpec& spec = round.matrices[round.holders->index()]->spec;
  const Tensor whole = whole_.reshaped(held_rows(spec).size(), spec.cols.size());
  if (whole.size() == 0) return;
  const std::vector<Tensor> shards = staged(round);
  const auto place_of = [&](std::size_t i) {
    return whole.row_range(round.shards[i].rows).col_range(round.shards[i].cols);
  };
  for (std::size_t i = 0; i < shards.size(); ++i) context_.run(Copy{.from = shards[i], .to = place_of(i)});
  for (Index first = 0; first < whole.rows; first += height_of(spec))
    orthogonalise_parts(spec, whole.row_range({first, first + height_of(spec)}));
  for (std::size_t i = 0; i < shards.size(); ++i) context_.run(Copy{.from = place_of(i), .to = shards[i]});
}

// A fused weight counts as the matrices that Hugging Face stores. The order of a matrix's columns makes no difference.
void Orthogonaliser::orthogonalise_parts(const ParameterSpec& spec, const Tensor& whole) {
  std::vector<HubLayout::Part> parts = spec.hub.parts;
  if (parts.empty() || parts.front().tensor == parts.back().tensor) parts.assign(1, {spec.name, whole.cols});
  std::vector<Range> cycle;
  for (const HubLayout::Part& part : parts) {
    const Index first = cycle.empty() ? 0 : cycle.back().end;
    cycle.push_back({first, first + part.width});
  }
  const Tensor by_cycle = whole.reshaped(whole.size() / cycle.back().end, cycle.back().end);
  for (const Range& columns : cycle) {
    const Tensor part = by_cycle.col_range(columns);
    const Index cols = part.size() / whole.rows;
    context_.run(Copy{.from = part, .to = x_.reshaped(part.rows, part.cols)});
    const Tensor result = orthogonalise(x_.reshaped(whole.rows, cols));
    const auto scale = static_cast<float>(0.2 * std::sqrt(std::max(whole.rows, cols)));
    context_.run(Multiply{.a = result.reshaped(part.rows, part.cols), .to = part, .factor = scale});
  }
}

// Jordan et al.'s Newton-Schulz iteration, X = a X + (b A + c A A) X with A = X X'. A tall X takes the equal form that
// starts from X' X, so that A is the smaller square.
Tensor Orthogonaliser::orthogonalise(Tensor x) {
  constexpr int kIterations = 5;
  constexpr float a = 3.4445F;
  constexpr float b = -4.7750F;
  constexpr float c = 2.0315F;
  context_.run(Zero{norm_});
  context_.run(SumSquares{x.reshaped(1, x.size()), norm_.row<Totals>(0)});
  context_.run(Multiply{.a = x, .to = x, .norm = norm_.row<Totals>(0)});

  const bool tall = x.rows > x.cols;
  const Index side = std::min(x.rows, x.cols);
  const Tensor gram = gram_.reshaped(side, side);
  const Tensor polynomial = polynomial_.reshaped(side, side);
  Tensor next = next_.reshaped(x.rows, x.cols);
  for (int i = 0; i < kIterations; ++i) {
    const Tensor old = operand(x, rounded_x_);
    context_.run(MatMul{.a = old, .b = old, .out = gram, .transpose_a = tall, .transpose_b = !tall});
    const Tensor square = operand(gram, rounded_gram_);
    context_.run(Multiply{.a = gram, .to = polynomial, .factor = b / c});
    context_.run(MatMul{.a = square, .b = square, .out = polynomial, .accumulate = true});
    context_.run(Multiply{.a = polynomial, .to = polynomial, .factor = c});
    const Tensor factor = operand(polynomial, rounded_gram_);
    context_.run(Multiply{.a = x, .to = next, .factor = a});
    context_.run(MatMul{.a = tall ? old : factor, .b = tall ? factor : old, .out = next, .accumulate = true});
    std::swap(x, next);
  }
  return x;
}

Tensor Orthogonaliser::operand(const Tensor& value, const Tensor& buffer) {
  if (!buffer.given()) return value;
  const Copy rounding{.from = value, .to = buffer.reshaped(value.rows, value.cols)};
  context_.run(rounding);
  return rounding.to;
}

}  // namespace vit
