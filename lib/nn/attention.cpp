#include "lib/nn/attention.hpp"

#include <cmath>
#include <stdexcept>

namespace vit {
namespace {

// The angles are those of `tokens`, which are positions in the whole sample. Scores depend only on the distance between
// two positions, so the count need not start again in each document.
Tensor rope_angles(Context& context, const AttentionSpec& spec, Range tokens) {
  if (spec.rope_frequencies.empty()) return {};
  const auto angles = [tokens, frequencies = spec.rope_frequencies, scale = spec.rope_scale] {
    std::vector<float> values;
    for (Index token = tokens.begin; token < tokens.end; ++token) {
      const auto position = static_cast<double>(token);
      for (const double frequency : frequencies)
        values.push_back(static_cast<float>(scale * std::cos(position * frequency)));
      for (const double frequency : frequencies)
        values.push_back(static_cast<float>(scale * std::sin(position * frequency)));
    }
    return values;
  };
  return context.constants.table("rope", tokens.size(), spec.head_dim, angles);
}

}  // namespace

AttentionBranch::AttentionBranch(Context& context, StreamShape stream, const AttentionSpec& spec)
    : context_(context),
      tokens_{0, stream.tokens},
      norm_(context, spec.norm, residual_layout(context.place), stream.features),
      qkv_(make_dense(context, spec.qkv, Half::first, {stream.features},
                      {spec.key_heads, (spec.group + 2) * spec.head_dim})),
      attention_(make_attention(context, {qkv_.plan().y, spec.key_heads, spec.head_dim, tokens_, tokens_, spec.group,
                                          spec.causal, spec.window})),
      out_(context, stream, spec.out, {spec.key_heads, spec.group * spec.head_dim}),
      probability_dropout_(context, stream, spec.probability_dropout),
      angles_(rope_angles(context, spec, context.place.shard(tokens_, qkv_.plan().y.tokens))) {
  if (spec.head_norms) head_norms_.emplace(context, *spec.head_norms, attention_->plan());
  if (spec.group > 1 && !angles_.given()) throw std::logic_error("only RoPE's pass takes grouped heads apart");
}

// Turns the matmul's result into attention's operands, or their gradients back. Grouped heads move in the same pass.
void AttentionBranch::rotate(const Tensor& qkv, const Projections& operands, bool inverse) const {
  if (!angles_.given() || qkv.size() == 0) return;
  const AttentionPlan& plan = attention_->plan();
  const Index width = plan.query_width() + 2 * plan.head_dim;
  const Qkv fused{{qkv, 0, width}, {qkv, plan.query_width(), width}, {qkv, width - plan.head_dim, width}};
  const Qkv apart = plan.views(operands);
  context_.run(Rope{inverse ? apart : fused, inverse ? fused : apart, plan.group, angles_, inverse});
}

AttentionBranch::Saved AttentionBranch::forward(const Pass& pass, const Tensor& stream) const {
  Arena& scratch = context_.scratch();
  const Arena::Scope scope(scratch);
  const Rows rows{pass.samples, tokens_};
  Saved saved{.norm = norm_.forward(stream, pass.tape)};
  saved.input = qkv_.input(rows, saved.norm.y, pass.tape);
  const AttentionPlan& plan = attention_->plan();
  Arena& home = attention_->saves_qkv() ? pass.tape : scratch;
  const Tensor qkv = qkv_.forward(rows, saved.input, plan.is_fused() ? home : scratch, context_.compute);
  const auto take = [&](Index width) { return home.take(qkv.rows, qkv.cols / (plan.group + 2) * width, qkv.dtype); };
  const Projections operands = plan.is_fused() ? Projections{qkv, qkv} : Projections{take(plan.group), take(2)};
  if (head_norms_) saved.head_norms = head_norms_->forward(qkv, pass.tape);
  rotate(qkv, operands, false);
  const Documents documents{pass.inputs.positions.row<std::int32_t>(0), pass.inputs.samples.begin};
  saved.attention =
      attention_->forward(pass.samples, operands, probability_dropout_.during(pass), documents, pass.tape);
  saved.out = out_.save(pass, tokens_, saved.attention.out);
  out_.add_to(pass, tokens_, saved.out, stream);
  return saved;
}

void AttentionBranch::backward(const Pass& pass, const Saved& saved, const DropoutAdd& gradient,
                               const Tensor& d_stream) const {
  const Arena::Scope scope(context_.scratch());
  const Rows rows{pass.samples, tokens_};
  const Tensor d_mixed = out_.backward(pass, tokens_, saved.out, d_stream, gradient);
  const auto [d_queries, d_keys] = attention_->backward(saved.attention, d_mixed);
  const Tensor d_qkv = attention_->plan().is_fused()
                           ? d_keys
                           : context_.scratch().take(d_keys.rows, d_queries.cols + d_keys.cols, d_keys.dtype);
  rotate(d_qkv, {d_queries, d_keys}, true);
  if (head_norms_) head_norms_->backward(saved.head_norms, d_qkv);
  const Tensor d_normed = qkv_.backward(rows, saved.input, d_qkv, context_.compute, pass.stash);
  norm_.backward(saved.norm, d_normed, d_stream, pass.next);
}

}  // namespace vit
