// The embedding lookup and its gradient. The gradient sorts the rows by token first. One thread then adds all the terms
// of an element, in the order of the rows, so it needs no atomics and its bits repeat.
#include "kernels/cuda/octets.cuh"
#include "kernels/cuda/sorting.cuh"

namespace vit::cuda {
namespace {

template <class From, class To>
__global__ void lookup(const Lookup op) {
  const auto [row, feature] = own_pack<8>(op.y);
  if (row >= op.y.rows) return;
  const Index entry = entry_of(op, row);
  store8<To>(op.y, row, feature, entry == kNoEntry ? Octet{} : load8<From>(op.table, entry, feature));
}

// A row of dy has the table's row for its group, or the one past the last if there is none.
__global__ void key_rows(const Keyed<LookupBackward> all) {
  const Index row = own_thread();
  if (row >= all.op.dy.rows) return;
  const Index entry = entry_of(all.op, row);
  all.keys[row] = key_of(entry == kNoEntry ? all.op.d_table.rows : entry, row);
}

// The threads at the first key of each token add up all of its rows. They search for its last key first, so that a
// frequent token's loads need not wait for one another.
template <class T>
__global__ void lookup_backward(const Keyed<LookupBackward> all) {
  const LookupBackward& op = all.op;
  const auto [first, feature] = own_pack<8>(op.dy);
  if (first >= op.dy.rows) return;
  const auto entry_at = [&all](Index place) { return group_in(all.keys[place]); };
  const Index entry = entry_at(first);
  if (entry == op.d_table.rows || (first > 0 && entry_at(first - 1) == entry)) return;
  const auto is_own = [&](Index place) { return place < op.dy.rows && entry_at(place) == entry; };
  Index last = first;
  Index leap = 1;
  for (; is_own(last + leap); leap *= 2) last += leap;
  for (; leap > 0; leap /= 2) last += is_own(last + leap) ? leap : 0;

  Octet sums = load8<Wide<T>>(op.d_table, entry, feature);
#pragma unroll 4
  for (Index place = first; place <= last; ++place) sums = sums + load8<T>(op.dy, number_in(all.keys[place]), feature);
  store8<Wide<T>>(op.d_table, entry, feature, sums);
}

}  // namespace

void launch(cudaStream_t stream, const Lookup& op) {
  specialise(are_regular(op.table.dtype, op.table) && are_regular(op.y.dtype, op.y), op.table.dtype, op.y.dtype,
             [&](auto from, auto to) { by_packs<8>(lookup<decltype(from), decltype(to)>, stream, op.y, op); });
}

void launch(cudaStream_t stream, const LookupBackward& op, Workspace& workspace) {
  if (op.dy.size() == 0 || op.d_table.rows == 0) return;
  const Keyed<LookupBackward> sorted = sort_keys(key_rows, stream, op, op.dy.rows, op.d_table.rows, workspace);
  specialise(are_regular(op.dy.dtype, op.dy) && are_regular(DType::f32, op.d_table), op.dy.dtype,
             [&](auto type) { by_packs<8>(lookup_backward<decltype(type)>, stream, op.dy, sorted); });
}

}  // namespace vit::cuda
