file(CONFIGURE OUTPUT kernels.cu CONTENT "#include \"kernels/basic.cuh\"\n#include \"kernels/contract.cuh\"\n")
outboard_nvcc(kernels.fatbin ${CMAKE_CURRENT_BINARY_DIR}/kernels.cu -fatbin)

outboard_driver_program(traveller graph_memory.c managed_variables.c possessions.c traveller.c ../contract/main.c ../contract/support.c kernels.fatbin)
target_include_directories(traveller PRIVATE ..)
set(image ${CMAKE_CURRENT_BINARY_DIR}/kernels.fatbin)
set_source_files_properties(../contract/support.c PROPERTIES OBJECT_DEPENDS ${image}
                                                             COMPILE_DEFINITIONS KERNEL_IMAGE="${image}")
# ccache does not notice a change in a file that only the assembler reads.
set_target_properties(traveller PROPERTIES C_COMPILER_LAUNCHER "")
