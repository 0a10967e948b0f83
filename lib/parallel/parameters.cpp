#include "lib/parallel/parameters.hpp"

#include <map>
#include <tuple>

namespace vit {
namespace {

constexpr Index kBucketElements = Index{1} << 20U;  // 4 MiB hides a message's latency, and leaves little for the end

// Keeps each parameter aligned in bf16 too. The gaps hold zeros, which every optimizer leaves zero.
Index padded_size(const Parameter& parameter) {
  return round_up(parameter.rows.size() * parameter.cols.size(), kAlignment / 2);
}

Tensor flat(const Tensor& tensor) { return tensor.reshaped(1, tensor.size()); }

}  // namespace

Parameters::Parameters(const Config& config, const Place& place, Backend& backend, Groups& groups)
    : place_(place),
      backend_(backend),
      groups_(groups),
      sharding_(groups.over({Axis::sharding})),
      compute_(operand_type(config.precision)),
      wire_(config.parallel.reduce_gradients_in_fp32 ? DType::f32 : compute_),
      zero_stage_(sharding_.size() > 1 ? config.parallel.sharding_stage : 0),
      values_(backend),
      grads_(backend) {}

const Parameter& Parameters::add(const ParameterSpec& spec) {
  const auto rows_under = [&](const Axes& axes) { return place_.shard(Split{spec.rows.count, spec.rows.unit, axes}); };
  const Range group_rows = rows_under(spec.rows.axes);
  const RowSplit tensor{&groups_.over(spec.gathered), rows_under(spec.rows.axes - spec.gathered).size(),
                        spec.rows.unit};
  return parameters_.emplace_back(Parameter{.spec = spec,
                                            .rows = place_.shard(spec.rows),
                                            .cols = place_.shard(spec.cols),
                                            .group_rows = group_rows,
                                            .splits = {tensor, {&sharding_, group_rows.size()}}});
}

bool Parameters::splits_rows(Level level) const {
  return std::ranges::any_of(parameters_, [&](const Parameter& one) { return one.split(level).group->size() > 1; });
}

Index Parameters::largest_matrix(Level level) const {
  Index largest = 0;
  for (const Parameter& parameter : parameters_) {
    if (parameter.spec.kind == ParameterSpec::Kind::matrix)
      largest = std::max(largest, parameter.split(level).rows * parameter.cols.size());
  }
  return largest;
}

GradientSum Parameters::gradient_sum(Storage& storage, Index size) const {
  return wire_ == DType::f32 ? GradientSum() : GradientSum(storage.take(1, size, wire_));
}

void Parameters::allocate() {
  const Mesh& mesh = place_.mesh();
  std::map<std::tuple<Axes, Axes, bool>, std::vector<Parameter*>> alike;
  for (Parameter& parameter : parameters_) {
    const ParameterSpec& spec = parameter.spec;
    if (spec.rows.inner.empty()) {
      alike[{mesh.canonical(spec.summed), mesh.canonical(spec.replicated()), spec.kind == ParameterSpec::Kind::matrix}]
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
}

Bucket& Parameters::new_bucket(const ParameterSpec& spec) {
  return buckets_.emplace_back(Bucket{.summed = &groups_.over(data_axes() + spec.summed - spec.split()),
                                      .matrices = spec.kind == ParameterSpec::Kind::matrix,
                                      .first_replica = place_.index(spec.replicated()) == 0});
}

void Parameters::add_bucket(std::span<Parameter* const> members) {
  Index size = 0;
  for (const Parameter* parameter : members) size += padded_size(*parameter);
  Bucket& bucket = new_bucket(members.front()->spec);
  bucket.members = std::ssize(members);
  bucket.value = values_.take(1, size, DType::f32);
  bucket.grad = grads_.take(1, size, DType::f32);
  if (bucket.matrices && compute_ != DType::f32) bucket.rounded = values_.take(1, size, compute_);
  if (bucket.matrices && bucket.summed->size() > 1) bucket.sum = gradient_sum(grads_, size);

  Index offset = 0;
  for (Parameter* parameter : members) {
    const auto view = [&](const Tensor& all) {
      return all.col_range({offset, size}).reshaped(parameter->rows.size(), parameter->cols.size());
    };
    parameter->bucket = buckets_.size() - 1;
    parameter->value = view(bucket.value);
    parameter->grad = parameter->accumulator = view(bucket.grad);
    parameter->operand = view(bucket.rounded.given() ? bucket.rounded : bucket.value);
    offset += padded_size(*parameter);
  }
}

// A matrix under ZeRO is a bucket of its own.
void Parameters::add_sharded(Parameter& parameter) {
  const Index cols = parameter.cols.size();
  parameter.operand = values_.take((keeps_operands() ? parameter.group_rows : parameter.rows).size(), cols, compute_);
  parameter.accumulator =
      grads_.take((keeps_accumulators() ? parameter.group_rows : parameter.rows).size(), cols, DType::f32);
  const Tensor own_operand = own_rows(parameter, parameter.operand);
  parameter.value = compute_ == DType::f32 ? own_operand : values_.take(own_operand.rows, cols, DType::f32);
  parameter.grad = own_rows(parameter, parameter.accumulator);

  Bucket& bucket = new_bucket(parameter.spec);
  parameter.bucket = buckets_.size() - 1;
  bucket.value = flat(parameter.value);
  bucket.grad = flat(parameter.grad);
  if (compute_ != DType::f32) bucket.rounded = flat(own_operand);
  if (zero_stage_ == 1 || bucket.summed->size() > 1) bucket.sum = gradient_sum(grads_, parameter.accumulator.size());
  sharded_.push_back(&parameter);
}

Tensor Parameters::own_rows(const Parameter& parameter, const Tensor& tensor) {
  return tensor.rows == parameter.rows.size() ? tensor
                                              : tensor.row_range(parameter.rows.relative_to(parameter.group_rows));
}

std::vector<float> Parameters::download(const Tensor& tensor) const {
  std::vector<float> values(tensor.size());
  backend_.run(Download{tensor, values.data()});
  return values;
}

void Parameters::set(const Parameter& parameter, std::span<const float> values) {
  assert(std::ssize(values) == parameter.value.size());
  backend_.run(Upload{values.data(), parameter.value});
  if (parameter.operand.dtype != DType::f32)
    backend_.run(Copy{.from = parameter.value, .to = own_rows(parameter, parameter.operand)});
}

void Parameters::publish() {
  if (keeps_operands()) {
    for (const Parameter* parameter : sharded_) sharding_.run(all_gather(parameter->operand, 1));
  }
  backend_.run(WeightsChanged{});
}

void Parameters::expect_gradients(int microbatches) {
  for (Bucket& bucket : buckets_) bucket.awaited = bucket.members * microbatches;
}

// In ZeRO stage 1, the sum over `sharding` comes first.
void Parameters::note_gradient(const Parameter& matrix) {
  Bucket& bucket = buckets_[matrix.bucket];
  if (--bucket.awaited > 0) return;
  zero_stage_ == 1 ? bucket.sum.start(backend_, sharding_, reduce_scatter(matrix.accumulator, 1))
                   : bucket.sum.start(backend_, *bucket.summed, all_reduce(bucket.grad));
}

void Parameters::sum_gradients() {
  if (zero_stage_ == 1) {
    for (const Parameter* parameter : sharded_) {
      Bucket& bucket = buckets_[parameter->bucket];
      bucket.sum.finish(backend_);
      bucket.sum.start(backend_, *bucket.summed, all_reduce(bucket.grad));
      const Tensor& all = parameter->accumulator;
      const Range own = parameter->rows.relative_to(parameter->group_rows);  // which the optimizer leaves zero
      backend_.run(Zero{all.row_range({0, own.begin})});
      backend_.run(Zero{all.row_range({own.end, all.rows})});
    }
  }
  for (Bucket& bucket : buckets_) {
    assert(!bucket.matrices || bucket.awaited == 0);
    if (!bucket.matrices) bucket.sum.start(backend_, *bucket.summed, all_reduce(bucket.grad));
  }
  for (Bucket& bucket : buckets_) bucket.sum.finish(backend_);
}

}  // namespace vit
