// A double of cuBLASLt: column-major D = epilogue(alpha op(A) op(B) + beta C), in strided batches.
// Before sm_80 it has no algorithm for bf16, and no epilogue from fp16 into fp32, so that the fallbacks run.
// Of its two offers, the second is the faster on GPUs with even numbers, and the first on the others.
#include <cublasLt.h>

#include <array>
#include <bit>
#include <cmath>
#include <cstring>
#include <map>
#include <vector>

#include "tests/cuda/emulator/machine.hpp"

using namespace vit::emulator;

namespace {

// An opaque descriptor's bytes hold one of these.
template <class T, class Opaque>
T& inside(Opaque* opaque) {
  static_assert(sizeof(T) <= sizeof(Opaque));
  require(opaque != nullptr, "a cuBLASLt descriptor is null");
  return *reinterpret_cast<T*>(opaque);
}

template <class T, class Opaque>
cublasStatus_t create(Opaque** opaque, const T& value) {
  inside<T>(*opaque = new Opaque{}) = value;
  return CUBLAS_STATUS_SUCCESS;
}

template <class Opaque>
cublasStatus_t destroy(Opaque* opaque) {
  delete opaque;
  return CUBLAS_STATUS_SUCCESS;
}

template <class T>
cublasStatus_t assign(T& field, const void* value, std::size_t bytes) {
  require(bytes == sizeof(T), "a cuBLASLt attribute has the wrong size");  // NOLINT(bugprone-sizeof-expression)
  std::memcpy(static_cast<void*>(&field), value, bytes);
  return CUBLAS_STATUS_SUCCESS;
}

struct Layout {
  Number type;
  std::int64_t rows;
  std::int64_t cols;
  std::int64_t leading;
  std::int32_t count = 1;
  std::int64_t offset = 0;  // from one matrix of a batch to the next

  std::int64_t extent() const { return (cols - 1) * leading + rows; }
  std::size_t bytes() const { return ((count - 1) * offset + extent()) * size_of(type); }
};

struct Description {
  bool tf32 = false;
  std::array<cublasOperation_t, 2> transposes{CUBLAS_OP_N, CUBLAS_OP_N};
  cublasLtEpilogue_t epilogue = CUBLASLT_EPILOGUE_DEFAULT;
  void* bias = nullptr;
  void* aux = nullptr;
  std::int64_t aux_leading = 0;

