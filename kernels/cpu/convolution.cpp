#include "kernels/cpu/convolution.hpp"

#include <dnnl.hpp>
#include <map>

#include "kernels/cpu/memory.hpp"

namespace vit::cpu {
namespace {

using Desc = dnnl::memory::desc;
using Dims = dnnl::memory::dims;
using Tag = dnnl::memory::format_tag;
using Result = Convolve::Result;

constexpr auto kDirect = dnnl::algorithm::convolution_direct;
constexpr auto kForward = dnnl::prop_kind::forward_training;

dnnl::memory::data_type type_of(const Tensor& tensor) {
  return tensor.dtype == DType::bf16 ? dnnl::memory::data_type::bf16 : dnnl::memory::data_type::f32;
}

// An operation in oneDNN's terms. Its 2D kernels are its best, so they also take what has one dimension.
struct Problem {
  explicit Problem(const Convolve& op) {
    const ConvGeometry& window = op.window;
    const bool flat = window.input[0] == 1 && window.kernel[0] == 1 && window.padding[0] == 0;
    const auto dims = [&](Dims leading, const ConvGeometry::Sizes& sizes) {
      for (std::size_t dim = flat ? 1 : 0; dim < sizes.size(); ++dim) leading.push_back(sizes[dim]);
      return leading;
    };
    const Index samples = op.x.rows / window.inputs();
    const Tag image = flat ? Tag::nhwc : Tag::ndhwc;
    x = {dims({samples, op.x.cols}, window.input), type_of(op.x), image};
    y = {dims({samples, op.y.cols}, {window.output(0), window.output(1), window.output(2)}), type_of(op.y), image};
    w = {dims({op.y.cols, op.x.cols}, window.kernel), type_of(op.w), flat ? Tag::ihwo : Tag::idhwo};
    any_w = {dims({op.y.cols, op.x.cols}, window.kernel), type_of(op.w), Tag::any};
    if (op.bias.given()) bias = {{op.y.cols}, type_of(op.bias), Tag::a};
    stride = dims({}, window.stride);
    padding = dims({}, window.padding);
  }

  Desc x, w, any_w, y, bias;
  Dims stride, padding;
};

// oneDNN 2 takes a primitive's arguments in a `desc` of their own.
template <class Primitive, class... Hint>
auto planner(const dnnl::engine& engine, const Hint&... hint) {
  return [&](const auto&... arguments) {
    dnnl::primitive_attr attributes;
    attributes.set_scratchpad_mode(dnnl::scratchpad_mode::user);
    attributes.set_fpmath_mode(dnnl::fpmath_mode::strict);
#if DNNL_VERSION_MAJOR < 3
    return typename Primitive::primitive_desc(typename Primitive::desc(arguments...), attributes, engine, hint...);
#else
    return typename Primitive::primitive_desc(engine, arguments..., hint..., attributes);
#endif
  };
}

}  // namespace

class Convolver::Cache {
 public:
  void run(const Convolve& op) {
    const Key key{op.result, op.window, op.x.rows, op.x.cols, op.y.cols, op.bias.given(), op.x.dtype, op.y.dtype};
    auto found = plans_.find(key);
    if (found == plans_.end()) found = plans_.emplace(key, make_plan(op)).first;
    Plan& plan = found->second;
    plan.x.set_data_handle(op.x.data);
    plan.w.set_data_handle(op.w.data);
    plan.y.set_data_handle(op.y.data);
    if (op.bias.given()) plan.bias.set_data_handle(op.bias.data);
    plan.blocked_w.set_data_handle(blocked_w_.reserve<std::byte>(plan.blocked_bytes));
    plan.scratchpad.set_data_handle(scratchpad_.reserve<std::byte>(plan.scratchpad_bytes));

    if (op.result != Result::dw) plan.reorder.execute(stream_, plan.w, plan.blocked_w);
    plan.primitive.execute(stream_, plan.arguments);
    if (op.result == Result::dw) plan.reorder.execute(stream_, plan.blocked_w, plan.w);
  }

