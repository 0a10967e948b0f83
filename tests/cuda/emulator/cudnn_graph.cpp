// Computes a cuDNN graph one operation at a time, from its descriptors. Tensors are [samples, heads, rows, columns].
#include <algorithm>
#include <array>
#include <cmath>
#include <memory>

#include "tests/cuda/emulator/cudnn.hpp"

namespace vit::emulator {
namespace {

using Four = std::array<std::int64_t, 4>;

std::int64_t dot(const Four& a, const Four& b) { return a[0] * b[0] + a[1] * b[1] + a[2] * b[2] + a[3] * b[3]; }

template <class Visit>
void for_each(const Four& sizes, const Visit& visit) {
  for (std::int64_t i = 0; i < sizes[0] * sizes[1] * sizes[2] * sizes[3]; ++i)
    visit(Four{i / sizes[3] / sizes[2] / sizes[1], i / sizes[3] / sizes[2] % sizes[1], i / sizes[3] % sizes[2],
               i % sizes[3]});
}

struct Array {
  Number type;
  Four sizes{1, 1, 1, 1};
  Four strides{1, 1, 1, 1};
  void* data = nullptr;

  std::size_t bytes() const { return (dot(sizes, strides) - dot({1, 1, 1, 1}, strides) + 1) * size_of(type); }
  Four packed_strides() const { return {sizes[1] * sizes[2] * sizes[3], sizes[2] * sizes[3], sizes[3], 1}; }

  // For an operand with fewer heads than the result, each of which serves a group of the result's.
  Four grouped(Four at, const Array& result) const {
    require(result.sizes[1] % sizes[1] == 0, "the key heads do not divide the query heads");
    at[1] /= result.sizes[1] / sizes[1];
    return at;
  }

  // An axis of size 1 is broadcast.
  std::int64_t offset(Four at) const {
    for (int axis = 0; axis < 4; ++axis) at[axis] = sizes[axis] == 1 ? 0 : at[axis];
    return dot(at, strides);
  }
  float operator()(const Four& at) const { return read(type, data, offset(at)); }

  template <class Rule>
  void fill(const Rule& rule) const {
    for_each(sizes, [&](const Four& at) { write(type, data, offset(at), static_cast<float>(rule(at))); });
  }
};

class Graph {
 public:
  Graph(const std::vector<Descriptor>& operations, const std::map<std::int64_t, void*>& pointers)
      : pointers_(pointers) {
    require(setting("EMULATED_ARCH", 90) >= 80, "fused attention needs sm_80");
    for (const Descriptor& operation : operations) steps_.push_back(compile(operation));
  }

  void run() const {
    for (const auto& step : steps_) step();
  }

 private:
  enum class Role : std::uint8_t { heads, other };  // such as statistics, or the mask of dropout

  Array array_of(const Descriptor& tensor, Role role = Role::other) {
    static const std::map<cudnnDataType_t, Number> numbers{
        {CUDNN_DATA_FLOAT, Number::f32},
        {CUDNN_DATA_HALF, Number::f16},
        {CUDNN_DATA_BFLOAT16, Number::bf16},
        {CUDNN_DATA_INT32, Number::f32},
        {CUDNN_DATA_BOOLEAN, Number::f32}};  // the mask's, which are virtual
    Array array{numbers.at(tensor.value<cudnnDataType_t>(CUDNN_ATTR_TENSOR_DATA_TYPE))};
    const auto sizes = tensor.list<std::int64_t>(CUDNN_ATTR_TENSOR_DIMENSIONS);
    const auto strides = tensor.list<std::int64_t>(CUDNN_ATTR_TENSOR_STRIDES);
    std::copy_backward(sizes.begin(), sizes.end(), array.sizes.end());
    std::copy_backward(strides.begin(), strides.end(), array.strides.end());
    const auto name = tensor.value<std::int64_t>(CUDNN_ATTR_TENSOR_UNIQUE_ID);
    const bool by_value = tensor.flag(CUDNN_ATTR_TENSOR_IS_BY_VALUE);
    if (by_value || tensor.flag(CUDNN_ATTR_TENSOR_IS_VIRTUAL)) {
      // Virtual tensors are packed here. Their strides matter only to a reshape.
      array.strides = array.packed_strides();
      const std::size_t bytes = by_value || setting("EMULATED_DRY", 0) == 0 ? array.bytes() : 0;
      array.data = own_.try_emplace(name, bytes, '\xFF').first->second.data();
      if (by_value) std::memcpy(array.data, pointers_.at(name), array.bytes());
      return array;
    }
    array.data = pointers_.at(name);
    require_on_device(array.data, array.bytes(), "a tensor of cuDNN's");
    require(
        reinterpret_cast<std::uintptr_t>(array.data) % tensor.value<std::int64_t>(CUDNN_ATTR_TENSOR_BYTE_ALIGNMENT) ==
            0,
        "a tensor is less aligned than its descriptor says");
    if (array.type == Number::f32) {
      require(array.strides == array.packed_strides(), "attention's statistics or sums are not packed");
      require(role != Role::heads, "attention's operands are not 16-bit");
      return array;
    }
    const int dim = array.strides[3] == 1 ? 3 : 2;  // K and V may come transposed
    require(array.strides[0] % 8 == 0 && array.strides[1] % 8 == 0 && array.strides[5 - dim] % 8 == 0,
            "a stride is not a multiple of 16 bytes");
    require(array.sizes[5 - dim] > 1, "a sequence has one token");
    require(role != Role::heads || (array.strides[dim] == 1 && array.sizes[dim] % 8 == 0 && array.sizes[dim] <= 128),
            "a head's size is not supported");
    return array;
  }