  bool adds_bias() const { return epilogue == CUBLASLT_EPILOGUE_BIAS || epilogue == CUBLASLT_EPILOGUE_GELU_AUX_BIAS; }
  bool applies_gelu() const {
    return epilogue == CUBLASLT_EPILOGUE_GELU_AUX || epilogue == CUBLASLT_EPILOGUE_GELU_AUX_BIAS;
  }
};

// The algorithm that the heuristic returns needs all that the preference allows.
struct Preference {
  std::array<std::uint32_t, 4> alignments{256, 256, 256, 256};
  std::uint64_t workspace = 0;
  std::uint32_t reductions = CUBLASLT_REDUCTION_SCHEME_MASK;
  int place = 0;  // among the heuristic's results
};

using Layouts = std::array<Layout, 4>;  // A, B, C, D

std::uint32_t alignment_of(const void* pointer) {
  return 1U << std::countr_zero(reinterpret_cast<std::uintptr_t>(pointer) | 256U);
}

// Returns whether there is an algorithm.
bool validate(const Description& description, const Layouts& layouts) {
  const auto& [a, b, c, d] = layouts;
  const auto [a_rows, a_cols] =
      description.transposes[0] == CUBLAS_OP_T ? std::pair{a.cols, a.rows} : std::pair{a.rows, a.cols};
  const auto [b_rows, b_cols] =
      description.transposes[1] == CUBLAS_OP_T ? std::pair{b.cols, b.rows} : std::pair{b.rows, b.cols};
  require(a_cols == b_rows && a_rows == d.rows && b_cols == d.cols && c.rows == d.rows && c.cols == d.cols,
          "a matmul's shapes do not agree");
  require(a.type == b.type && c.type == d.type && (d.type == a.type || d.type == Number::f32),
          "a matmul's types do not go together");
  require(!description.tf32 || a.type == Number::f32, "TF32 is asked for on other types than fp32");
  require(a.count == d.count && b.count == d.count && c.count == d.count, "a batch's operands differ in count");
  require(d.count == 1 || d.offset >= d.extent(), "a batch's results overlap");
  if (lists("EMULATED_REFUSES", "cublas_heuristics")) return false;
  const bool old = setting("EMULATED_ARCH", 90) < 80;
  if (old && a.type == Number::bf16) return false;
  if (description.epilogue == CUBLASLT_EPILOGUE_DEFAULT) return true;

  const bool sums = description.epilogue == CUBLASLT_EPILOGUE_BGRADA;
  const bool has_aux = description.applies_gelu() || description.epilogue == CUBLASLT_EPILOGUE_DGELU;
  require((description.adds_bias() || sums || has_aux) && d.count == 1, "an epilogue is not emulated");
  require(!sums || description.transposes[0] == CUBLAS_OP_N, "BGRADA has a transposed A");
  if (description.adds_bias() || sums) require_on_device(description.bias, d.rows * size_of(d.type), "a bias");
  if (has_aux) {
    require(description.aux_leading % 8 == 0 && description.aux_leading >= d.rows, "GELU's input has a bad stride");
    require_on_device(description.aux, Layout{d.type, d.rows, d.cols, description.aux_leading}.bytes(), "GELU's input");
  }
  return !lists("EMULATED_REFUSES", "cublas_epilogues") && (!old || d.type == a.type);
}

// The real library takes a large matmul with unaligned operands, but runs it several times more slowly.
void require_fast_kernel(const Layouts& layouts, const std::array<const void*, 4>& pointers) {
  const auto& [a, b, c, d] = layouts;
  if (a.rows * a.cols * d.cols < std::int64_t{1} << 30U || std::min({a.rows, a.cols, d.cols}) < 64) return;
  for (std::size_t i = 0; i < layouts.size(); ++i) {
    const auto step = static_cast<std::int64_t>(16 / size_of(layouts[i].type));
    require(alignment_of(pointers[i]) >= 16 && layouts[i].leading % step == 0 && layouts[i].rows % step == 0,
            "a large matmul has an operand that is not aligned to 16 bytes");
  }
}

double gelu(double x) { return x / 2 * (1 + std::tanh(0.7978845608028654 * (x + 0.044715 * x * x * x))); }

// op(X) or its transpose, so that the summed index runs along a row.
std::vector<float> unpack(const Layout& layout, const void* data, int matrix, bool by_column, bool tf32) {
  std::vector<float> values(layout.rows * layout.cols);
  for (std::int64_t col = 0; col < layout.cols; ++col) {
    for (std::int64_t row = 0; row < layout.rows; ++row) {
      float value = read(layout.type, data, matrix * layout.offset + col * layout.leading + row);
      if (tf32) value = std::bit_cast<float>((std::bit_cast<std::uint32_t>(value) + 0x1000U) & ~0x1FFFU);
      values[by_column ? col * layout.rows + row : row * layout.cols + col] = value;
    }
  }
  return values;
}

double apply_epilogue(const Description& description, Number type, std::int64_t row, std::int64_t col, double sum) {
  const std::int64_t in_aux = col * description.aux_leading + row;
  if (description.adds_bias()) sum += read(type, description.bias, row);
  if (description.applies_gelu()) {
    write(type, description.aux, in_aux, static_cast<float>(sum));
    return gelu(sum);
  }
  if (description.epilogue != CUBLASLT_EPILOGUE_DGELU) return sum;
  const double x = read(type, description.aux, in_aux);
  return sum * (gelu(x + 1e-6) - gelu(x - 1e-6)) / 2e-6;
}

// The result overwrites the vector. As with split-K, the order of the sum depends on the whole shape.
void sum_rows(const std::vector<float>& left, const Layout& out, void* sums) {
  const std::int64_t depth = std::ssize(left) / out.rows;
  for (std::int64_t row = 0; row < out.rows; ++row) {
    std::vector<double> parts(1 + out.cols % 3);
    for (std::int64_t k = 0; k < depth; ++k) parts[k % std::ssize(parts)] += left[row * depth + k];
    float sum = 0;
    for (const double part : parts) sum += static_cast<float>(part);
    write(out.type, sums, row, sum);
  }
}

}  // namespace

// NOLINTBEGIN(readability-inconsistent-declaration-parameter-name, readability-identifier-naming)
struct cublasLtContext {};

cublasStatus_t cublasLtCreate(cublasLtHandle_t* handle) {
  require_no_capture("cublasLtCreate");
  *handle = new cublasLtContext;
  return CUBLAS_STATUS_SUCCESS;
}

