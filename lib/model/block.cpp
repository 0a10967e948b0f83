#include "lib/model/block.hpp"

namespace vit {

Block::Block(Context& context, const Config& config, Index layer)
    : context_(context),
      model_(config.model),
      name_("vit.encoder.layer." + std::to_string(layer)),
      stream_(context.place, model_),
      tokens_{0, model_.tokens()},
      kept_(layer + 1 == model_.num_hidden_layers ? kClassToken : tokens_),
      attention_norm_(context, name_ + ".layernorm_before", stream_.layout(), model_.hidden_size,
                      model_.layer_norm_eps),
      qkv_(context, name_ + (kept_ == tokens_ ? ".attention.attention.qkv" : ".attention.attention.kv"), Half::first,
           {model_.hidden_size}, {model_.num_attention_heads, (kept_ == tokens_ ? 3 : 2) * model_.head_dim()}),
      query_(kept_ == tokens_
                 ? std::nullopt
                 : std::optional(Linear(context, name_ + ".attention.attention.query", Half::first,
                                        {model_.hidden_size}, {model_.num_attention_heads, model_.head_dim()}))),
      attention_((config.parallel.sep_mode == SepMode::ring_attn ? make_ring_attention : make_all_to_all_attention)(
          context, {qkv_.plan().y, model_.num_attention_heads, model_.head_dim(), tokens_, kept_})),
      attention_out_(context, name_ + ".attention.output.dense", Half::second,
                     {model_.num_attention_heads, model_.head_dim()}, {model_.hidden_size}),
      mlp_norm_(context, name_ + ".layernorm_after", stream_.layout(), model_.hidden_size, model_.layer_norm_eps),
      up_(context, name_ + ".intermediate.dense", Half::first, {model_.hidden_size}, {model_.intermediate_size}),
      down_(context, name_ + ".output.dense", Half::second, {model_.intermediate_size}, {model_.hidden_size}),
      probability_dropout_(context, config, model_.attention_probs_dropout_prob, Purpose::attention_dropout, layer),
      attention_dropout_(DropoutSite::after_branch(context, config, Purpose::attention_output_dropout,
                                                   Purpose::attention_path, layer)),
      mlp_dropout_(DropoutSite::after_branch(context, config, Purpose::mlp_dropout, Purpose::mlp_path, layer)) {}

Block::Saved Block::forward(const Pass& pass, const Tensor& stream) const {
  const Saved saved = recompute(pass, stream);
  const Arena::Scope scope(context_.scratch());
  const Tensor kept = stream_.select(stream, kept_);
  down_.forward({pass.samples, kept_}, saved.activation, context_.scratch(), context_.compute,
                mlp_dropout_.add_to(pass, kept_, kept));
  return saved;
}

Block::Saved Block::recompute(const Pass& pass, const Tensor& stream) const {
  Arena& scratch = context_.scratch();
  const Arena::Scope scope(scratch);
  const Rows rows{pass.samples, kept_};
  const Tensor kept = stream_.select(stream, kept_);
  Saved saved;

  saved.attention_norm = attention_norm_.forward(stream, pass.tape);
  Arena& qkv_home = attention_->saves_qkv() ? pass.tape : scratch;
  const Tensor normed = saved.attention_norm.y;
  saved.qkv_input = qkv_.input({pass.samples, tokens_}, normed, pass.tape);
  const Tensor keys = qkv_.forward({pass.samples, tokens_}, saved.qkv_input, qkv_home, context_.compute);
  const Tensor queries =
      query_ ? query_->forward(rows, stream_.select(normed, kept_), qkv_home, context_.compute) : keys;
  saved.attention = attention_->forward(pass.samples, {queries, keys}, probability_dropout_.during(pass), pass.tape);
  saved.mixed = attention_out_.input(rows, saved.attention.out, pass.tape);
  attention_out_.forward(rows, saved.mixed, scratch, context_.compute, attention_dropout_.add_to(pass, kept_, kept));

  saved.mlp_norm = mlp_norm_.forward(kept, pass.tape);
  saved.mlp_input = up_.input(rows, saved.mlp_norm.y, pass.tape);
  const Tensor activation = up_.take_y(rows, pass.tape, context_.compute);
  saved.gelu =
      up_.forward(rows, saved.mlp_input, pass.tape, context_.compute, Gelu{.form = model_.hidden_act, .y = activation});
  saved.activation = down_.input(rows, activation, pass.tape);
  return saved;
}

void Block::backward(const Pass& pass, const Saved& saved, const Tensor& d_stream) const {
  const Arena::Scope scope(context_.scratch());
  const DType compute = context_.compute;
  const Rows rows{pass.samples, kept_};
  const Tensor d_kept = stream_.select(d_stream, kept_);
  const Copy to_attention = attention_dropout_.branch_gradient_operation(pass, kept_, d_kept);
  {
    const Arena::Scope mlp_scope(context_.scratch());
    const Tensor d_branch = mlp_dropout_.branch_gradient(pass, kept_, d_kept);
    const Tensor d_hidden = down_.backward(rows, saved.activation, d_branch, compute, pass.stash,
                                           GeluBackward{model_.hidden_act, saved.gelu});
    const Tensor d_normed = up_.backward(rows, saved.mlp_input, d_hidden, compute, pass.stash);
    mlp_norm_.backward(saved.mlp_norm, d_normed, d_kept, to_attention);
  }
  const Tensor d_branch = to_attention.to.given() ? to_attention.to : d_kept;
  const Tensor d_mixed = attention_out_.backward(rows, saved.mixed, d_branch, compute, pass.stash);
  const Qkv d_qkv = attention_->backward(saved.attention, d_mixed);
  const Tensor normed = saved.attention_norm.y;
  const Tensor d_normed = qkv_.backward({pass.samples, tokens_}, saved.qkv_input, d_qkv.keys, compute, pass.stash);
  if (query_) {
    const Tensor d_queried = stream_.select(d_normed, kept_);
    query_->backward(rows, stream_.select(normed, kept_), d_qkv.queries, DType::f32, pass.stash,
                     Copy{.to = d_queried, .plus = d_queried});
  }
  attention_norm_.backward(saved.attention_norm, d_normed, d_stream);
}

}  // namespace vit
