#include "lib/parallel/parameters.hpp"

#include <map>
#include <tuple>

namespace vit {
namespace {

constexpr Index kBucketElements = Index{1} << 20U;  // 4 MiB hides a message's latency, and leaves little for the end

// Keeps each parameter aligned in bf16 too. The gaps hold zeros, which every optimizer leaves zero.
Index padded_size(const Parameter& parameter) {
  return round_up(parameter.room(parameter.rows.size()), kAlignment / 2);
}

Tensor flat(const Tensor& tensor) { return tensor.reshaped(1, tensor.size()); }

}  // namespace

Parameters::Parameters(const ParallelConfig& parallel, DType compute, const Place& place, Backend& backend,
                       Groups& groups)
    : place_(place),
      backend_(backend),
      groups_(groups),
      compute_(compute),
      wire_(parallel.reduce_gradients_in_fp32 ? DType::f32 : compute_),
      zero_stage_(place.mesh().size(Axis::sharding) > 1 ? parallel.sharding_stage : 0),
      values_(backend),
      grads_(backend) {}

const Parameter& Parameters::add(ParameterSpec spec) {
  if (spec.tied && tied_ != nullptr) {
    ++tied_->uses;
    return *tied_;
  }
  spec.block = block_;
  if (rule_) spec.training = rule_(spec);
  spec.is_copy = spec.tied && place_.coordinate(Axis::pp) > 0;
  const auto rows_without = [&](const Axes& axes) {
    return place_.shard(Split{spec.rows.count, spec.rows.unit, spec.rows.axes - axes, spec.rows.inner - axes});
  };
  const Axes zero{spec.zero_axis()};
  const Range group_rows = rows_without(zero);
  const RowSplit tensor{&groups_.over(spec.gathered), rows_without(zero + spec.gathered).size(),
                        (spec.gathered - spec.rows.axes).empty() ? spec.rows.unit : 1};
  parameters_.push_back({.spec = spec,
                         .rows = place_.shard(spec.rows),
                         .cols = place_.shard(spec.cols),
                         .group_rows = group_rows,
                         .splits = {tensor, {&groups_.over(zero - (zero - spec.rows.inner)), group_rows.size()}}});
  if (spec.tied) tied_ = &parameters_.back();
  return parameters_.back();
}

std::optional<Index> Parameters::largest_split_matrix(Level level, Which which) const {
  Index largest = 0;
  bool is_split = false;
  for (const Parameter& one : parameters_) {
    if (one.spec.kind != ParameterSpec::Kind::matrix || (which == Which::trained && one.spec.training.frozen)) continue;
    if (level == Level::zero && !one.is_sharded()) continue;
    largest = std::max(largest, one.room(one.split(level).rows));
    is_split = is_split || one.split(level).group->size() > 1;
  }
  return is_split ? std::optional(largest) : std::nullopt;
}

GradientReduction Parameters::gradient_reduction(Storage& storage, Index size) const {
  return wire_ == DType::f32 ? GradientReduction() : GradientReduction(storage.take(1, size, wire_));
}

void Parameters::allocate() {
  const Mesh& mesh = place_.mesh();
  std::map<std::tuple<Axes, Axes, bool, bool, bool, Training>, std::vector<Parameter*>> alike;
  for (Parameter& parameter : parameters_) {
    const ParameterSpec& spec = parameter.spec;
    if (!parameter.is_sharded()) {
      alike[{mesh.canonical(spec.summed), mesh.canonical(spec.replicated()), spec.kind == ParameterSpec::Kind::matrix,
             spec.decays, spec.tied, spec.training}]
          .push_back(&parameter);
    } else {
      add_sharded(parameter);
    }
  }
  for (const auto& [key, members] : alike) {
    for (auto first = members.begin(); first != members.end();) {
      auto last = first;
      for (Index size = 0; last != members.end() && size < kBucketElements; ++last) size += padded_size(**last);
      add_bucket({first, last});
      first = last;
    }
  }
  if (tied_ != nullptr && !tied_->spec.training.frozen && mesh.size(Axis::pp) > 1)
    tied_buffer_ = grads_.take(1, std::min(tied_->grad.size(), 4 * kBucketElements), DType::f32);
}

Bucket& Parameters::new_bucket(const ParameterSpec& spec) {
  return buckets_.emplace_back(Bucket{.summed = &groups_.over(spec.data + spec.summed - spec.split()),
                                      .matrices = spec.kind == ParameterSpec::Kind::matrix,
                                      .decays = spec.decays,
                                      .training = spec.training,
                                      .first_replica = place_.index(spec.replicated()) == 0 && !spec.is_copy});
}

void Parameters::add_bucket(std::span<Parameter* const> members) {
  Index size = 0;
  for (const Parameter* parameter : members) size += padded_size(*parameter);
  Bucket& bucket = new_bucket(members.front()->spec);
  const bool trains = !bucket.training.frozen;
  bucket.uses = 0;
  bucket.value = values_.take(1, size, !trains && bucket.matrices ? compute_ : DType::f32);
  if (trains) bucket.grad = grads_.take(1, size, DType::f32);
  if (compute_ != bucket.value.dtype) bucket.rounded = values_.take(1, size, compute_);
  if (trains && bucket.matrices && bucket.summed->size() > 1) bucket.reduction = gradient_reduction(grads_, size);

  Index offset = 0;
  for (Parameter* parameter : members) {
    const auto view = [&](const Tensor& all) {
      return all.col_range({offset, size}).reshaped(parameter->rows.size(), parameter->cols.size());
    };
    parameter->bucket = buckets_.size() - 1;
    parameter->value = view(bucket.value);
    bucket.uses += parameter->uses;
    if (trains) parameter->grad = parameter->accumulator = view(bucket.grad);
    parameter->operand = view(bucket.rounded.given() ? bucket.rounded : bucket.value);
    offset += padded_size(*parameter);
  }
}

// A matrix under ZeRO is a bucket of its own.
void Parameters::add_sharded(Parameter& parameter) {
  const Index cols = parameter.cols.size();
  const auto take = [&](Storage& storage, bool for_group, DType dtype) {
    const Index rows = (for_group ? parameter.group_rows : parameter.rows).size();
    return storage.take(1, parameter.room(rows), dtype).reshaped(rows, cols);
  };
  parameter.operand = take(values_, keeps_operands(), compute_);
  const Tensor own_operand = own_rows(parameter, parameter.operand);
  const bool is_kept_once = compute_ == DType::f32 || parameter.spec.training.frozen;
  parameter.value = is_kept_once ? own_operand : values_.take(own_operand.rows, cols, DType::f32);

  Bucket& bucket = new_bucket(parameter.spec);
  parameter.bucket = buckets_.size() - 1;
  bucket.uses = parameter.uses;
  bucket.value = flat(parameter.value);
  if (!is_kept_once) bucket.rounded = flat(own_operand);
  sharded_.push_back(&parameter);
  if (bucket.training.frozen) return;

  parameter.accumulator = take(grads_, keeps_accumulators(), DType::f32);
  parameter.grad = own_rows(parameter, parameter.accumulator);
  bucket.grad = flat(parameter.grad);
  if (zero_stage_ == 1 || bucket.summed->size() > 1)
    bucket.reduction = gradient_reduction(grads_, parameter.accumulator.size());
}

Tensor Parameters::own_rows(const Parameter& parameter, const Tensor& tensor) {
  return tensor.rows == parameter.rows.size() ? tensor
                                              : tensor.row_range(parameter.rows.relative_to(parameter.group_rows));
}

// Calls move(a run of the tensor's elements, as many in f32 on the device, where the run starts).
void Parameters::through_f32(const Tensor& tensor,
                             const std::function<void(const Tensor&, const Tensor&, Index)>& move) const {
  Storage staging(backend_);
  const Tensor wide = staging.take(1, std::min(tensor.size(), 4 * kBucketElements), DType::f32);
  for (Index first = 0; first < tensor.size(); first += wide.cols) {
    const Tensor run = flat(tensor).col_range({first, std::min(tensor.size(), first + wide.cols)});
    move(run, wide.reshaped(1, run.cols), first);
  }
}

std::vector<float> Parameters::download(const Tensor& tensor) const {
  std::vector<float> values(tensor.size());
  if (tensor.dtype == DType::f32) {
    backend_.run(Download{tensor, values.data()});
    return values;
  }
  through_f32(tensor, [&](const Tensor& run, const Tensor& wide, Index first) {
    backend_.run(Copy{run, wide});
    backend_.run(Download{wide, &values[first]});
  });
  return values;
}

void Parameters::set(const Parameter& parameter, std::span<const float> values) {
  assert(std::ssize(values) == parameter.value.size());
  if (parameter.value.dtype != DType::f32) {
    return through_f32(parameter.value, [&](const Tensor& run, const Tensor& wide, Index first) {
      backend_.run(Upload{&values[first], wide});
      backend_.run(Copy{wide, run});
    });
  }
  backend_.run(Upload{values.data(), parameter.value});
  if (parameter.operand.dtype != DType::f32)
    backend_.run(Copy{parameter.value, own_rows(parameter, parameter.operand)});
}

void Parameters::refresh_compute_weights(Which changed) {
  if (keeps_operands()) {
    for (const Parameter* parameter : sharded_) {
      if (changed == Which::all || !parameter->spec.training.frozen)
        parameter->split(Level::zero).group->run(all_gather(parameter->operand, 1));
    }
  }
  for (const auto& derived : derived_) derived->refresh();
  backend_.run(WeightsChanged{});
}

void Parameters::expect_gradients(int microbatches) {
  for (Bucket& bucket : buckets_) bucket.awaited = bucket.uses * microbatches;
  begun_.clear();
}

// In ZeRO stage 1, the reduce-scatter over `sharding` comes before the all-reduce.
void Parameters::note_gradient(const Parameter& matrix) {
  Bucket& bucket = buckets_[matrix.bucket];
  if (--bucket.awaited > 0) return;
  zero_stage_ == 1 && matrix.is_sharded()
      ? bucket.reduction.start(backend_, *matrix.split(Level::zero).group, reduce_scatter(matrix.accumulator, 1))
      : bucket.reduction.start(backend_, *bucket.summed, all_reduce(bucket.grad));
}

void Parameters::reduce_gradients() {
  for (const auto& derived : derived_) derived->pass_on_gradients();
  if (zero_stage_ == 1) {
    for (const Parameter* parameter : sharded_) {
      Bucket& bucket = buckets_[parameter->bucket];
      if (bucket.training.frozen) continue;
      bucket.reduction.finish(backend_);
      bucket.reduction.start(backend_, *bucket.summed, all_reduce(bucket.grad));
      const Tensor& all = parameter->accumulator;
      const Range own = parameter->rows.relative_to(parameter->group_rows);  // which the optimizer leaves zero
      backend_.run(Zero{all.row_range({0, own.begin})});
      backend_.run(Zero{all.row_range({own.end, all.rows})});
    }
  }
  for (Bucket& bucket : buckets_) {
    if (bucket.training.frozen) continue;
    assert(!bucket.matrices || bucket.awaited == 0);
    if (!bucket.matrices) bucket.reduction.start(backend_, *bucket.summed, all_reduce(bucket.grad));
  }
  for (Bucket& bucket : buckets_) bucket.reduction.finish(backend_);
  if (tied_buffer_.given()) add_tied_gradients();
}

// The first and the last stage trade their gradients, a piece at a time. A sum of two terms is the same in either
// order, so the two copies stay equal to the bit.
void Parameters::add_tied_gradients() {
  Group& pipeline = groups_.over({Axis::pp});
  const int other = pipeline.size() - 1 - pipeline.index();
  const Tensor grad = flat(tied_->grad);
  for (Index first = 0; first < grad.cols; first += tied_buffer_.cols) {
    const Tensor own = grad.col_range({first, std::min(grad.cols, first + tied_buffer_.cols)});
    const Tensor theirs = tied_buffer_.reshaped(1, own.cols);
    const std::array<Message, 2> messages{
        {{Message::Direction::send, other, own}, {Message::Direction::receive, other, theirs}}};
    pipeline.start(messages).wait();
    backend_.run(DropoutAdd{.from = theirs, .to = own, .plus = own});
  }
}

}  // namespace vit
