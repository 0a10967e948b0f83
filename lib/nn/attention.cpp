#include "lib/nn/attention.hpp"

#include <cmath>

namespace vit {
namespace {

// The angles are those of `tokens`, which are positions in the whole sample.
Rope make_rope(Context& context, const AttentionSpec& spec, Range tokens) {
  if (spec.rope_frequencies.empty()) return {};
  const auto angles = [tokens, frequencies = spec.rope_frequencies] {
    std::vector<float> values;
    for (Index token = tokens.begin; token < tokens.end; ++token) {
      const auto position = static_cast<double>(token);
      for (const double frequency : frequencies) values.push_back(static_cast<float>(std::cos(position * frequency)));
      for (const double frequency : frequencies) values.push_back(static_cast<float>(std::sin(position * frequency)));
    }
    return values;
  };
  return {.x = {.stride = (spec.group + 2) * spec.head_dim},
          .count = spec.group + 1,  // the query heads, and K
          .angles = context.constants.table("rope", tokens.size(), spec.head_dim, angles)};
}

}  // namespace

AttentionBranch::AttentionBranch(Context& context, StreamShape stream, const AttentionSpec& spec)
    : context_(context),
      tokens_{0, stream.tokens},
      norm_(context, spec.norm, residual_layout(context.place), stream.features),
      qkv_(make_dense(context, spec.qkv, Half::first, {stream.features},
                      {spec.key_heads, (spec.group + 2) * spec.head_dim})),
      attention_(make_attention(
          context, {qkv_.plan().y, spec.key_heads, spec.head_dim, tokens_, tokens_, spec.group, spec.causal})),
      out_(context, stream, spec.out, {spec.key_heads, spec.group * spec.head_dim}),
      probability_dropout_(context, stream, spec.probability_dropout),
      rope_(make_rope(context, spec, context.place.shard(tokens_, qkv_.plan().y.tokens))) {}

void AttentionBranch::rotate(const Tensor& qkv, bool inverse) const {
  if (rope_.angles.given() && qkv.size() > 0)
    context_.run(Rope{{qkv, 0, rope_.x.stride}, rope_.count, rope_.angles, inverse});
}

AttentionBranch::Saved AttentionBranch::forward(const Pass& pass, const Tensor& stream) const {
  Arena& scratch = context_.scratch();
  const Arena::Scope scope(scratch);
  const Rows rows{pass.samples, tokens_};
  Saved saved{.norm = norm_.forward(stream, pass.tape)};
  saved.input = qkv_.input(rows, saved.norm.y, pass.tape);
  const Tensor qkv = qkv_.forward(rows, saved.input, attention_->saves_qkv() ? pass.tape : scratch, context_.compute);
  rotate(qkv, false);
  saved.attention = attention_->forward(pass.samples, {qkv, qkv}, probability_dropout_.during(pass), pass.tape);
  saved.out = out_.save(pass, tokens_, saved.attention.out);
  out_.add_to(pass, tokens_, saved.out, stream);
  return saved;
}

void AttentionBranch::backward(const Pass& pass, const Saved& saved, const Copy& gradient,
                               const Tensor& d_stream) const {
  const Arena::Scope scope(context_.scratch());
  const Rows rows{pass.samples, tokens_};
  const Tensor d_mixed = out_.backward(pass, tokens_, saved.out, d_stream, gradient);
  const Tensor d_qkv = attention_->backward(saved.attention, d_mixed).keys;
  rotate(d_qkv, true);
  const Tensor d_normed = qkv_.backward(rows, saved.input, d_qkv, context_.compute, pass.stash);
  norm_.backward(saved.norm, d_normed, d_stream);
}

}  // namespace vit
