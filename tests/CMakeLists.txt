find_package(Catch2 REQUIRED)
find_package(Python3 3.10 REQUIRED COMPONENTS Interpreter)

file(GLOB sources CONFIGURE_DEPENDS */*.cpp)
list(FILTER sources EXCLUDE REGEX "/tests/(fuzz|cuda)/")  # which have programs of their own
add_executable(vit_tests ${sources})
set_source_files_properties(support/main.cpp PROPERTIES SKIP_UNITY_BUILD_INCLUSION ON)  # it reads Catch2's header otherwise
target_compile_definitions(vit_tests PRIVATE VIT_SOURCE_DIR="${PROJECT_SOURCE_DIR}")
target_compile_options(vit_tests PRIVATE $<$<CONFIG:Release>:-O1>)  # a third of the time to build
target_link_libraries(vit_tests PRIVATE vit_lib MPI::MPI_C hwy::hwy Catch2::Catch2)

set(environment OMPI_ALLOW_RUN_AS_ROOT=1 OMPI_ALLOW_RUN_AS_ROOT_CONFIRM=1 PYTHONDONTWRITEBYTECODE=1
    VIT_TRAIN=$<TARGET_FILE:vit_train> VIT_MPIRUN=${MPIEXEC_EXECUTABLE})

function(vit_test name)
  cmake_parse_arguments(PARSE_ARGV 1 test "" "" "COMMAND;WITH")
  add_test(NAME ${name} COMMAND ${test_COMMAND} WORKING_DIRECTORY ${PROJECT_SOURCE_DIR}/tests/cli)
  set_tests_properties(${name} PROPERTIES ENVIRONMENT "${environment};${test_WITH}" TIMEOUT 1200)
endfunction()

# The tests that need one rank and no GPU have the name of their folder for a tag.
foreach(area checkpoint comm config data engine kernels mesh models optim parallel pipeline plan platform)
  vit_test(${area} COMMAND vit_tests "[${area}]")
endforeach()
# As on a CPU without bf16 instructions.
vit_test(kernels_onednn_avx2 COMMAND vit_tests "[kernels]" WITH ONEDNN_MAX_CPU_ISA=AVX2)
add_subdirectory(fuzz)

# One launch runs many layouts, each on the ranks that it needs. Catch2 3 would shuffle the tests anew on each rank.
foreach(ranks 8 12 27)
  vit_test(layouts_${ranks} COMMAND ${MPIEXEC_EXECUTABLE} --oversubscribe -np ${ranks}
           $<TARGET_FILE:vit_tests> "[${ranks} ranks]" --order decl)
  set_tests_properties(layouts_${ranks} PROPERTIES RUN_SERIAL ON)  # waiting ranks give their cores to any other test
endforeach()
if(VIT_SANITIZE)
  vit_test(layouts_few COMMAND ${MPIEXEC_EXECUTABLE} --oversubscribe -np 4 $<TARGET_FILE:vit_tests> "[few]" --order decl)
endif()
vit_test(collectives COMMAND ${MPIEXEC_EXECUTABLE} --oversubscribe -np 16 $<TARGET_FILE:vit_tests> "[16 ranks]" --order decl)
vit_test(plan_bytes COMMAND ${MPIEXEC_EXECUTABLE} --oversubscribe -np 8 $<TARGET_FILE:vit_tests> "[PMPI]")

file(GLOB modules CONFIGURE_DEPENDS cli/test_*.py)
list(FILTER modules EXCLUDE REGEX "test_curves")
foreach(module ${modules})
  string(REGEX REPLACE ".*/test_(.*)\\.py" "\\1" name ${module})
  vit_test(cli_${name} COMMAND Python3::Interpreter -m unittest test_${name})
  # unittest exits with 0 when it skips, which ctest would report as a pass.
  set_tests_properties(cli_${name} PROPERTIES SKIP_REGULAR_EXPRESSION "(OK|NO TESTS RAN) \\(skipped=")
endforeach()

file(GLOB configs CONFIGURE_DEPENDS ${PROJECT_SOURCE_DIR}/configs/*.yaml)
foreach(config ${configs})
  cmake_path(GET config STEM LAST_ONLY name)
  vit_test(curve_${name} COMMAND Python3::Interpreter -m unittest test_curves WITH VIT_CONFIG=${name})
endforeach()

add_subdirectory(cuda)
