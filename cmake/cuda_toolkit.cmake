# Finds NVIDIA's headers and compiler: in an installed toolkit, else in NVIDIA's packages under .deps/.
set(toolkit_roots $ENV{CUDA_HOME} /usr/local/cuda ${PROJECT_SOURCE_DIR}/.deps/nvidia/cu13)
find_path(OUTBOARD_CUDA_INCLUDE cudaTypedefs.h HINTS ${toolkit_roots} PATH_SUFFIXES include REQUIRED)
find_path(OUTBOARD_NVML_INCLUDE nvml.h HINTS ${toolkit_roots} PATH_SUFFIXES include)
find_program(OUTBOARD_NVCC nvcc HINTS ${toolkit_roots} PATH_SUFFIXES bin)

add_library(cuda_headers INTERFACE)
target_include_directories(cuda_headers SYSTEM INTERFACE ${OUTBOARD_CUDA_INCLUDE})
