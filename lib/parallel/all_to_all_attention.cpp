#include "lib/parallel/attention.hpp"

namespace vit {
namespace {

class AllToAllAttention final : public SelfAttention {
 public:
  using SelfAttention::SelfAttention;

  bool saves_qkv() const override { return sep_.size() == 1; }

  Saved forward(Range samples, const Projections& qkv, const Dropout& dropout, const Documents& documents,
                Arena& tape) override {
    AttentionShape shape = shape_of(samples, documents);
    shape.heads = share(shape.heads, sep_.index());
    const Projections own = trade(qkv, shape.samples, SplitOn::heads, tape);
    const Attention op{
        .shape = shape,
        .dropout = dropout,
        .qkv = plan_.views(own),
        .out = tape.take(own.queries.rows, shape.query_heads() * plan_.head_dim, context_.compute),
        .log_sum_exp = tape.take(shape.samples.size() * shape.query_heads(), shape.queries.size(), DType::f32)};
    context_.run(op);
    return {op, trade(op.out, {shape.samples, plan_.queries}, plan_.query_width(), SplitOn::tokens, tape)};
  }

  Projections backward(const Saved& saved, const Tensor& d_out) override {
    const Attention& op = saved.op;
    Arena& scratch = context_.scratch();
    const Projections d_qkv = take_like(op, context_.compute);
    context_.run(AttentionBackward{
        .forward = op,
        .d_out = trade(d_out, {op.shape.samples, plan_.queries}, plan_.query_width(), SplitOn::heads, scratch),
        .d_qkv = plan_.views(d_qkv)});
    return trade(d_qkv, op.shape.samples, SplitOn::tokens, scratch);
  }

 private:
  enum class SplitOn : std::uint8_t { tokens, heads };

  Projections trade(const Projections& from, Range samples, SplitOn wanted, Arena& home) {
    const Tensor keys = trade(from.keys, {samples, plan_.tokens}, plan_.key_width(), wanted, home);
    return {plan_.is_fused() ? keys : trade(from.queries, {samples, plan_.queries}, plan_.query_width(), wanted, home),
            keys};
  }

  // Changes what `sep` splits in a [samples, tokens, key heads, width] tensor. The result is from `home`.
  Tensor trade(const Tensor& from, const Rows& rows, Index width, SplitOn wanted, Arena& home) {
    if (sep_.size() == 1) return from;
    const Range heads{0, shape_of({}).heads.size()};
    const Range tokens{0, rows.tokens.size()};
    const Index own_rows = rows.samples.size() * share(tokens, sep_.index()).size();
    const Index own_cols = share(heads, sep_.index()).size() * width;
    const Tensor to = wanted == SplitOn::heads ? home.take(rows.size(), own_cols, from.dtype)
                                               : home.take(own_rows, heads.size() * width, from.dtype);

    // The part of a tensor that a member has in the other split.
    const auto block = [&](const Tensor& tensor, bool split_on_heads, int member) {
      return split_on_heads ? by_sample(tensor, rows).col_range(share(tokens, member).scaled(own_cols))
                            : tensor.col_range(share(heads, member).scaled(width));
    };
    const Arena::Scope scope(context_.scratch());
    messages_.clear();
    std::vector<Copy> arrivals;  // not a member, since other slices come through here during the wait
    for (int member = 0; member < sep_.size(); ++member) {
      const Tensor leaving = block(from, wanted == SplitOn::tokens, member);
      const Tensor target = block(to, wanted == SplitOn::heads, member);
      Tensor packed = context_.scratch().take(leaving.rows, leaving.cols, from.dtype);
      context_.run(Copy{.from = leaving, .to = packed});
      if (member != sep_.index()) {
        messages_.push_back({Message::Direction::send, member, packed});
        packed = context_.scratch().take(target.rows, target.cols, from.dtype);
        messages_.push_back({Message::Direction::receive, member, packed});
      }
      arrivals.push_back({.from = packed.reshaped(target.rows, target.cols), .to = target});
    }
    context_.wait(sep_, sep_.start(messages_));
    for (const Copy& arrival : arrivals) context_.run(arrival);
    return to;
  }

  std::vector<Message> messages_;
};

}  // namespace

std::unique_ptr<SelfAttention> make_all_to_all_attention(Context& context, const AttentionPlan& plan) {
  return std::make_unique<AllToAllAttention>(context, plan);
}

}  // namespace vit
