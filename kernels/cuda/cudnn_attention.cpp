#include "kernels/cuda/cudnn_attention.hpp"

#ifdef VIT_CUDNN

#include <cudnn_frontend.h>

#include <map>

#include "kernels/causal_mask.hpp"
#include "kernels/cuda/cudnn.hpp"

namespace vit::cuda {
namespace {

namespace fe = cudnn_frontend;

// The numbers by which a graph knows its tensors.
enum Operand : std::uint8_t { log_sum_exp = 1, mask, bias, q, k, v, out, d_out, d_q, d_k, d_v };

std::map<Operand, Heads> operands_of(const AttentionHeads& op) {
  std::map<Operand, Heads> all{{q, op.q}, {k, op.k}, {v, op.v}, {out, op.out}};
  if (op.is_backward()) all.insert({{d_out, op.d_out}, {d_q, op.d_q}, {d_k, op.d_k}, {d_v, op.d_v}});
  return all;
}

bool is_aligned(const Tensor& tensor) { return reinterpret_cast<std::uintptr_t>(tensor.data) % 16 == 0; }

// cuDNN wants one stride from head to head.
bool is_regular(const Heads& heads, DType dtype) {
  const bool has_gaps = heads.group > 1 && heads.count > 1 && heads.head_stride != heads.group * heads.first.cols;
  return heads.first.dtype == dtype && heads.first.stride % 8 == 0 && heads.head_stride % 8 == 0 && !has_gaps &&
         is_aligned(heads.first);
}

// Up to 9.15.0, backward pads other numbers of keys by a copy from host memory, which a CUDA graph could not replay.
std::optional<Refusal> why_not(const AttentionHeads& op) {
  for (const auto& [name, heads] : operands_of(op)) {
    if (!is_regular(heads, op.q.first.dtype)) return Refusal{"its operands are unaligned or differ in type"};
  }
  const std::size_t version = cudnnGetVersion();
  if (version == 91000 || version == 91001) return Refusal{"attention is faulty in cuDNN 9.10.0 and 9.10.1", true};
  if (op.is_backward() && version <= 91500 && op.shape.keys.size() % 128 != 0)
    return Refusal{"cuDNN's backward needs a multiple of 128 keys up to version 9.15.0", true};
  return std::nullopt;
}

// cuDNN's own dropout would make the masks depend on the layout. Without dropout, this shape is empty.
Tensor shape_of_mask(const AttentionHeads& op) {
  if (!op.dropout.active()) return {};
  return {nullptr, op.q.first.dtype, op.log_sum_exp.size(), round_up(op.shape.keys.size(), 8)};
}

// One serves all heads. It is empty without a window or documents.
Tensor shape_of_bias(const AttentionHeads& op) {
  const AttentionShape& shape = op.shape;
  if (!hides_early_keys(shape)) return {};
  return {nullptr, op.q.first.dtype, shape.samples.size() * shape.queries.size(), round_up(shape.keys.size(), 8)};
}

std::shared_ptr<fe::graph::Graph> describe(const AttentionHeads& op, bool deterministic) {
  using fe::graph::Tensor_attributes;
  const AttentionShape& shape = op.shape;
  auto graph = std::make_shared<fe::graph::Graph>();
  graph->set_io_data_type(op.q.first.dtype == DType::f16 ? fe::DataType_t::HALF : fe::DataType_t::BFLOAT16)
      .set_intermediate_data_type(fe::DataType_t::FLOAT)
      .set_compute_data_type(fe::DataType_t::FLOAT);

  const auto operands = operands_of(op);
  const auto lay_out = [&](Tensor_attributes& tensor, Operand name) -> Tensor_attributes& {
    tensor.set_uid(name);
    if (name == log_sum_exp || name == mask || name == bias) {
      const Index heads = name == bias ? 1 : shape.query_heads();
      const Index queries = shape.queries.size();
      const Index keys = name == log_sum_exp ? 1 : shape.keys.size();
      const Index stride = name == log_sum_exp ? 1 : round_up(keys, 8);
      if (name == log_sum_exp) tensor.set_data_type(fe::DataType_t::FLOAT);
      return tensor.set_dim({shape.samples.size(), heads, queries, keys})
          .set_stride({heads * queries * stride, queries * stride, stride, 1});
    }
    const Heads& heads = operands.at(name);
    return tensor.set_dim({shape.samples.size(), heads.count * heads.group, heads.first.rows, shape.head_dim})
        .set_stride(
            {heads.sample_stride(), heads.group > 1 ? shape.head_dim : heads.head_stride, heads.first.stride, 1});
  };
  const auto input = [&](Operand name) {
    Tensor_attributes tensor;
    return graph->tensor(lay_out(tensor, name));
  };
  const auto outputs = [&](const auto& tensors, const std::vector<Operand>& names) {
    for (std::size_t i = 0; i < names.size(); ++i) lay_out(*tensors[i], names[i]).set_output(true);
  };
  const auto scalar = [&](float value) { return graph->tensor(Tensor_attributes(value)); };

  const float scale = 1 / std::sqrt(static_cast<float>(shape.head_dim));
  const float kept = 1 - op.dropout.probability;
  if (op.is_backward()) {
    auto options = fe::graph::SDPA_backward_attributes()
                       .set_attn_scale(scale)
                       .set_causal_mask(is_masked(shape))
                       .set_deterministic_algorithm(deterministic);
    if (op.dropout.active()) options.set_dropout(input(mask), scalar(1 / kept), scalar(kept));
    if (hides_early_keys(shape)) options.set_bias(input(bias));
    outputs(graph->sdpa_backward(input(q), input(k), input(v), input(out), input(d_out), input(log_sum_exp), options),
            {d_q, d_k, d_v});
  } else {
    auto options =
        fe::graph::SDPA_attributes().set_attn_scale(scale).set_causal_mask(is_masked(shape)).set_generate_stats(true);
    if (op.dropout.active()) options.set_dropout(input(mask), scalar(1 / kept));
    if (hides_early_keys(shape)) options.set_bias(input(bias));
    outputs(graph->sdpa(input(q), input(k), input(v), options), {out, log_sum_exp});
  }
  return graph;
}

class Engine final : public CudnnAttention {
 public:
  Engine(Launcher& launcher, bool deterministic) : launcher_(launcher), deterministic_(deterministic) {}

