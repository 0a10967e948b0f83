#include "lib/models/vision/class_token_block.hpp"

#include "lib/models/vision/shape.hpp"

namespace vit {
namespace {

class ClassTokenBlock final : public Layer {
 public:
  ClassTokenBlock(Context& context, StreamShape stream, const AttentionSpec& spec, const DenseSpec& query,
                  const MlpSpec& mlp)
      : context_(context),
        stream_(context.place, stream),
        norm_(context, spec.norm, stream_.layout(), stream.features),
        keys_(make_dense(context, spec.qkv, Half::first, {stream.features}, {spec.key_heads, 2 * spec.head_dim})),
        query_(make_dense(context, query, Half::first, {stream.features}, {spec.key_heads, spec.head_dim})),
        attention_(make_attention(context,
                                  {keys_.plan().y, spec.key_heads, spec.head_dim, stream_.all_tokens(), kClassToken})),
        out_(context, stream, spec.out, {spec.key_heads, spec.head_dim}),
        probability_dropout_(context, stream, spec.probability_dropout),
        mlp_(context, stream, mlp) {}

  void forward(const Pass& pass, const Tensor& stream, std::any& saved) const override {
    recompute(pass, stream, saved);
    mlp_.add_to(pass, kClassToken, record_in<Saved>(saved).mlp, class_rows(stream_, stream));
  }

  void recompute(const Pass& pass, const Tensor& stream, std::any& record) const override {
    Arena& scratch = context_.scratch();
    const Arena::Scope scope(scratch);
    Arena& home = attention_->saves_qkv() ? pass.tape : scratch;
    const Rows all{pass.samples, stream_.all_tokens()};
    const Rows first{pass.samples, kClassToken};
    const Tensor kept = class_rows(stream_, stream);
    auto& saved = record_in<Saved>(record);
    saved.norm = norm_.forward(stream, pass.tape);
    saved.input = keys_.input(all, saved.norm.y, pass.tape);
    const Tensor keys = keys_.forward(all, saved.input, home, context_.compute);
    const Tensor queries = query_.forward(first, class_rows(stream_, saved.norm.y), home, context_.compute);
    saved.attention =
        attention_->forward(pass.samples, {queries, keys}, probability_dropout_.during(pass), {}, pass.tape);
    saved.out = out_.save(pass, kClassToken, saved.attention.out);
    out_.add_to(pass, kClassToken, saved.out, kept);
    saved.mlp = mlp_.activate(pass, kClassToken, kept);
  }

  void backward(const Pass& pass, const std::any& record, const Tensor& d_stream) const override {
    const Arena::Scope scope(context_.scratch());
    const auto& saved = std::any_cast<const Saved&>(record);
    const Rows all{pass.samples, stream_.all_tokens()};
    const Rows first{pass.samples, kClassToken};
    const Tensor d_kept = class_rows(stream_, d_stream);
    const DropoutAdd gradient = out_.gradient_operation(pass, kClassToken, d_kept);
    mlp_.backward(pass, kClassToken, saved.mlp, d_kept, gradient);
    const Tensor d_mixed = out_.backward(pass, kClassToken, saved.out, d_kept, gradient);
    const Projections d_qkv = attention_->backward(saved.attention, d_mixed);
    const Tensor d_normed = keys_.backward(all, saved.input, d_qkv.keys, context_.compute, pass.stash);
    const Tensor d_queried = class_rows(stream_, d_normed);
    query_.backward(first, class_rows(stream_, saved.norm.y), d_qkv.queries, DType::f32, pass.stash,
                    DropoutAdd{.to = d_queried, .plus = d_queried});
    norm_.backward(saved.norm, d_normed, d_stream);
  }

 private:
  struct Saved {
    Norm::Saved norm;
    Linear::Input input;
    SelfAttention::Saved attention;
    BranchOutput::Saved out;
    MlpBranch::Saved mlp;
  };

  Context& context_;
  StreamShard stream_;
  Norm norm_;
  Linear keys_;
  Linear query_;
  std::unique_ptr<SelfAttention> attention_;
  BranchOutput out_;
  DropoutSite probability_dropout_;
  MlpBranch mlp_;
};

}  // namespace

std::unique_ptr<Layer> make_class_token_block(Context& context, const BlockSpec& spec, const DenseSpec& query) {
  return std::make_unique<ClassTokenBlock>(context, spec.stream, spec.attention, query, spec.mlp);
}

}  // namespace vit
