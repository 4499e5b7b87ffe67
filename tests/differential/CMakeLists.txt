file(CONFIGURE OUTPUT kernels.cu CONTENT "#include \"kernels/basic.cuh\"\n#include \"kernels/order.cuh\"\n")
outboard_nvcc(kernels.fatbin ${CMAKE_CURRENT_BINARY_DIR}/kernels.cu -fatbin -gencode arch=compute_90,code=sm_90)

outboard_driver_program(differ calls.c effect.c fresh.c generate.c listing.c main.c mapping.c order.c resources.c kernels.fatbin)
target_include_directories(differ PRIVATE ..)
set(image ${CMAKE_CURRENT_BINARY_DIR}/kernels.fatbin)
set_source_files_properties(resources.c PROPERTIES OBJECT_DEPENDS ${image} COMPILE_DEFINITIONS KERNEL_IMAGE="${image}")
# ccache does not notice a change in a file that only the assembler reads.
set_target_properties(differ PROPERTIES C_COMPILER_LAUNCHER "")
