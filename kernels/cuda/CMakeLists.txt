# vit_kernels has the host's side of the backend. What it calls is in vit_cuda, which each program links, so that the
# tests can put their emulator in its place.
if(NOT VIT_HAS_CUDA)
  target_sources(vit_kernels PRIVATE absent.cpp)
  add_library(vit_cuda INTERFACE)
  add_library(vit_cuda_headers INTERFACE)
  return()
endif()

add_library(vit_cuda_host OBJECT autotuner.cpp backend.cpp batched_attention.cpp convolutions.cpp cublas_lt.cpp
            cudnn_attention.cpp fused_attention.cpp launcher.cpp matmuls.cpp queue.cpp runtime.cpp)
target_link_libraries(vit_cuda_host PRIVATE vit_cuda_headers fmt::fmt)
# The frontend is a huge header with no hot code. -O1 drops its unused functions, whose calls would not link.
set_source_files_properties(cudnn_attention.cpp PROPERTIES COMPILE_OPTIONS "-O1;-fno-inline;-fno-sanitize=all")
target_sources(vit_kernels PRIVATE $<TARGET_OBJECTS:vit_cuda_host>)
target_link_libraries(vit_kernels PRIVATE fmt::fmt)

file(GLOB kernels CONFIGURE_DEPENDS *.cu)
if(CMAKE_UNITY_BUILD)  # which CMake applies to CUDA only from 3.31 on. Most of nvcc's time goes to the headers.
  list(TRANSFORM kernels REPLACE "(.+)" "#include \"\\1\"\n" OUTPUT_VARIABLE includes)
  string(JOIN "" includes ${includes})
  set(kernels ${CMAKE_CURRENT_BINARY_DIR}/kernels.cu)
  file(CONFIGURE OUTPUT ${kernels} CONTENT "${includes}")
endif()
add_library(vit_cuda_device OBJECT ${kernels} cutlass/grouped.cu)
if(CUTLASS_INCLUDE_DIR)
  target_include_directories(vit_cuda_device SYSTEM PRIVATE ${CUTLASS_INCLUDE_DIR})
  target_compile_definitions(vit_cuda_device PRIVATE VIT_CUTLASS)
endif()
target_compile_options(vit_cuda_device PRIVATE -O3 --expt-relaxed-constexpr -Xptxas=--warn-on-spills)
set_target_properties(vit_cuda_device PROPERTIES EXPORT_COMPILE_COMMANDS OFF)  # clang-tidy takes the emulator's

add_library(vit_cuda OBJECT libraries.cpp)
target_sources(vit_cuda INTERFACE $<TARGET_OBJECTS:vit_cuda_device>)
target_link_libraries(vit_cuda PRIVATE vit_cuda_headers PUBLIC ${CUDART_LIBRARY} ${CMAKE_DL_LIBS} rt Threads::Threads)
