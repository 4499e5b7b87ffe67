file(CONFIGURE OUTPUT kernels.cu CONTENT "${TEST_KERNEL_INCLUDES}")
outboard_nvcc(kernels.fatbin ${CMAKE_CURRENT_BINARY_DIR}/kernels.cu -fatbin)
outboard_derive(entry_points.inc list)

file(GLOB sources CONFIGURE_DEPENDS *.c)
outboard_driver_program(contract ${sources} kernels.fatbin entry_points.inc)
target_include_directories(contract PRIVATE .. ${CMAKE_CURRENT_BINARY_DIR})
set(image ${CMAKE_CURRENT_BINARY_DIR}/kernels.fatbin)
set_source_files_properties(support.c PROPERTIES OBJECT_DEPENDS ${image} COMPILE_DEFINITIONS KERNEL_IMAGE="${image}")
# ccache does not notice a change in a file that only the assembler reads.
set_target_properties(contract PROPERTIES C_COMPILER_LAUNCHER "")
