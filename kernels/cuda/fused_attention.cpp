#include "kernels/cuda/fused_attention.hpp"

#ifdef VIT_CUDNN

#include <cudnn_frontend.h>

#include <map>

#include "kernels/causal_mask.hpp"
#include "kernels/cuda/cudnn.hpp"

namespace vit::cuda {
namespace {

namespace fe = cudnn_frontend;

// Up to this version, backward pads the keys by a copy from host memory that a CUDA graph could not replay.
constexpr std::size_t kLastThatPads = 91500;

// Operands go by their place in this list, which ends after `out` in forward.
enum Operand : std::uint8_t { log_sum_exp = 1, q, k, v, out, d_out, d_q, d_k, d_v };

std::map<Operand, Heads> operands_of(const AttentionHeads& op) {
  std::map<Operand, Heads> all{{q, op.q}, {k, op.k}, {v, op.v}, {out, op.out}};
  if (op.is_backward()) all.insert({{d_out, op.d_out}, {d_q, op.d_q}, {d_k, op.d_k}, {d_v, op.d_v}});
  return all;
}

bool is_aligned(const Tensor& tensor) { return reinterpret_cast<std::uintptr_t>(tensor.data) % 16 == 0; }

// The cases that cuDNN is not asked to take. Its own dropout would make the masks depend on the layout.
std::optional<Refusal> why_not(const AttentionHeads& op) {
  const AttentionShape& shape = op.shape;
  if (op.dropout.active()) return Refusal{"it has dropout"};
  if (shape.head_dim % 8 != 0 || shape.head_dim > 128) return Refusal{"a head's size is not a multiple of 8 up to 128"};
  if (shape.queries.size() < 2 || shape.keys.size() < 2) return Refusal{"it has one query or one key"};
  if (is_masked(shape) && shape.queries != shape.keys) return Refusal{"its causal mask is not on the diagonal"};
  bool regular = op.log_sum_exp.dense();
  for (const auto& [name, heads] : operands_of(op))
    regular = regular && heads.first.dtype == op.q.first.dtype && heads.first.stride % 8 == 0 &&
              heads.head_stride % 8 == 0 && is_aligned(heads.first);
  if (!regular) return Refusal{"its operands are unaligned or differ in type"};
  if (op.is_backward() && cudnnGetVersion() <= kLastThatPads)
    return Refusal{"cuDNN's backward cannot be recorded in a graph up to version 9.15.0", true};
  return std::nullopt;
}

// cuDNN wants one stride from query head to query head. Where something else, such as K and V, lies between the
// groups, each sample is a call of its own, in which the key heads serve as cuDNN's batch.
bool batches_key_heads(const AttentionHeads& op) {
  const auto has_gaps = [](const Heads& heads) {
    return heads.group > 1 && heads.count > 1 && heads.head_stride != heads.group * heads.first.cols;
  };
  return has_gaps(op.q) || has_gaps(op.d_q);
}

// The repeatable backward stores the scores' gradient in 16 bits, in whole tiles, beside a few f32 rows.
Index workspace_of_a_task(const AttentionHeads& op) {
  return op.shape.group * round_up(op.shape.queries.size(), 128) *
         (2 * round_up(op.shape.keys.size(), 128) + 4 * op.shape.head_dim + 16);
}

// Cuts the tasks into runs of at most `most`, of whole samples if one fits. A plan takes about a second to build, and
// these have two sizes at most.
std::vector<Range> cut(const AttentionHeads& op, Index most) {
  const Index heads = op.shape.heads.size();
  const Index step = most >= heads ? most / heads * heads : most;
  const Index span = most >= heads ? op.tasks() : heads;
  std::vector<Range> runs;
  for (Index start = 0; start < op.tasks(); start += span) {
    for (Index task = start; task < start + span; task += step)
      runs.push_back({task, std::min(task + step, start + span)});
  }
  return runs;
}

std::shared_ptr<fe::graph::Graph> describe(const AttentionHeads& op) {
  using fe::graph::Tensor_attributes;
  const AttentionShape& shape = op.shape;
  auto graph = std::make_shared<fe::graph::Graph>();
  graph->set_io_data_type(op.q.first.dtype == DType::f16 ? fe::DataType_t::HALF : fe::DataType_t::BFLOAT16)
      .set_intermediate_data_type(fe::DataType_t::FLOAT)
      .set_compute_data_type(fe::DataType_t::FLOAT);

  const auto operands = operands_of(op);
  const bool by_key_head = batches_key_heads(op);
  const Index batch = by_key_head ? shape.heads.size() : shape.samples.size();
  const Index key_heads = by_key_head ? 1 : shape.heads.size();
  const auto lay_out = [&](Tensor_attributes& tensor, Operand name) -> Tensor_attributes& {
    const Index queries = shape.queries.size();
    tensor.set_uid(name);
    if (name == log_sum_exp) {
      return tensor.set_data_type(fe::DataType_t::FLOAT)
          .set_dim({batch, key_heads * shape.group, queries, 1})
          .set_stride({key_heads * shape.group * queries, queries, 1, 1});
    }
    const Heads& heads = operands.at(name);
    return tensor.set_dim({batch, key_heads * heads.group, heads.first.rows, shape.head_dim})
        .set_stride({by_key_head ? heads.head_stride : heads.sample_stride(),
                     heads.group > 1 ? shape.head_dim : heads.head_stride, heads.first.stride, 1});
  };
  const auto input = [&](Operand name) {
    Tensor_attributes tensor;
    return graph->tensor(lay_out(tensor, name));
  };
  const auto outputs = [&](const auto& tensors, const std::vector<Operand>& names) {
    for (std::size_t i = 0; i < names.size(); ++i) lay_out(*tensors[i], names[i]).set_output(true);
  };

  const float scale = 1 / std::sqrt(static_cast<float>(shape.head_dim));
  if (op.is_backward()) {
    const auto options = fe::graph::SDPA_backward_attributes()
                             .set_attn_scale(scale)
                             .set_causal_mask(is_masked(shape))
                             .set_deterministic_algorithm(true);
    outputs(graph->sdpa_backward(input(q), input(k), input(v), input(out), input(d_out), input(log_sum_exp), options),
            {d_q, d_k, d_v});
  } else {
    const auto options =
        fe::graph::SDPA_attributes().set_attn_scale(scale).set_causal_mask(is_masked(shape)).set_generate_stats(true);
    outputs(graph->sdpa(input(q), input(k), input(v), options), {out, log_sum_exp});
  }
  return graph;
}

class Engine {
 public:
  explicit Engine(Launcher& launcher) : launcher_(launcher) {}