 private:
  struct Plan {
    dnnl::primitive primitive;
    dnnl::reorder reorder;  // between our weight and the primitive's
    dnnl::memory x, w, blocked_w, y, bias, scratchpad;
    Index blocked_bytes = 0;
    Index scratchpad_bytes = 0;
    std::unordered_map<int, dnnl::memory> arguments;
  };

  Plan make_plan(const Convolve& op) const {
    const Problem p(op);
    const auto handle = [&](const Desc& desc) { return dnnl::memory(desc, engine_, DNNL_MEMORY_NONE); };
    Plan plan{.x = handle(p.x), .w = handle(p.w), .y = handle(p.y)};
    const auto adopt = [&](const dnnl::primitive_desc& chosen, const Desc& blocked, const std::array<int, 3>& names) {
      plan.primitive = dnnl::primitive(chosen);
      plan.blocked_w = handle(blocked);
      plan.blocked_bytes = static_cast<Index>(blocked.get_size());
      plan.scratchpad = handle(chosen.scratchpad_desc());
      plan.scratchpad_bytes = static_cast<Index>(chosen.scratchpad_desc().get_size());
      plan.arguments = {
          {names[0], plan.x}, {names[1], plan.blocked_w}, {names[2], plan.y}, {DNNL_ARG_SCRATCHPAD, plan.scratchpad}};
    };

    // A gradient is planned with a hint of its forward convolution.
    Convolve as_forward = op;
    as_forward.x.dtype = as_forward.w.dtype = op.result == Result::y ? op.x.dtype : op.y.dtype;
    const Problem f(as_forward);
    const auto forward = planner<dnnl::convolution_forward>(engine_)(kForward, kDirect, f.x, f.any_w, f.bias, f.y,
                                                                     p.stride, p.padding, p.padding);
    if (op.result == Result::dw) {
      const auto chosen = planner<dnnl::convolution_backward_weights>(engine_, forward)(kDirect, p.x, p.any_w, p.y,
                                                                                        p.stride, p.padding, p.padding);
      adopt(chosen, chosen.diff_weights_desc(), {DNNL_ARG_SRC, DNNL_ARG_DIFF_WEIGHTS, DNNL_ARG_DIFF_DST});
      dnnl::post_ops sum;
      sum.append_sum(1.0F);
      dnnl::primitive_attr adding;
      adding.set_post_ops(sum);
      plan.reorder = dnnl::reorder(plan.blocked_w, plan.w, adding);
      return plan;
    }
    if (op.result == Result::dx) {
      const auto chosen = planner<dnnl::convolution_backward_data>(engine_, forward)(kDirect, p.x, p.any_w, p.y,
                                                                                     p.stride, p.padding, p.padding);
      adopt(chosen, chosen.weights_desc(), {DNNL_ARG_DIFF_SRC, DNNL_ARG_WEIGHTS, DNNL_ARG_DIFF_DST});
    } else {
      adopt(forward, forward.weights_desc(), {DNNL_ARG_SRC, DNNL_ARG_WEIGHTS, DNNL_ARG_DST});
      if (op.bias.given()) plan.arguments[DNNL_ARG_BIAS] = plan.bias = handle(p.bias);
    }
    plan.reorder = dnnl::reorder(plan.w, plan.blocked_w);
    return plan;
  }

  using Key = std::tuple<Result, ConvGeometry, Index, Index, Index, bool, DType, DType>;

  dnnl::engine engine_{dnnl::engine::kind::cpu, 0};
  dnnl::stream stream_{engine_};
  std::map<Key, Plan> plans_;
  Workspace blocked_w_, scratchpad_;
};

Convolver::Convolver() : cache_(std::make_unique<Cache>()) {}
Convolver::~Convolver() = default;

void Convolver::run(const Convolve& op) { cache_->run(op); }

}  // namespace vit::cpu
