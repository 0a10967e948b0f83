// Runs operations on a backend, beside matrices of doubles that plain loops work on.
#pragma once

#include <functional>
#include <random>
#include <vector>

#include "kernels/arena.hpp"

namespace vit::test {

struct Matrix {
  Matrix(Index row_count, Index col_count) : rows(row_count), cols(col_count), values(row_count * col_count) {}

  double& operator()(Index r, Index c) { return values[r * cols + c]; }
  double operator()(Index r, Index c) const { return values[r * cols + c]; }

  Index rows;
  Index cols;
  std::vector<double> values;
};

Matrix filled(Index rows, Index cols, double value);

// To the nearest value of the type, ties to even.
double round_to(DType dtype, double value);

// The factor that dropout gives an element, from its definition.
double dropout_factor(const Dropout& dropout, std::uint32_t step, Index element);

// Views of a tensor that holds all query heads, and of one that holds K and V side by side for each key head.
inline Qkv views_of(const Tensor& queries, const Tensor& keys, const AttentionShape& shape) {
  const Index dim = shape.head_dim;
  return {{queries, 0, shape.group * dim}, {keys, 0, 2 * dim}, {keys, dim, 2 * dim}};
}

class Bench {
 public:
  Bench(Backend& backend, DType dtype) : backend_(backend), storage_(backend), dtype_(dtype) {}

  DType dtype() const { return dtype_; }  // the compute type under test
  Backend& backend() { return backend_; }
  void run(const Op& op) { backend_.run(op); }

  Matrix random(Index rows, Index cols, double deviation = 1, double mean = 0);  // exact in the compute type

  // Rows have gaps between them, unless the gap is set to 0. Gaps and blank tensors hold NaN.
  void set_gap(Index elements) { gap_ = elements; }
  Tensor put(const Matrix& matrix, DType dtype);
  Tensor put(const Matrix& matrix) { return put(matrix, dtype_); }
  Tensor blank(Index rows, Index cols, DType dtype);
  Matrix get(const Tensor& tensor);

  Tensor put_ints(const std::vector<std::int32_t>& values) {
    return {put_raw(values).data, DType::i32, 1, std::ssize(values)};
  }

  template <class T>
  Tensor put_raw(const std::vector<T>& values) {
    const Tensor tensor = storage_.take(std::ssize(values), sizeof(T), DType::u8);
    run(Upload{values.data(), tensor});
    return tensor;
  }

  template <class T>
  T get_raw(const Tensor& tensor) {
    T value;
    run(Download{tensor, &value});
    return value;
  }

  // The largest error, in units of what is allowed: one rounding to the tensor's type, and `slack` times the largest
  // wanted value for the arithmetic. It is infinite for NaN, and an infinite value must be met exactly.
  double error(const Tensor& got, const Matrix& wanted, double slack = 2e-6);

 private:
  Backend& backend_;
  Storage storage_;
  DType dtype_;
  Index gap_ = 3;
  std::mt19937 random_{1};
};

// Calls `test` for each instruction set that this CPU has, or else on the GPU, in each compute type.
void on_every_backend(const std::function<void(Bench&)>& test);

// Checks that `work` gives the same results, to the bit, on one CPU thread and on several.
void check_on_any_threads(const std::function<std::vector<Tensor>(Bench&)>& work);

}  // namespace vit::test