  // Only backward needs a large workspace. Where cuDNN wants more than we expected, its runs of tasks are halved.
  std::optional<Refusal> run(const AttentionHeads& op) {
    if (auto refusal = why_not(op)) return refusal;
    const Index limit = launcher_.workspace().limit();
    const Index at_once = batches_key_heads(op) ? op.shape.heads.size() : op.tasks();
    const Index expected = op.is_backward() ? std::min(at_once, limit / workspace_of_a_task(op)) : at_once;
    for (Index most = expected; most > 0; most = op.is_backward() ? most / 2 : 0) {
      const std::vector<Range> runs = cut(op, most);
      Index bytes = 0;
      for (const Range tasks : {runs.front(), runs.back()}) {
        const Plan& plan = plan_for(op.slice(tasks));
        if (!plan.graph) return Refusal{"cuDNN has no kernel for it (" + plan.error + ")", true};
        bytes = std::max(bytes, plan.bytes);
      }
      if (bytes > limit) continue;
      for (const Range tasks : runs) execute(op.slice(tasks));
      return std::nullopt;
    }
    return Refusal{"cuDNN's workspace would be too large"};
  }

 private:
  struct Plan {
    std::shared_ptr<fe::graph::Graph> graph;  // none if cuDNN has no kernel for it
    std::int64_t bytes = 0;                   // of workspace, with room for a copy of the statistics at its start
    std::string error;
  };

  static Index room_for_statistics(const AttentionHeads& op) { return round_up(op.log_sum_exp.bytes(), kAlignment); }

  void execute(const AttentionHeads& op) {
    const Plan& plan = plan_for(op);
    std::byte* workspace = launcher_.workspace().take(plan.bytes);
    const Tensor& own = op.log_sum_exp;
    const bool staged = !is_aligned(own);  // as in a later run of tasks
    const Tensor statistics = staged ? Tensor{workspace, DType::f32, own.rows, own.cols} : own;
    if (staged && op.is_backward()) launch(launcher_.stream(), Copy{.from = own, .to = statistics});
    std::unordered_map<std::int64_t, void*> pointers{{log_sum_exp, statistics.data}};
    for (const auto& [name, heads] : operands_of(op)) pointers[name] = heads.first.data;
    if (auto status = plan.graph->execute(handle_.get(), pointers, workspace + room_for_statistics(op));
        status.is_bad())
      throw std::runtime_error("cuDNN's attention failed; try cuda.cudnn: false. " + status.get_message());
    if (staged && !op.is_backward()) launch(launcher_.stream(), Copy{.from = statistics, .to = own});
  }

  const Plan& plan_for(const AttentionHeads& op) {
    const AttentionShape& shape = op.shape;
    std::vector<Index> key{shape.samples.size(), shape.heads.size(),       shape.group,
                           shape.head_dim,       is_masked(shape) ? 1 : 0, static_cast<Index>(op.q.first.dtype)};
    for (const auto& [name, heads] : operands_of(op))
      key.insert(key.end(), {heads.first.rows, heads.first.stride, heads.head_stride});
    const auto [found, is_new] = plans_.try_emplace(key);
    if (is_new) found->second = make_plan(op);
    return found->second;
  }

  Plan make_plan(const AttentionHeads& op) {
    if (!handle_) handle_ = start_cudnn(launcher_.stream());
    Plan plan{describe(op)};
    fe::graph::Graph& graph = *plan.graph;
    fe::error_t status = graph.validate();
    if (status.is_good()) status = graph.build_operation_graph(handle_.get());
    if (status.is_good()) status = graph.create_execution_plans({fe::HeurMode_t::A});
    if (status.is_good())
      status = graph.deselect_numeric_notes({fe::NumericalNote_t::NONDETERMINISTIC}).check_support();
    if (status.is_good()) status = graph.build_plans();
    if (status.is_good()) status = graph.get_workspace_size(plan.bytes);
    if (status.is_bad()) return {.error = status.get_message().substr(0, status.get_message().find('\n'))};
    plan.bytes += room_for_statistics(op);
    return plan;
  }

  Launcher& launcher_;
  CudnnHandle handle_;  // from the first plan on
  std::map<std::vector<Index>, Plan> plans_;
};

}  // namespace

FusedAttention make_fused_attention(Launcher& launcher) {
  return [engine = std::make_shared<Engine>(launcher)](const AttentionHeads& op) { return engine->run(op); };
}

std::string cudnn_name() {
  const std::size_t version = cudnnGetVersion();
  return "cuDNN " + std::to_string(version / 10000) + "." + std::to_string(version / 100 % 100);
}

}  // namespace vit::cuda

#else

std::string vit::cuda::cudnn_name() { return {}; }
vit::cuda::FusedAttention vit::cuda::make_fused_attention(Launcher& /*launcher*/) { return {}; }

#endif