  std::function<void()> compile(const Descriptor& operation) {
    const auto array = [&](cudnnBackendAttributeName_t name) { return array_of(operation.child(name)); };
    const auto heads = [&](cudnnBackendAttributeName_t name) { return array_of(operation.child(name), Role::heads); };
    switch (operation.type) {
      case CUDNN_BACKEND_OPERATION_MATMUL_DESCRIPTOR:
        return matmul(heads(CUDNN_ATTR_OPERATION_MATMUL_ADESC), heads(CUDNN_ATTR_OPERATION_MATMUL_BDESC),
                      array(CUDNN_ATTR_OPERATION_MATMUL_CDESC));
      case CUDNN_BACKEND_OPERATION_POINTWISE_DESCRIPTOR: return pointwise(operation);
      case CUDNN_BACKEND_OPERATION_REDUCTION_DESCRIPTOR:
        return reduction(operation.child(CUDNN_ATTR_OPERATION_REDUCTION_DESC)
                             .value<cudnnReduceTensorOp_t>(CUDNN_ATTR_REDUCTION_OPERATOR),
                         array(CUDNN_ATTR_OPERATION_REDUCTION_XDESC), array(CUDNN_ATTR_OPERATION_REDUCTION_YDESC));
      case CUDNN_BACKEND_OPERATION_RESHAPE_DESCRIPTOR: {
        const auto strides = [&](cudnnBackendAttributeName_t name) {
          return operation.child(name).list<std::int64_t>(CUDNN_ATTR_TENSOR_STRIDES);
        };
        // A virtual tensor's strides give only the order of its axes.
        const auto from = strides(CUDNN_ATTR_OPERATION_RESHAPE_XDESC);
        const auto to = strides(CUDNN_ATTR_OPERATION_RESHAPE_YDESC);
        require((from.at(2) == 1) == (to.at(3) == 1) && (from.at(3) == 1) == (to.at(2) == 1),
                "only a reshape that transposes is emulated");
        return [x = array(CUDNN_ATTR_OPERATION_RESHAPE_XDESC), y = array(CUDNN_ATTR_OPERATION_RESHAPE_YDESC)] {
          y.fill([&](const Four& at) { return x({at[0], at[1], at[3], at[2]}); });
        };
      }
#if CUDNN_VERSION >= 91301
      case CUDNN_BACKEND_OPERATION_SDPA_FWD_DESCRIPTOR:
        return attention({heads(CUDNN_ATTR_OPERATION_SDPA_FWD_QDESC), heads(CUDNN_ATTR_OPERATION_SDPA_FWD_KDESC),
                          heads(CUDNN_ATTR_OPERATION_SDPA_FWD_VDESC), array(CUDNN_ATTR_OPERATION_SDPA_FWD_SCALEDESC),
                          heads(CUDNN_ATTR_OPERATION_SDPA_FWD_ODESC), array(CUDNN_ATTR_OPERATION_SDPA_FWD_STATSDESC)});
#endif
      default: reject("a cuDNN operation is not emulated");
    }
  }

  // `at` is a place in the result, which has the heads of `a`.
  static double inner(const Array& a, const Array& b, const Four& at, bool transposed_b) {
    const std::int64_t head = b.grouped(at, a)[1];
    double sum = 0;
    for (std::int64_t k = 0; k < a.sizes[3]; ++k)
      sum += double{a({at[0], at[1], at[2], k})} * b({at[0], head, transposed_b ? at[3] : k, transposed_b ? k : at[3]});
    return sum;
  }

  static std::function<void()> matmul(const Array& a, const Array& b, const Array& c) {
    require(
        a.sizes[1] == c.sizes[1] && a.sizes[3] == b.sizes[2] && a.sizes[2] == c.sizes[2] && b.sizes[3] == c.sizes[3],
        "the shapes of a matmul in cuDNN do not agree");
    return [=] { c.fill([&](const Four& at) { return inner(a, b, at, false); }); };
  }