cublasStatus_t cublasLtDestroy(cublasLtHandle_t handle) { return destroy(handle); }
cublasStatus_t cublasLtMatrixLayoutDestroy(cublasLtMatrixLayout_t layout) { return destroy(layout); }
cublasStatus_t cublasLtMatmulDescDestroy(cublasLtMatmulDesc_t description) { return destroy(description); }
cublasStatus_t cublasLtMatmulPreferenceDestroy(cublasLtMatmulPreference_t preference) { return destroy(preference); }
cublasStatus_t cublasLtMatmulPreferenceCreate(cublasLtMatmulPreference_t* preference) {
  return create(preference, Preference{});
}
const char* cublasLtGetStatusString(cublasStatus_t /*status*/) { return "an emulated error"; }

cublasStatus_t cublasLtMatrixLayoutCreate(cublasLtMatrixLayout_t* layout, cudaDataType type, std::uint64_t rows,
                                          std::uint64_t cols, std::int64_t leading) {
  static const std::map<cudaDataType, Number> numbers{
      {CUDA_R_32F, Number::f32}, {CUDA_R_16F, Number::f16}, {CUDA_R_16BF, Number::bf16}};
  const Layout made{numbers.at(type), static_cast<std::int64_t>(rows), static_cast<std::int64_t>(cols), leading};
  require(made.rows > 0 && made.cols > 0, "a matrix is empty");
  require(leading >= made.rows, "a leading dimension is shorter than a column");
  return create(layout, made);
}

cublasStatus_t cublasLtMatrixLayoutSetAttribute(cublasLtMatrixLayout_t opaque,
                                                cublasLtMatrixLayoutAttribute_t attribute, const void* value,
                                                std::size_t bytes) {
  if (attribute == CUBLASLT_MATRIX_LAYOUT_BATCH_COUNT) return assign(inside<Layout>(opaque).count, value, bytes);
  require(attribute == CUBLASLT_MATRIX_LAYOUT_STRIDED_BATCH_OFFSET, "a layout's attribute is not emulated");
  return assign(inside<Layout>(opaque).offset, value, bytes);
}

cublasStatus_t cublasLtMatmulDescCreate(cublasLtMatmulDesc_t* description, cublasComputeType_t compute,
                                        cudaDataType_t scale) {
  require(scale == CUDA_R_32F && (compute == CUBLAS_COMPUTE_32F || compute == CUBLAS_COMPUTE_32F_FAST_TF32),
          "a matmul does not accumulate in fp32");
  return create(description, Description{.tf32 = compute == CUBLAS_COMPUTE_32F_FAST_TF32});
}

cublasStatus_t cublasLtMatmulDescSetAttribute(cublasLtMatmulDesc_t opaque, cublasLtMatmulDescAttributes_t attribute,
                                              const void* value, std::size_t bytes) {
  auto& description = inside<Description>(opaque);
  switch (attribute) {
    case CUBLASLT_MATMUL_DESC_TRANSA: return assign(description.transposes[0], value, bytes);
    case CUBLASLT_MATMUL_DESC_TRANSB: return assign(description.transposes[1], value, bytes);
    case CUBLASLT_MATMUL_DESC_EPILOGUE: return assign(description.epilogue, value, bytes);
    case CUBLASLT_MATMUL_DESC_BIAS_POINTER: return assign(description.bias, value, bytes);
    case CUBLASLT_MATMUL_DESC_EPILOGUE_AUX_POINTER: return assign(description.aux, value, bytes);
    case CUBLASLT_MATMUL_DESC_EPILOGUE_AUX_LD: return assign(description.aux_leading, value, bytes);
    default: reject("a matmul's attribute is not emulated");
  }
}

cublasStatus_t cublasLtMatmulPreferenceSetAttribute(cublasLtMatmulPreference_t opaque,
                                                    cublasLtMatmulPreferenceAttributes_t attribute, const void* value,
                                                    std::size_t bytes) {
  auto& preference = inside<Preference>(opaque);
  if (attribute == CUBLASLT_MATMUL_PREF_MAX_WORKSPACE_BYTES) return assign(preference.workspace, value, bytes);
  if (attribute == CUBLASLT_MATMUL_PREF_REDUCTION_SCHEME_MASK) return assign(preference.reductions, value, bytes);
  return assign(preference.alignments.at(attribute - CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_A_BYTES), value, bytes);
}

