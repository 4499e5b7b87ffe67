# NVIDIA's headers and compiler, where scripts/setup has put them. Outboard itself needs only the headers.
set(OUTBOARD_CUDA_ROOT ${OUTBOARD_DEPS}/nvidia/cu13)
set(OUTBOARD_NVML_INCLUDE ${OUTBOARD_CUDA_ROOT}/include)
outboard_needs(nvidia/cu13/include/nvml.h build)
outboard_needs(nvidia/cu13/include/cupti_activity.h build)
set(OUTBOARD_CUPTI_INCLUDE ${OUTBOARD_CUDA_ROOT}/include) # a toolkit need not have CUPTI
if(OUTBOARD_DEVELOP)
  outboard_needs(cuda/bin/nvcc develop)
  file(READ_SYMLINK ${OUTBOARD_DEPS}/cuda OUTBOARD_CUDA_ROOT)
  cmake_path(ABSOLUTE_PATH OUTBOARD_CUDA_ROOT BASE_DIRECTORY ${OUTBOARD_DEPS})
endif()
set(OUTBOARD_CUDA_INCLUDE ${OUTBOARD_CUDA_ROOT}/include)
set(OUTBOARD_NVCC ${OUTBOARD_CUDA_ROOT}/bin/nvcc)

add_library(cuda_headers INTERFACE)
target_include_directories(cuda_headers SYSTEM INTERFACE ${OUTBOARD_CUDA_INCLUDE} ${OUTBOARD_CUPTI_INCLUDE})
