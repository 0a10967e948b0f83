#include <array>

#include <utility>
#include "lib/parallel/attention.hpp"

namespace vit {
namespace {

// Each rank keeps its queries. At turn t it has the keys and values of the member t places before it. Each turn's
// result is in the compute type, which is all that cuDNN writes, and the results are merged in f32.
//
// Under a causal mask, late tokens see more keys than early ones. So each rank first trades the second half of its
// tokens with the member at the same distance from the other end of the ring. Every rank then has an early and a late
// piece, and the same work at every turn. A tensor holds its pieces one after the other, each as [samples x tokens].
class RingAttention final : public SelfAttention {
 public:
  using SelfAttention::SelfAttention;

  bool saves_qkv() const override { return !plan_.causal; }

  Saved forward(Range samples, const Projections& given, const Dropout& dropout, const Documents& documents,
                Arena& tape) override {
    Arena& scratch = context_.scratch();
    const Arena::Scope scope(scratch);
    const AttentionShape shape = shape_of(samples, documents);
    const Tensor keys = balance(given.keys, shape, tape);
    const Tensor queries = plan_.is_fused() ? keys : balance(given.queries, shape, tape);
    const Attention whole{.shape = shape,
                          .dropout = dropout,
                          .qkv = plan_.views({queries, keys}),
                          .out = tape.take(queries.rows, shape.query_heads() * plan_.head_dim, context_.compute),
                          .log_sum_exp = tape.take(queries.rows, shape.query_heads(), DType::f32)};
    const Tensor term = scratch.take(queries.rows, whole.out.cols, context_.compute);
    const Tensor term_log_sum_exp = scratch.take(queries.rows, shape.query_heads(), DType::f32);
    const Tensor merged = scratch.take(queries.rows, whole.out.cols, DType::f32);

    std::array<bool, 2> begun{};  // for each piece of the queries
    const auto attend = [&](int /*turn*/, const Piece& query, const Piece& /*key*/, Attention tile) {
      const MergeAttention merge{plan_.head_dim, term.row_range(query.rows),
                                 term_log_sum_exp.reshaped(tile.log_sum_exp.rows, tile.log_sum_exp.cols),
                                 merged.row_range(query.rows), tile.log_sum_exp};
      const bool merges = std::exchange(begun.at(query.number), true);
      tile.out = merge.more_out;
      if (merges) tile.log_sum_exp = merge.more_log_sum_exp;
      context_.run(tile);
      context_.run(merges ? Op(merge) : Copy{.from = tile.out, .to = merge.out});
    };
    circulate(whole, attend, [](int /*turn*/) {});
    context_.run(Copy{.from = merged, .to = whole.out});
    return {whole, unbalance(whole.out, shape, tape)};
  }

  // The gradient of each block of keys follows it around, collects every member's term, and takes one more step home.
  Projections backward(const Saved& saved, const Tensor& given) override {
    Arena& scratch = context_.scratch();
    const Attention& whole = saved.op;
    const AttentionShape& shape = whole.shape;
    const Projections d_qkv = take_like(whole, context_.compute);
    {
      const Arena::Scope scope(scratch);
      const Tensor d_out = balance(given, shape, scratch);
      const Tensor d_queries = zeros(scratch.take(d_out.rows, d_out.cols, DType::f32));
      const Tensor query_terms = scratch.take(d_out.rows, d_out.cols, context_.compute);
      const Tensor key_terms = largest_block(shape, context_.compute);
      const Buffers d_keys{zeros(largest_block(shape, DType::f32)), largest_block(shape, DType::f32)};

      const auto differentiate = [&](int turn, const Piece& query, const Piece& key, const Attention& tile) {
        const Tensor query_term = query_terms.row_range(query.rows);
        const Tensor key_term = key_terms.row_range(key.rows);
        context_.run(AttentionBackward{tile, d_out.row_range(query.rows),
                                       with_keys({query_term, 0, plan_.query_width()}, key_term)});
        add(query_term, d_queries.row_range(query.rows));
        add(key_term, block(d_keys, shape, turn).row_range(key.rows));
      };
      circulate(whole, differentiate, [&](int turn) { pass_on(d_keys, shape, turn).wait(); });

      const Qkv views = plan_.views(d_qkv);
      context_.run(Copy{.from = by_head(d_queries, plan_.query_width()), .to = columns(views.q, plan_.query_width())});
      context_.run(
          Copy{.from = by_head(block(d_keys, shape, sep_.size()), pair_width()), .to = columns(views.k, pair_width())});
    }
    const Tensor d_keys = unbalance(d_qkv.keys, shape, scratch);
    return {plan_.is_fused() ? d_keys : unbalance(d_qkv.queries, shape, scratch), d_keys};
  }

 private:
  using Buffers = std::array<Tensor, 2>;  // one is in use while the other fills

  struct Piece {
    std::size_t number;
    Range tokens;
    Range rows;  // of a tensor that holds a member's pieces
  };

  // Without a causal mask, the second is empty.
  std::array<Piece, 2> pieces(Range all, int member, const AttentionShape& shape) const {
    const Range first = plan_.causal ? share(all, member).share(2, 0) : share(all, member);
    const Range second = plan_.causal ? share(all, mirror(member)).share(2, 1) : Range{};
    const Index cut = shape.samples.size() * first.size();
    return {{{0, first, {0, cut}}, {1, second, {cut, cut + shape.samples.size() * second.size()}}}};
  }