  std::optional<Refusal> prepare(const AttentionHeads& op) override {
    if (auto refusal = why_not(op)) return refusal;
    const Plan& plan = plan_for(op);
    return plan.graph ? std::nullopt : std::optional(Refusal{"cuDNN has no kernel for it (" + plan.error + ")", true});
  }

  void run(const AttentionHeads& op) override {
    const Plan& plan = plan_for(op);
    const Tensor& own = op.log_sum_exp;
    Tensor staged = is_aligned(own) && own.dense() ? Tensor{} : Tensor{nullptr, DType::f32, own.rows, own.cols};
    Tensor kept = shape_of_mask(op);
    Tensor early = shape_of_bias(op);
    std::byte* workspace = launcher_.workspace().take({&staged, &kept, &early}, plan.bytes);
    std::unordered_map<std::int64_t, void*> pointers{{log_sum_exp, (staged.given() ? staged : own).data}};
    for (const auto& [name, heads] : operands_of(op)) pointers[name] = heads.first.data;
    if (kept.given()) {
      pointers[mask] = kept.data;
      launch(launcher_.stream(), DropoutMask{op.shape, op.dropout, kept});
    }
    if (early.given()) {
      pointers[bias] = early.data;
      launch(launcher_.stream(), EarlyKeyBias{op.shape, early});
    }
    if (staged.given() && op.is_backward()) launch(launcher_.stream(), Copy{.from = own, .to = staged});
    if (auto status = plan.graph->execute(handle_.get(), pointers, workspace); status.is_bad())
      throw std::runtime_error("cuDNN's attention failed; try cuda.cudnn: false. " + status.get_message());
    if (staged.given() && !op.is_backward()) launch(launcher_.stream(), Copy{.from = staged, .to = own});
  }

 private:
  struct Plan {
    std::shared_ptr<fe::graph::Graph> graph;  // none if cuDNN has no kernel for it
    std::int64_t bytes = 0;                   // of workspace
    std::string error;
  };

  const Plan& plan_for(const AttentionHeads& op) {
    const AttentionShape& shape = op.shape;
    std::vector<Index> key{shape.samples.size(),
                           shape.heads.size(),
                           shape.group,
                           shape.head_dim,
                           is_masked(shape) ? 1 : 0,
                           static_cast<Index>(op.q.first.dtype),
                           hides_early_keys(shape) ? 1 : 0};
    for (const auto& [name, heads] : operands_of(op))
      key.insert(key.end(), {heads.first.rows, heads.first.stride, heads.head_stride});
    const auto [found, is_new] = plans_.try_emplace({key, op.dropout.probability});
    if (is_new) found->second = make_plan(op);
    return found->second;
  }

  Plan make_plan(const AttentionHeads& op) {
    if (!handle_) handle_ = start_cudnn(launcher_.stream());
    Plan plan{describe(op, deterministic_)};
    fe::graph::Graph& graph = *plan.graph;
    fe::error_t status = graph.validate();
    if (status.is_good()) status = graph.build_operation_graph(handle_.get());
    if (status.is_good()) status = graph.create_execution_plans({fe::HeurMode_t::A});
    if (status.is_good() && deterministic_) graph.deselect_numeric_notes({fe::NumericalNote_t::NONDETERMINISTIC});
    if (status.is_good()) status = graph.check_support();
    if (status.is_good()) status = graph.build_plans();
    if (status.is_good()) status = graph.get_workspace_size(plan.bytes);
    if (status.is_bad()) return {.error = status.get_message().substr(0, status.get_message().find('\n'))};
    return plan;
  }

  Launcher& launcher_;
  bool deterministic_;
  CudnnHandle handle_;  // from the first plan on
  std::map<std::pair<std::vector<Index>, float>, Plan> plans_;
};

}  // namespace

std::unique_ptr<CudnnAttention> make_cudnn_attention(Launcher& launcher, bool deterministic) {
  return std::make_unique<Engine>(launcher, deterministic);
}

std::string cudnn_name() {
  const std::size_t version = cudnnGetVersion();
  return "cuDNN " + std::to_string(version / 10000) + "." + std::to_string(version / 100 % 100);
}

}  // namespace vit::cuda

#else

std::string vit::cuda::cudnn_name() { return {}; }

std::unique_ptr<vit::cuda::CudnnAttention> vit::cuda::make_cudnn_attention(Launcher& /*launcher*/,
                                                                           bool /*deterministic*/) {
  return nullptr;
}

#endif
