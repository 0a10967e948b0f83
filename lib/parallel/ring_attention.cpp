#include <array>

#include "lib/parallel/attention.hpp"

namespace vit {
namespace {

// At turn t a rank has the keys and values of the member t places before it, as [samples x tokens, heads, k/v, dim].
// Each turn's result is in the compute type, which is all that cuDNN writes, and they are merged in f32.
class RingAttention final : public SelfAttention {
 public:
  using SelfAttention::SelfAttention;

  bool saves_qkv() const override { return true; }

  Saved forward(Range samples, const Qkv& qkv, const Dropout& dropout, Arena& tape) override {
    Arena& scratch = context_.scratch();
    const Arena::Scope scope(scratch);
    AttentionShape shape = shape_of(samples);
    shape.queries = share(plan_.queries, sep_.index());
    const Tensor& queries = qkv.queries;
    const Index heads = shape.heads.size();
    const Attention whole{.shape = shape,
                          .dropout = dropout,
                          .queries = queries,
                          .keys = qkv.keys,
                          .out = tape.take(queries.rows, heads * plan_.head_dim, context_.compute),
                          .log_sum_exp = tape.take(shape.samples.size() * heads, shape.queries.size(), DType::f32)};
    const MergeAttention merge{
        .head_dim = plan_.head_dim,
        .more_out = scratch.take(queries.rows, whole.out.cols, context_.compute),
        .more_log_sum_exp = scratch.take(whole.log_sum_exp.rows, shape.queries.size(), DType::f32),
        .out = scratch.take(queries.rows, whole.out.cols, DType::f32),
        .log_sum_exp = whole.log_sum_exp};
    circulate(whole, [&](int turn, Attention part) {
      if (part.shape.keys.empty()) return;
      part.out = merge.more_out;
      part.log_sum_exp = turn == 0 ? merge.log_sum_exp : merge.more_log_sum_exp;
      context_.run(part);
      context_.run(turn == 0 ? Op(Copy{.from = part.out, .to = merge.out}) : merge);
    });
    context_.run(Copy{.from = merge.out, .to = whole.out});
    return {whole, whole.out};
  }

  // The gradient of each block of keys follows it around, gathers every member's term, and takes one more step home.
  Qkv backward(const Saved& saved, const Tensor& d_out) override {
    Arena& scratch = context_.scratch();
    const Attention& whole = saved.op;
    const AttentionShape& shape = whole.shape;
    const Qkv d_qkv = take_like(whole, context_.compute);
    const Arena::Scope scope(scratch);
    const Tensor d_queries = zeros(scratch.take(whole.queries.rows, whole.queries.cols, DType::f32));
    const Tensor query_term = zeros(scratch.take(d_queries.rows, d_queries.cols, context_.compute));
    const Tensor key_terms = largest_block(shape, context_.compute);
    const Buffers d_keys{zeros(largest_block(shape, DType::f32)), largest_block(shape, DType::f32)};
    circulate(whole, [&](int turn, const Attention& part) {
      if (!shape.queries.empty() && !part.shape.keys.empty()) {
        const Tensor key_term = key_terms.row_range({0, part.keys.rows});
        const Tensor so_far = block(d_keys, shape, turn);
        context_.run(AttentionBackward{part, d_out, query_term, key_term});
        context_.run(Copy{.from = query_term, .to = d_queries, .plus = d_queries});
        context_.run(Copy{.from = key_term, .to = so_far, .plus = so_far});
      }
      pass_on(d_keys, shape, turn).wait();
    });
    context_.run(Copy{.from = d_queries, .to = d_qkv.queries});  // first, since it may have zeros for K and V
    context_.run(Copy{.from = by_head(block(d_keys, shape, sep_.size()), 2), .to = keys_and_values(d_qkv.keys)});
    return d_qkv;
  }

 private:
  using Buffers = std::array<Tensor, 2>;  // one is in use while the other fills

  // Calls visit(turn, attention over that turn's keys), while the next turn's are on their way.
  template <class Visit>
  void circulate(Attention part, const Visit& visit) {
    const Buffers keys{largest_block(part.shape, context_.compute), largest_block(part.shape, context_.compute)};
    context_.run(Copy{.from = keys_and_values(part.keys), .to = by_head(block(keys, part.shape, 0), 2)});
    for (int turn = 0; turn < sep_.size(); ++turn) {
      Pending next = turn + 1 < sep_.size() ? pass_on(keys, part.shape, turn) : Pending();
      part.shape.keys = tokens_at(turn);
      part.keys = block(keys, part.shape, turn);
      visit(turn, part);
      next.wait();
    }
  }

  Pending pass_on(const Buffers& buffers, const AttentionShape& shape, int turn) {
    const std::array<Message, 2> messages{
        {{Message::Direction::send, member_at(-1), block(buffers, shape, turn)},
         {Message::Direction::receive, member_at(1), block(buffers, shape, turn + 1)}}};
    return sep_.start(messages);
  }

  int member_at(int turn) const { return (sep_.index() + sep_.size() - turn) % sep_.size(); }
  Range tokens_at(int turn) const { return share(plan_.tokens, member_at(turn)); }

  Tensor largest_block(const AttentionShape& shape, DType dtype) {
    return context_.scratch().take(shape.samples.size() * share(plan_.tokens, 0).size(),
                                   shape.heads.size() * 2 * plan_.head_dim, dtype);
  }

  Tensor block(const Buffers& buffers, const AttentionShape& shape, int turn) const {
    return buffers[turn % 2].row_range({0, shape.samples.size() * tokens_at(turn).size()});
  }

  Tensor by_head(const Tensor& fused, Index parts) const {
    return fused.reshaped(fused.size() / (parts * plan_.head_dim), parts * plan_.head_dim);
  }
  Tensor keys_and_values(const Tensor& keys) const {
    const Index parts = plan_.is_fused() ? 3 : 2;
    return by_head(keys, parts).col_range(Range{parts - 2, parts}.scaled(plan_.head_dim));
  }

  Tensor zeros(const Tensor& tensor) {
    context_.run(Zero{tensor});
    return tensor;
  }
};

}  // namespace

std::unique_ptr<SelfAttention> make_ring_attention(Context& context, const AttentionPlan& plan) {
  if (context.place.mesh().size(Axis::sep) == 1) return make_all_to_all_attention(context, plan);
  return std::make_unique<RingAttention>(context, plan);
}

}  // namespace vit
