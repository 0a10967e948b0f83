// A double of CUTLASS's grouped matmul. It reads the sizes when the kernel would, so a replayed graph sees new ones.
#include "kernels/cuda/cutlass/grouped.hpp"
#include "tests/cuda/emulator/machine.hpp"

namespace vit::cuda {
namespace {

using namespace emulator;

// One operand of one matmul, as it is multiplied.
class ExpertMatrix {
 public:
  ExpertMatrix(const GroupedProblems::Operand& all, int i, Number type, Index rows, Index cols, bool transposed)
      : data_(all.data[i]), stride_(all.strides[i]), type_(type), transposed_(transposed) {
    if (transposed) std::swap(rows, cols);
    const auto size = static_cast<Index>(emulator::size_of(type));
    require(reinterpret_cast<std::uintptr_t>(data_) % 16 == 0 && stride_ * size % 16 == 0 && cols * size % 16 == 0,
            "a row of a grouped matmul is not aligned to 16 bytes");
    require(stride_ >= cols, "the rows of a grouped matmul overlap");
    require_on_device(data_, ((rows - 1) * stride_ + cols) * size, "an operand of a grouped matmul");
  }

  double operator()(Index row, Index col) const { return read(type_, data_, place(row, col)); }
  void set(Index row, Index col, double value) const {
    write(type_, data_, place(row, col), static_cast<float>(value));
  }

 private:
  Index place(Index row, Index col) const { return transposed_ ? col * stride_ + row : row * stride_ + col; }

  void* data_;
  Index stride_;
  Number type_;
  bool transposed_;
};

void multiply_one(const GroupedProblems& all, int i) {
  const auto [rows, cols, inner] = all.sizes[i];
  if (rows == 0 && cols == 0 && inner == 0) return;
  require(rows > 0 && cols > 0 && inner > 0, "a grouped matmul has an empty side");
  const Number type = all.dtype == DType::f16 ? Number::f16 : Number::bf16;
  const ExpertMatrix a(all.a, i, type, rows, inner, all.transpose_a);
  const ExpertMatrix b(all.b, i, type, inner, cols, all.transpose_b);
  const ExpertMatrix out(all.out, i, all.transpose_a ? Number::f32 : type, rows, cols, false);
  for (Index row = 0; row < rows; ++row) {
    for (Index col = 0; col < cols; ++col) {
      double sum = all.transpose_a ? out(row, col) : 0;
      for (Index k = 0; k < inner; ++k) sum += a(row, k) * b(k, col);
      out.set(row, col, sum);
    }
  }
}

}  // namespace

bool has_cutlass() { return !lists("EMULATED_MISSING", "cutlass"); }

void multiply_with_cutlass(cudaStream_t stream, const GroupedProblems& problems) {
  require(setting("EMULATED_ARCH", 90) >= 80, "the grouped matmul needs sm_80");
  require(problems.dtype == DType::f16 || problems.dtype == DType::bf16, "a grouped matmul's operands are not 16-bit");
  require(problems.count > 0 && !(problems.transpose_a && problems.transpose_b), "no grouped kernel has this form");
  require_on_device(problems.sizes, problems.count * sizeof(GroupedProblems::Size), "a grouped matmul's sizes");
  for (const GroupedProblems::Operand& operand : {problems.a, problems.b, problems.out}) {
    require_on_device(static_cast<void*>(operand.data), problems.count * sizeof(void*), "a grouped matmul's pointers");
    require_on_device(operand.strides, problems.count * sizeof(std::int64_t), "a grouped matmul's strides");
  }
  enqueue(stream, "grouped_matmul", [problems] {
    for (int i = 0; i < problems.count; ++i) multiply_one(problems, i);
  });
}

}  // namespace vit::cuda
