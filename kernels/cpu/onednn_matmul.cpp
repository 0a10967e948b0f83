#include "kernels/cpu/onednn_matmul.hpp"

#include <dnnl.hpp>
#include <map>

#include "kernels/cpu/kernels.hpp"
#include "kernels/cpu/matmul_memory.hpp"
#include "kernels/cpu/memory.hpp"
#include "kernels/cpu/threads.hpp"

namespace vit::cpu {
namespace {

using Desc = dnnl::memory::desc;

dnnl::memory::data_type type_of(const Tensor& tensor) {
  return tensor.dtype == DType::bf16 ? dnnl::memory::data_type::bf16 : dnnl::memory::data_type::f32;
}

dnnl::memory::dims dims_of(const Tensor& t, bool transposed) {
  return transposed ? dnnl::memory::dims{t.cols, t.rows} : dnnl::memory::dims{t.rows, t.cols};
}

Desc describe(const Tensor& t, bool transposed = false) {
  // A dense row or column is the same memory either way round, and oneDNN mistakes the leading dimension of some.
  const bool vector = t.rows == 1 || (t.cols == 1 && t.stride == 1);
  if (vector) return {dims_of(t, transposed), type_of(t), dnnl::memory::format_tag::ab};
  return {dims_of(t, transposed), type_of(t),
          transposed ? dnnl::memory::dims{1, t.stride} : dnnl::memory::dims{t.stride, 1}};
}

void convert(const Tensor& from, const Tensor& to) {
  parallel_for(from.rows, from.cols, [&](Range rows) { copy({.from = from, .to = to}, rows); });
}

}  // namespace

class OneDnnMatMul::Cache {
 public:
  void multiply(const MatMul& op) {
    const bool pack =
        op.b_is_weight && (packed_.contains({op.b.data, op.transpose_b}) || has_room_to_pack(op.b, packed_bytes_));
    Primitive& matmul = primitive_for(op, pack);
    matmul.a.set_data_handle(op.a.data);
    matmul.b.set_data_handle(matmul.repacks ? packed(op, matmul) : op.b.data);
    matmul.out.set_data_handle(op.out.data);
    if (op.bias.given()) matmul.bias.set_data_handle(op.bias.data);
    matmul.scratchpad.set_data_handle(scratchpad_.reserve<std::byte>(matmul.scratchpad_bytes));
    const std::array<dnnl_exec_arg_t, 5> args{{{DNNL_ARG_SRC, matmul.a.get()},
                                               {DNNL_ARG_WEIGHTS, matmul.b.get()},
                                               {DNNL_ARG_DST, matmul.out.get()},
                                               {DNNL_ARG_SCRATCHPAD, matmul.scratchpad.get()},
                                               {DNNL_ARG_BIAS, matmul.bias.get(true)}}};
    const int count = op.bias.given() ? 5 : 4;
    dnnl::error::wrap_c_api(dnnl_primitive_execute(matmul.primitive.get(), stream_.get(), count, args.data()),
                            "oneDNN could not multiply two matrices");
  }

  // A product of two 16-bit numbers is exact in f32, so this gives what instructions for them would.
  void multiply_widened(MatMul op) {
    const Tensor a = op.a;
    const Tensor b = op.b;
    const Tensor out = op.out;
    op.a = wide_a_.matrix(a.rows, a.cols);
    op.b = wide_b_.matrix(b.rows, b.cols);
    op.b_is_weight = false;
    if (out.dtype != DType::f32) op.out = wide_out_.matrix(out.rows, out.cols);
    convert(a, op.a);
    convert(b, op.b);
    if (op.accumulate && out.dtype != DType::f32) convert(out, op.out);
    multiply(op);
    if (out.dtype != DType::f32) convert(op.out, out);
  }

  void forget_weights() { ++generation_; }

 private:
  struct Primitive {
    dnnl::matmul primitive;
    dnnl::memory a, b, out, bias, scratchpad;
    Index scratchpad_bytes = 0;
    Desc b_as_given, b_as_used;
    bool repacks = false;
  };

  struct Packed {
    Desc given_as, used_as;
    dnnl::memory given, used;
    dnnl::reorder reorder;
    Index generation = -1;
  };

