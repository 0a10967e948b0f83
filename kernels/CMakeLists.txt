add_library(vit_kernels STATIC
  cpu/attention.cpp
  cpu/backend.cpp
  cpu/convolution.cpp
  cpu/cross_entropy.cpp
  cpu/elementwise.cpp
  cpu/instruction_sets.cpp
  cpu/layer_norm.cpp
  cpu/lookup.cpp
  cpu/matmul.cpp
  cpu/matmul_block.cpp
  cpu/matmul_memory.cpp
  cpu/memory.cpp
  cpu/onednn_matmul.cpp
  cpu/optimizer.cpp
  cpu/packing.cpp
  cpu/patches.cpp
  cpu/pooling.cpp
  cpu/routing.cpp
  cpu/tiles.cpp
  cpu/team.cpp
  work.cpp)
set_target_properties(vit_kernels PROPERTIES UNITY_BUILD OFF)  # Highway includes each file once for each instruction set
target_include_directories(vit_kernels SYSTEM PRIVATE ${DNNL_INCLUDE_DIR})
target_link_libraries(vit_kernels PRIVATE ${DNNL_LIBRARY} hwy::hwy OpenMP::OpenMP_CXX)
# The kernels keep vectors in arrays, which needs a size known when compiling. ARM servers therefore use NEON.
target_compile_definitions(vit_kernels PRIVATE
  "HWY_DISABLED_TARGETS=(HWY_SVE|HWY_SVE2|HWY_SVE_256|HWY_SVE2_128|HWY_RVV|HWY_SSSE3)")
target_compile_options(vit_kernels PRIVATE $<$<CONFIG:Debug>:-O1>)  # or vector code is too slow to test

add_subdirectory(cuda)
