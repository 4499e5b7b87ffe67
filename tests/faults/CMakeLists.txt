# It sits in front of ASan's own interceptors, so it must not need them.
add_library(fault_injector SHARED injector.c interposers.c)
target_compile_options(fault_injector PRIVATE -fno-sanitize=all -U_FORTIFY_SOURCE)
set_target_properties(fault_injector PROPERTIES LINK_OPTIONS "")
target_link_libraries(fault_injector PRIVATE ${CMAKE_DL_LIBS})

file(CONFIGURE OUTPUT kernels.cu CONTENT "#include \"kernels/basic.cuh\"\n")
outboard_nvcc(kernels.fatbin ${CMAKE_CURRENT_BINARY_DIR}/kernels.cu -fatbin)
outboard_driver_program(gpu_work gpu_work.c kernels.fatbin)
target_include_directories(gpu_work PRIVATE ..)
target_link_libraries(gpu_work PRIVATE outboard_link)
set(image ${CMAKE_CURRENT_BINARY_DIR}/kernels.fatbin)
set_source_files_properties(gpu_work.c PROPERTIES OBJECT_DEPENDS ${image} COMPILE_DEFINITIONS KERNEL_IMAGE="${image}")
# ccache does not notice a change in a file that only the assembler reads.
set_target_properties(gpu_work PROPERTIES C_COMPILER_LAUNCHER "")

add_executable(store_work store_work.c)
target_link_libraries(store_work PRIVATE outboard_link)
set_target_properties(gpu_work store_work PROPERTIES SKIP_BUILD_RPATH OFF BUILD_WITH_INSTALL_RPATH ON
                                                     INSTALL_RPATH $ORIGIN/../../lib)