  Primitive& primitive_for(const MatMul& op, bool pack) {
    const auto bit = [](bool flag) { return flag ? Index{1} : Index{0}; };
    const Key key{op.out.rows,
                  op.out.cols,
                  op.a.rows,
                  op.a.cols,
                  op.a.stride,
                  op.b.stride,
                  op.out.stride,
                  size_of(op.a.dtype),
                  size_of(op.out.dtype),
                  bit(op.transpose_a),
                  bit(op.transpose_b),
                  bit(op.accumulate),
                  bit(op.bias.given()),
                  bit(pack)};
    const auto found = primitives_.find(key);
    return found != primitives_.end() ? found->second
                                      : primitives_.emplace(key, make_primitive(op, pack)).first->second;
  }

  Primitive make_primitive(const MatMul& op, bool pack) const {
    dnnl::primitive_attr attributes;
    attributes.set_scratchpad_mode(dnnl::scratchpad_mode::user);
    attributes.set_fpmath_mode(dnnl::fpmath_mode::strict);  // fp32 is fp32, whatever the environment says
    if (op.accumulate) {
      dnnl::post_ops sum;
      sum.append_sum(1.0F);
      attributes.set_post_ops(sum);
    }
    const Desc a = describe(op.a, op.transpose_a);
    const Desc b = describe(op.b, op.transpose_b);
    const Desc wanted = pack ? Desc(dims_of(op.b, op.transpose_b), type_of(op.b), dnnl::memory::format_tag::any) : b;
    const Desc bias = op.bias.given() ? describe(op.bias) : Desc();
    const Desc out = describe(op.out);
#if DNNL_VERSION_MAJOR < 3
    const dnnl::matmul::primitive_desc plan(dnnl::matmul::desc(a, wanted, bias, out), attributes, engine_);
#else
    const dnnl::matmul::primitive_desc plan(engine_, a, wanted, bias, out, attributes);
#endif
    const auto handle = [&](const Desc& desc) { return dnnl::memory(desc, engine_, DNNL_MEMORY_NONE); };
    return {.primitive = dnnl::matmul(plan),
            .a = handle(a),
            .b = handle(plan.weights_desc()),
            .out = handle(out),
            .bias = op.bias.given() ? handle(bias) : dnnl::memory(),
            .scratchpad = handle(plan.scratchpad_desc()),
            .scratchpad_bytes = static_cast<Index>(plan.scratchpad_desc().get_size()),
            .b_as_given = b,
            .b_as_used = plan.weights_desc(),
            .repacks = plan.weights_desc() != b};
  }

  // A weight has one packed copy for each layout that some matmul wants.
  void* packed(const MatMul& op, const Primitive& matmul) {
    std::vector<Packed>& copies = packed_[{op.b.data, op.transpose_b}];
    auto copy = std::find_if(copies.begin(), copies.end(), [&](const Packed& other) {
      return other.given_as == matmul.b_as_given && other.used_as == matmul.b_as_used;
    });
    if (copy == copies.end()) {
      const dnnl::memory given(matmul.b_as_given, engine_, op.b.data);
      const dnnl::memory used(matmul.b_as_used, engine_);
      copy = copies.insert(copy, {matmul.b_as_given, matmul.b_as_used, given, used, dnnl::reorder(given, used)});
      packed_bytes_ += static_cast<Index>(matmul.b_as_used.get_size());
    }
    if (copy->generation != generation_) copy->reorder.execute(stream_, copy->given, copy->used);
    copy->generation = generation_;
    return copy->used.get_data_handle();
  }

  using Key = std::array<Index, 14>;

  dnnl::engine engine_{dnnl::engine::kind::cpu, 0};
  dnnl::stream stream_{engine_};
  std::map<Key, Primitive> primitives_;
  std::map<std::pair<const std::byte*, bool>, std::vector<Packed>> packed_;  // by weight, and whether it is transposed
  Index packed_bytes_ = 0;
  Index generation_ = 0;
  Workspace scratchpad_, wide_a_, wide_b_, wide_out_;
};

OneDnnMatMul::OneDnnMatMul() : cache_(std::make_unique<Cache>()) {}
OneDnnMatMul::~OneDnnMatMul() = default;

std::string OneDnnMatMul::library() {
  return "oneDNN " + std::to_string(dnnl::version()->major) + "." + std::to_string(dnnl::version()->minor);
}

void OneDnnMatMul::run(const MatMul& op) {
  const bool widens = MatMulPolicy::of_this_cpu().route(op.a.dtype) == MatMulRoute::onednn_widened;
  widens ? cache_->multiply_widened(op) : cache_->multiply(op);
}

void OneDnnMatMul::forget_weights() { cache_->forget_weights(); }

}  // namespace vit::cpu