  // Calls visit(turn, query piece, key piece, attention between them) for each pair that is not wholly masked, while
  // the next turn's keys are on their way.
  void circulate(const Attention& whole, const auto& visit, const auto& end_turn) {
    const AttentionShape& shape = whole.shape;
    const Buffers keys{largest_block(shape, context_.compute), largest_block(shape, context_.compute)};
    context_.run(Copy{.from = columns(whole.qkv.k, pair_width()), .to = by_head(block(keys, shape, 0), pair_width())});
    for (int turn = 0; turn < sep_.size(); ++turn) {
      Pending next = turn + 1 < sep_.size() ? pass_on(keys, shape, turn) : Pending();
      for (const Piece& query : pieces(plan_.queries, sep_.index(), shape)) {
        for (const Piece& key : pieces(plan_.tokens, member_at(turn), shape)) {
          const bool masked = plan_.causal && key.tokens.begin >= query.tokens.end;
          const bool is_past = plan_.window > 0 && key.tokens.end + plan_.window <= query.tokens.begin + 1;
          if (masked || is_past || query.tokens.empty() || key.tokens.empty()) continue;
          visit(turn, query, key, tile_of(whole, query, key, block(keys, shape, turn)));
        }
      }
      end_turn(turn);
      next.wait();
    }
  }

  Attention tile_of(Attention op, const Piece& query, const Piece& key, const Tensor& keys) const {
    op.shape.queries = query.tokens;
    op.shape.keys = key.tokens;
    op.qkv.q.tensor = op.qkv.q.tensor.row_range(query.rows);
    op.qkv = with_keys(op.qkv.q, keys.row_range(key.rows));
    op.out = op.out.row_range(query.rows);
    op.log_sum_exp = op.log_sum_exp.row_range(query.rows)
                         .reshaped(op.shape.samples.size() * op.shape.query_heads(), query.tokens.size());
    return op;
  }

  // From this rank's own tokens to its two pieces. The result is from `home`.
  Tensor balance(const Tensor& x, const AttentionShape& shape, Arena& home) {
    if (!plan_.causal) return x;
    const auto [early, late] = pieces(plan_.tokens, sep_.index(), shape);
    const Tensor y = home.take(late.rows.end, x.cols, x.dtype);
    const Arena::Scope scope(context_.scratch());
    const Tensor leaving = context_.scratch().take(x.rows - early.rows.size(), x.cols, x.dtype);
    for (const Copy& half : split_halves(x, shape, y.row_range(early.rows), leaving)) context_.run(half);
    trade(leaving, y.row_range(late.rows));
    return y;
  }

  Tensor unbalance(const Tensor& y, const AttentionShape& shape, Arena& home) {
    if (!plan_.causal) return y;
    const auto [early, late] = pieces(plan_.tokens, sep_.index(), shape);
    const Tensor x = home.take(shape.samples.size() * share(plan_.tokens, sep_.index()).size(), y.cols, y.dtype);
    const Arena::Scope scope(context_.scratch());
    const Tensor arriving = context_.scratch().take(x.rows - early.rows.size(), x.cols, x.dtype);
    trade(y.row_range(late.rows), arriving);
    for (const Copy& half : split_halves(x, shape, y.row_range(early.rows), arriving))
      context_.run(Copy{.from = half.to, .to = half.from});
    return x;
  }

  // The copies of each half of this rank's own tokens into a dense tensor.
  std::array<Copy, 2> split_halves(const Tensor& x, const AttentionShape& shape, const Tensor& first,
                                   const Tensor& second) const {
    const Range own{0, share(plan_.tokens, sep_.index()).size()};
    const auto copy = [&](int half, const Tensor& dense) {
      const Tensor from = by_sample(x, {shape.samples, own}).col_range(own.share(2, half).scaled(x.cols));
      return Copy{.from = from, .to = dense.reshaped(from.rows, from.cols)};
    };
    return {copy(0, first), copy(1, second)};
  }

  void trade(const Tensor& leaving, const Tensor& arriving) {
    const int other = mirror(sep_.index());
    if (other == sep_.index()) return context_.run(Copy{.from = leaving, .to = arriving});
    const std::array<Message, 2> messages{
        {{Message::Direction::send, other, leaving}, {Message::Direction::receive, other, arriving}}};
    sep_.start(messages).wait();
  }

  Pending pass_on(const Buffers& buffers, const AttentionShape& shape, int turn) {
    const std::array<Message, 2> messages{
        {{Message::Direction::send, member_at(-1), block(buffers, shape, turn)},
         {Message::Direction::receive, member_at(1), block(buffers, shape, turn + 1)}}};
    return sep_.start(messages);
  }

  int mirror(int member) const { return sep_.size() - 1 - member; }
  int member_at(int turn) const { return (sep_.index() + sep_.size() - turn) % sep_.size(); }

  // A block is one member's K and V, as they travel.
  Index pair_width() const { return 2 * plan_.head_dim; }
  Qkv with_keys(const HeadView& q, const Tensor& keys) const {
    return {q, {keys, 0, pair_width()}, {keys, plan_.head_dim, pair_width()}};
  }
  Tensor largest_block(const AttentionShape& shape, DType dtype) {
    return context_.scratch().take(shape.samples.size() * share(plan_.tokens, 0).size(),
                                   shape.heads.size() * pair_width(), dtype);
  }
  Tensor block(const Buffers& buffers, const AttentionShape& shape, int turn) const {
    return buffers[turn % 2].row_range({0, pieces(plan_.tokens, member_at(turn), shape)[1].rows.end});
  }

  // These give a row for each token and key head.
  static Tensor by_head(const Tensor& x, Index width) { return x.reshaped(x.size() / width, width); }
  static Tensor columns(const HeadView& view, Index width) {
    return by_head(view.tensor, view.stride).col_range({view.offset, view.offset + width});
  }

  void add(const Tensor& term, const Tensor& sum) { context_.run(DropoutAdd{.from = term, .to = sum, .plus = sum}); }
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
