target_link_libraries(vit_tests PRIVATE vit_cuda)
if(NOT VIT_HAS_CUDA)
  return()
endif()

# On a real GPU. Without one, these are skipped.
vit_test(cuda_kernels COMMAND vit_tests "[kernels],[gpu],[routes]" WITH VIT_TEST_DEVICE=cuda)
vit_test(cuda_steps COMMAND Python3::Interpreter ../cuda/test_steps.py)
set_tests_properties(cuda_kernels cuda_steps PROPERTIES SKIP_RETURN_CODE 77)

get_target_property(found vit_cuda_headers INTERFACE_COMPILE_DEFINITIONS)
if(NOT VIT_CUDNN IN_LIST found OR NOT VIT_NCCL IN_LIST found)
  message(WARNING "The emulated GPU tests need the headers of cuDNN, its frontend and NCCL, and are left out")
  return()
endif()

# The product's kernels, compiled for the host. A vector access that is not aligned traps, as it would on a GPU.
file(GLOB kernels CONFIGURE_DEPENDS ${PROJECT_SOURCE_DIR}/kernels/cuda/*.cu)
set_source_files_properties(${kernels} PROPERTIES LANGUAGE CXX COMPILE_OPTIONS
  "-include;${CMAKE_CURRENT_SOURCE_DIR}/emulator/simt.hpp;-Wno-unknown-pragmas;-fno-strict-aliasing;-fsanitize=alignment;-fsanitize-undefined-trap-on-error")
file(GLOB doubles CONFIGURE_DEPENDS emulator/*.cpp)
add_library(vit_emulator OBJECT ${kernels} ${doubles})
target_include_directories(vit_emulator BEFORE PRIVATE emulator)
target_compile_definitions(vit_emulator PRIVATE OMPI_SKIP_MPICXX)
target_compile_options(vit_emulator PRIVATE $<$<CONFIG:Release>:-O1>)
target_link_libraries(vit_emulator PRIVATE vit_cuda_headers MPI::MPI_C)

# The same objects as the real programs, with the emulator in place of vit_cuda.
foreach(program vit_train vit_tests)
  get_target_property(libraries ${program} LINK_LIBRARIES)
  list(REMOVE_ITEM libraries vit_cuda)
  add_executable(${program}_emulated $<TARGET_OBJECTS:${program}>)
  target_link_libraries(${program}_emulated PRIVATE ${libraries} vit_emulator)
endforeach()

set(emulated VIT_TEST_DEVICE=cuda VIT_TRAIN=$<TARGET_FILE:vit_train_emulated>)
vit_test(emulated_kernels COMMAND vit_tests_emulated "[kernels],[gpu]" WITH ${emulated})
vit_test(emulated_kernels_t4 COMMAND vit_tests_emulated "[kernels],[gpu]" WITH ${emulated} EMULATED_ARCH=75)
foreach(arch 75 90)
  vit_test(emulated_routes_sm_${arch} COMMAND vit_tests_emulated "[routes]"
           WITH ${emulated} EMULATED_DRY=1 EMULATED_MIB=15000 EMULATED_ARCH=${arch})
endforeach()
vit_test(emulated_layouts COMMAND ${MPIEXEC_EXECUTABLE} --oversubscribe -np 12 $<TARGET_FILE:vit_tests_emulated>
         "drawn shapes*,convolution strategies*,a device's 16-bit sums*" --order decl WITH ${emulated})
vit_test(emulated_machine COMMAND Python3::Interpreter ../cuda/test_machine.py WITH ${emulated})

# The bundle's checks include test_steps.py. It needs Debian's or Ubuntu's Open MPI 4, and ASan does not start in it.
execute_process(COMMAND ompi_info --parsable OUTPUT_VARIABLE about_mpi ERROR_QUIET)
if(about_mpi MATCHES ":pmix:ext" AND NOT VIT_SANITIZE)
  vit_test(emulated_bundle COMMAND Python3::Interpreter ../cuda/test_bundle.py WITH ${emulated})
else()
  vit_test(emulated_steps COMMAND Python3::Interpreter ../cuda/test_steps.py WITH ${emulated})
endif()
