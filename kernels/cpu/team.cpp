#include "kernels/cpu/team.hpp"

#include <dnnl.h>
#include <omp.h>

#include <algorithm>
#include <stdexcept>

namespace vit::cpu {

int start_team(int wanted) {
  require_openmp_runtime(dnnl_version()->cpu_runtime);
  omp_set_dynamic(0);
  omp_set_max_active_levels(std::min(1, omp_get_max_active_levels()));
  int granted = 1;
#pragma omp parallel num_threads(wanted)
#pragma omp single
  granted = omp_get_num_threads();
  omp_set_num_threads(granted);
  return granted;
}

void require_openmp_runtime(unsigned cpu_runtime) {
  if (cpu_runtime == DNNL_RUNTIME_OMP || cpu_runtime == DNNL_RUNTIME_SEQ) return;
  throw std::runtime_error(
      "this oneDNN was built for TBB, SYCL or a thread pool, and vit_train needs one that was built for OpenMP, such "
      "as Debian's libdnnl-dev or conda-forge's onednn=*=omp*");
}

}  // namespace vit::cpu
