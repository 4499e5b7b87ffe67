file(CONFIGURE OUTPUT kernels.cu CONTENT "${TEST_KERNEL_INCLUDES}")
outboard_nvcc(kernels.fatbin ${CMAKE_CURRENT_BINARY_DIR}/kernels.cu -fatbin)
file(CONFIGURE OUTPUT basic.cu CONTENT "#include \"kernels/basic.cuh\"\n")
outboard_nvcc(basic.fatbin ${CMAKE_CURRENT_BINARY_DIR}/basic.cu -fatbin)
foreach(name kernels basic)
  outboard_nvcc(${name}_90.fatbin ${CMAKE_CURRENT_BINARY_DIR}/${name}.cu -fatbin -gencode arch=compute_90,code=sm_90)
  list(APPEND ready_images ${CMAKE_CURRENT_BINARY_DIR}/${name}_90.fatbin)
endforeach()
outboard_derive(entry_points.inc list)

file(GLOB sources CONFIGURE_DEPENDS *.c)
outboard_driver_program(contract ${sources} kernels.fatbin basic.fatbin ${ready_images} entry_points.inc)
target_include_directories(contract PRIVATE .. ${CMAKE_CURRENT_BINARY_DIR})
set(image ${CMAKE_CURRENT_BINARY_DIR}/kernels.fatbin)
set_source_files_properties(support.c PROPERTIES OBJECT_DEPENDS ${image} COMPILE_DEFINITIONS KERNEL_IMAGE="${image}")
set(image ${CMAKE_CURRENT_BINARY_DIR}/basic.fatbin)
set_source_files_properties(checkpoints.c PROPERTIES OBJECT_DEPENDS ${image} COMPILE_DEFINITIONS BASIC_IMAGE="${image}")
set_source_files_properties(waits.c PROPERTIES OBJECT_DEPENDS "${ready_images}"
                                               COMPILE_DEFINITIONS IMAGES="${CMAKE_CURRENT_BINARY_DIR}")
# ccache does not notice a change in a file that only the assembler reads.
set_target_properties(contract PROPERTIES C_COMPILER_LAUNCHER "")

add_library(go_runtime MODULE go/runtime.c)
add_dependencies(contract go_runtime)