cublasStatus_t cublasLtMatmulAlgoGetHeuristic(cublasLtHandle_t /*handle*/, cublasLtMatmulDesc_t description,
                                              cublasLtMatrixLayout_t a, cublasLtMatrixLayout_t b,
                                              cublasLtMatrixLayout_t c, cublasLtMatrixLayout_t d,
                                              cublasLtMatmulPreference_t opaque, int wanted,
                                              cublasLtMatmulHeuristicResult_t* results, int* found) {
  const auto& preference = inside<Preference>(opaque);
  require((preference.reductions & ~unsigned{CUBLASLT_REDUCTION_SCHEME_COMPUTE_TYPE}) == 0,
          "split-K may round its partial sums");
  count("heuristic");
  *found = 0;
  if (!validate(inside<Description>(description),
                {inside<Layout>(a), inside<Layout>(b), inside<Layout>(c), inside<Layout>(d)}))
    return CUBLAS_STATUS_NOT_SUPPORTED;
  for (; *found < std::min(wanted, 2); ++*found) {
    results[*found] = {.workspaceSize = preference.workspace, .state = CUBLAS_STATUS_SUCCESS};
    (inside<Preference>(&results[*found].algo) = preference).place = *found;
  }
  return CUBLAS_STATUS_SUCCESS;
}

cublasStatus_t cublasLtMatmul(cublasLtHandle_t /*handle*/, cublasLtMatmulDesc_t opaque, const void* alpha,
                              const void* a, cublasLtMatrixLayout_t a_layout, const void* b,
                              cublasLtMatrixLayout_t b_layout, const void* beta, const void* c,
                              cublasLtMatrixLayout_t c_layout, void* d, cublasLtMatrixLayout_t d_layout,
                              const cublasLtMatmulAlgo_t* algorithm, void* workspace, std::size_t workspace_bytes,
                              cudaStream_t stream) {
  const Description description = inside<Description>(opaque);
  const Layouts layouts{inside<Layout>(a_layout), inside<Layout>(b_layout), inside<Layout>(c_layout),
                        inside<Layout>(d_layout)};
  const auto& needs = inside<const Preference>(algorithm);
  require(validate(description, layouts), "a matmul runs that has no algorithm");
  const std::array<const void*, 4> pointers{a, b, c, d};
  for (std::size_t i = 0; i < 4; ++i) {
    require_on_device(pointers[i], layouts[i].bytes(), "a matmul's operand");
    require(alignment_of(pointers[i]) >= needs.alignments[i], "an operand is less aligned than its algorithm assumes");
  }
  require_fast_kernel(layouts, pointers);
  require(c != d || layouts[2].leading == layouts[3].leading, "C and D share memory but not a layout");
  require(alignment_of(description.bias) >= 16 && alignment_of(description.aux) >= 16,
          "an epilogue's operand is not aligned");
  require(workspace_bytes >= needs.workspace && alignment_of(workspace) == 256,
          "a workspace is too small, or not aligned");
  require_on_device(workspace, workspace_bytes, "a workspace");

  if (lists("EMULATED_REFUSES", "cublas_algorithms") ||
      (needs.place == 0 && lists("EMULATED_REFUSES", "cublas_first_algorithms")))
    return CUBLAS_STATUS_NOT_SUPPORTED;

  int gpu = 0;
  cudaGetDevice(&gpu);
  const bool fused =
      description.epilogue != CUBLASLT_EPILOGUE_DEFAULT && description.epilogue != CUBLASLT_EPILOGUE_BIAS;
  spend((needs.place == gpu % 2 ? 0.02 : 0.01) + (fused && lists("EMULATED_SLOW", "epilogues") ? 1 : 0));
  if (needs.place > 0) count_issued("later_offer");
  enqueue(stream, "matmul", [=, alpha = *static_cast<const float*>(alpha), beta = *static_cast<const float*>(beta)] {
    const Layout& out = layouts[3];
    for (int matrix = 0; matrix < out.count; ++matrix) {
      const auto left = unpack(layouts[0], a, matrix, description.transposes[0] == CUBLAS_OP_T, description.tf32);
      const auto right = unpack(layouts[1], b, matrix, description.transposes[1] == CUBLAS_OP_N, description.tf32);
      const std::int64_t depth = std::ssize(left) / out.rows;
      if (description.epilogue == CUBLASLT_EPILOGUE_BGRADA) sum_rows(left, out, description.bias);
      for (std::int64_t col = 0; col < out.cols; ++col) {
        for (std::int64_t row = 0; row < out.rows; ++row) {
          double sum = 0;
          for (std::int64_t k = 0; k < depth; ++k) sum += double{left[row * depth + k]} * right[col * depth + k];
          sum *= alpha;
          if (beta != 0) sum += beta * read(out.type, c, matrix * layouts[2].offset + col * layouts[2].leading + row);
          write(out.type, d, matrix * out.offset + col * out.leading + row,
                static_cast<float>(apply_epilogue(description, out.type, row, col, sum)));
        }
      }
    }
  });
  return CUBLAS_STATUS_SUCCESS;
}
// NOLINTEND(readability-inconsistent-declaration-parameter-name, readability-identifier-naming)
