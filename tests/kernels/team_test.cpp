#include "kernels/cpu/team.hpp"

#include "tests/support/catch.hpp"

namespace vit::test {
namespace {

TEST_CASE("a oneDNN on another runtime than OpenMP is refused", "[kernels]") {
  // The DNNL_RUNTIME values of dnnl_config.h.
  for (const unsigned sequential_or_openmp : {1U, 2U}) CHECK_NOTHROW(cpu::require_openmp_runtime(sequential_or_openmp));
  for (const unsigned tbb_pool_or_sycl : {4U, 8U, 512U}) CHECK_THROWS(cpu::require_openmp_runtime(tbb_pool_or_sycl));
}

}  // namespace
}  // namespace vit::test
