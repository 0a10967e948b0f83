// Chooses experts, and takes tokens to them and back. Grids are sized for the worst routing, so a graph can replay
// them.
#include "kernels/cuda/octets.cuh"
#include "kernels/cuda/sorting.cuh"
#include "kernels/routing.hpp"

namespace vit::cuda {
namespace {

template <class Operation>
struct EachToken {
  Operation op;
  Index tokens;
};

template <class Operation>
__global__ void each_token(const EachToken<Operation> all) {
  if (own_thread() < all.tokens) run_row(all.op, own_thread());
}

template <class Operation>
void by_tokens(cudaStream_t stream, const Operation& op, Index tokens) {
  start(each_token<Operation>, stream, ceil_div(tokens, kBlock), kBlock, {op, tokens});
}

__global__ void key_pairs(const Keyed<Routing> all) {
  const Index pair = own_thread();
  if (pair < all.op.all_pairs()) all.keys[pair] = key_of(group_of(all.op, pair), pair);
}

// A thread for each sorted key, and one for their end. It writes the offsets of the experts that begin with it.
__global__ void place_pairs(const Keyed<Routing> all) {
  const Routing& routing = all.op;
  const Index place = own_thread();
  const Index held = routing.experts.size();
  if (place > routing.all_pairs()) return;
  const Index group = place < routing.all_pairs() ? group_in(all.keys[place]) : held;
  for (Index begun = place > 0 ? group_in(all.keys[place - 1]) + 1 : 0; begun <= group; ++begun)
    routing.offsets[begun] = static_cast<std::int32_t>(place);
  if (place == routing.all_pairs()) return;
  const Index pair = number_in(all.keys[place]);
  routing.places[pair] = group < held ? static_cast<std::int32_t>(place) : -1;
  if (group < held) routing.pairs[place] = static_cast<std::int32_t>(pair);
}

template <class T>
__global__ void dispatch(const Dispatch op) {
  const auto [row, col] = own_pack<8>(op.sorted);
  if (row >= sorted_rows(op.routing)) return;
  store8<T>(op.sorted, row, col, load8<T>(op.tokens, op.routing.pairs[row] / static_cast<int>(op.routing.k()), col));
}

template <class From, class To>
__global__ void combine(const Combine op) {
  const auto [token, col] = own_pack<8>(op.tokens);
  if (token >= op.tokens.rows) return;
  Octet sums{};
  for (Index j = 0; j < op.routing.k(); ++j) {
    const Index place = op.routing.places[token * op.routing.k() + j];
    if (place >= 0) sums = sums + load8<From>(op.sorted, place, col);
  }
  store8<To>(op.tokens, token, col, sums);
}

struct Description {
  GroupedMatMul op;
  GroupedProblems problems;
};

__global__ void describe_problems(const Description all) {
  const Index group = own_thread();
  const GroupedProblems& problems = all.problems;
  if (group >= problems.count) return;
  const auto [a, b, out] = matmul_of(all.op, group);
  const auto side = [rows = a.rows](Index size) { return rows > 0 ? static_cast<int>(size) : 0; };
  problems.sizes[group] = {side(out.rows), side(out.cols), side(all.op.transpose_a ? a.rows : a.cols)};
  problems.a.put(group, a);
  problems.b.put(group, b);
  problems.out.put(group, out);
}

}  // namespace

void launch(cudaStream_t stream, const ChooseExperts& op) { by_tokens(stream, op, op.scores.rows); }
void launch(cudaStream_t stream, const CountRoutes& op) { by_tokens(stream, op, op.counts.rows); }
void launch(cudaStream_t stream, const ChooseExpertsBackward& op) { by_tokens(stream, op, op.d_logits.rows); }

void launch(cudaStream_t stream, const SortPairs& op, Workspace& workspace) {
  const Routing& routing = op.routing;
  const Index count = routing.all_pairs();
  start(place_pairs, stream, ceil_div(count + 1, kBlock), kBlock,
        count > 0 ? sort_keys(key_pairs, stream, routing, count, routing.experts.size(), workspace)
                  : Keyed<Routing>{routing});
}

void launch(cudaStream_t stream, const Dispatch& op) {
  specialise(are_regular(op.sorted.dtype, op.tokens, op.sorted), op.sorted.dtype,
             [&](auto type) { by_packs<8>(dispatch<decltype(type)>, stream, op.sorted, op); });
}

void launch(cudaStream_t stream, const Combine& op) {
  specialise(are_regular(op.sorted.dtype, op.sorted) && are_regular(op.tokens.dtype, op.tokens), op.sorted.dtype,
             op.tokens.dtype,
             [&](auto from, auto to) { by_packs<8>(combine<decltype(from), decltype(to)>, stream, op.tokens, op); });
}

GroupedProblems describe_groups(cudaStream_t stream, const GroupedMatMul& op, Workspace& workspace) {
  constexpr Index kWordsEach = 8;  // a pointer and a stride for each operand, and the sizes
  const Index count = op.routing.experts.size();
  auto* words = reinterpret_cast<std::int64_t*>(workspace.take(count * kWordsEach * Index{sizeof(std::int64_t)}));
  const auto operand = [&](Index i) {
    return GroupedProblems::Operand{reinterpret_cast<void**>(words + 2 * i * count), words + (2 * i + 1) * count};
  };
  const GroupedProblems problems{static_cast<int>(count),
                                 op.a.dtype,
                                 op.transpose_a,
                                 op.transpose_b,
                                 operand(0),
                                 operand(1),
                                 operand(2),
                                 reinterpret_cast<GroupedProblems::Size*>(words + 6 * count)};
  start(describe_problems, stream, ceil_div(count, kBlock), kBlock, {op, problems});
  return problems;
}

}  // namespace vit::cuda
