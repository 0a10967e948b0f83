file(GLOB sources CONFIGURE_DEPENDS *.cpp commands/*.cpp)
add_executable(vit_train ${sources})
set_source_files_properties(arguments.cpp PROPERTIES COMPILE_DEFINITIONS VIT_VERSION="${PROJECT_VERSION}")
target_link_libraries(vit_train PRIVATE vit_lib vit_cuda CLI11::CLI11)
target_compile_options(vit_train PRIVATE $<$<CONFIG:Release>:-O1>)  # as the COLD folders of lib/