  std::function<void()> pointwise(const Descriptor& operation) {
    const Descriptor& options = operation.child(CUDNN_ATTR_OPERATION_POINTWISE_PW_DESCRIPTOR);
    const auto mode = options.value<cudnnPointwiseMode_t>(CUDNN_ATTR_POINTWISE_MODE);
    const Array x = array_of(operation.child(CUDNN_ATTR_OPERATION_POINTWISE_XDESC));
    const Array y = array_of(operation.child(CUDNN_ATTR_OPERATION_POINTWISE_YDESC));
    const Array b = operation.has(CUDNN_ATTR_OPERATION_POINTWISE_BDESC)
                        ? array_of(operation.child(CUDNN_ATTR_OPERATION_POINTWISE_BDESC))
                        : x;
    if (mode == CUDNN_POINTWISE_GEN_INDEX) {
      const auto axis = options.value<std::int64_t>(CUDNN_ATTR_POINTWISE_AXIS);
      return [=] { y.fill([&](const Four& at) { return at.at(axis); }); };
    }
    if (mode == CUDNN_POINTWISE_BINARY_SELECT) {
      const Array chooses_x = array_of(operation.child(CUDNN_ATTR_OPERATION_POINTWISE_TDESC));
      return [=] { y.fill([&](const Four& at) { return chooses_x(at) != 0 ? x(at) : b(at); }); };
    }
    static const std::map<cudnnPointwiseMode_t, float (*)(float, float)> rules{
        {CUDNN_POINTWISE_ADD, [](float left, float right) { return left + right; }},
        {CUDNN_POINTWISE_SUB, [](float left, float right) { return left - right; }},
        {CUDNN_POINTWISE_MUL, [](float left, float right) { return left * right; }},
        {CUDNN_POINTWISE_DIV, [](float left, float right) { return left / right; }},
        {CUDNN_POINTWISE_CMP_GE, [](float left, float right) { return left >= right ? 1.0F : 0.0F; }},
        {CUDNN_POINTWISE_IDENTITY, [](float left, float) { return left; }},
        {CUDNN_POINTWISE_EXP, [](float left, float) { return std::exp(left); }},
        {CUDNN_POINTWISE_LOG, [](float left, float) { return std::log(left); }}};
    return [=, rule = rules.at(mode)] { y.fill([&](const Four& at) { return rule(x(at), b(at)); }); };
  }

  static std::function<void()> sum_over_groups(const Array& x, const Array& y) {
    const std::int64_t group = x.sizes[1] / y.sizes[1];
    require(x.sizes == Four{y.sizes[0], y.sizes[1] * group, y.sizes[2], y.sizes[3]},
            "a sum over groups of heads changes another size");
    return [=] {
      y.fill([&](const Four& at) {
        float sum = 0;
        for (std::int64_t i = 0; i < group; ++i) sum += x({at[0], at[1] * group + i, at[2], at[3]});
        return sum;
      });
    };
  }

  static std::function<void()> reduction(cudnnReduceTensorOp_t kind, const Array& x, const Array& y) {
    if (kind == CUDNN_REDUCE_TENSOR_ADD && y.sizes[1] < x.sizes[1]) return sum_over_groups(x, y);
    require(y.sizes == Four{x.sizes[0], x.sizes[1], x.sizes[2], 1} &&
                (kind == CUDNN_REDUCE_TENSOR_ADD || kind == CUDNN_REDUCE_TENSOR_MAX),
            "only the sum and the maximum of a row are emulated");
    return [=] {
      y.fill([&](Four at) {
        float all = x(at);
        while (++at[3] < x.sizes[3]) all = kind == CUDNN_REDUCE_TENSOR_ADD ? all + x(at) : std::max(all, x(at));
        return all;
      });
    };
  }

  static std::function<void()> attention(const std::array<Array, 6>& operands) {
    return [operands] {
      const Array& q = operands[0];
      const Array& k = operands[1];
      const Array& v = operands[2];
      const Array& out = operands[4];
      const Array& statistics = operands[5];
      for_each(statistics.sizes, [&](const Four& row) {
        std::vector<double> weights(k.sizes[2]);
        double total = 0;
        for (std::int64_t key = 0; key < k.sizes[2]; ++key)
          total += weights[key] = std::exp(inner(q, k, {row[0], row[1], row[2], key}, true) * operands[3]({}));
        write(statistics.type, statistics.data, statistics.offset(row), static_cast<float>(std::log(total)));
        for (Four at = row; at[3] < out.sizes[3]; ++at[3]) {
          double sum = 0;
          for (std::int64_t key = 0; key < k.sizes[2]; ++key)
            sum += weights[key] * v(v.grouped({at[0], at[1], key, at[3]}, out));
          write(out.type, out.data, out.offset(at), static_cast<float>(sum / total));
        }
      });
    };
  }

  std::map<std::int64_t, void*> pointers_;
  std::map<std::int64_t, std::vector<char>> own_;
  std::vector<std::function<void()>> steps_;
};

}  // namespace

std::function<void()> bind_graph(const std::vector<Descriptor>& operations,
                                 const std::map<std::int64_t, void*>& pointers) {
  return [graph = std::make_shared<Graph>(operations, pointers)] { graph->run(); };
}

}  // namespace vit::emulator
