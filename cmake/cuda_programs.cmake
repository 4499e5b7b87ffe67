# Builds the CUDA programs that the examples and tests run. They find libcuda.so.1 at run time, as any program does.
enable_language(CXX)
set(CMAKE_CXX_STANDARD 17)
set(CMAKE_CXX_EXTENSIONS OFF)
# Uncompressed, because the test driver looks in a module's PTX for the names of its variables.
set(OUTBOARD_NVCC_FLAGS -std=c++17 -O1 -arch=sm_75 --no-compress -ccbin ${CMAKE_CXX_COMPILER} -Werror all-warnings
                        -Xcompiler=-fPIC)
set(OUTBOARD_CUDA_LIBRARY_DIRS ${OUTBOARD_CUDA_ROOT}/lib64 ${OUTBOARD_CUDA_ROOT}/lib)
if(OUTBOARD_DEVELOP)
  find_library(cudart_static libcudart_static.a PATHS ${OUTBOARD_CUDA_LIBRARY_DIRS} NO_DEFAULT_PATH NO_CACHE REQUIRED)
endif()

# outboard_derive(OUTPUT MODE [SOURCE...]) runs tests/driver/generate.py.
function(outboard_derive output mode)
  set(generator ${PROJECT_SOURCE_DIR}/tests/driver/generate.py)
  add_custom_command(OUTPUT ${output} DEPENDS ${generator} ${ARGN}
                     COMMAND Python3::Interpreter ${generator} ${mode} ${OUTBOARD_CUDA_INCLUDE} ${output} ${ARGN})
endfunction()

# Only for the linker: NVIDIA's PyPI packages have no such stub.
outboard_derive(cuda_stub.c stub)
add_library(cuda_stub SHARED ${PROJECT_BINARY_DIR}/cuda_stub.c)
set_target_properties(cuda_stub PROPERTIES OUTPUT_NAME cuda SOVERSION 1 C_VISIBILITY_PRESET default
                                           LIBRARY_OUTPUT_DIRECTORY ${PROJECT_BINARY_DIR}/link-stub)

# Lazy binding lets a program start on a driver that lacks some function.
function(outboard_driver_program target)
  add_executable(${target} ${ARGN})
  target_link_libraries(${target} PRIVATE cuda_headers cuda_stub Threads::Threads ${CMAKE_DL_LIBS})
  target_link_options(${target} PRIVATE -Wl,-z,lazy)
  set_target_properties(${target} PROPERTIES SKIP_BUILD_RPATH ON)
endfunction()

function(outboard_nvcc output source)
  add_custom_command(
    OUTPUT ${output} DEPENDS ${source} DEPFILE ${CMAKE_CURRENT_BINARY_DIR}/${output}.d
    COMMAND ${CMAKE_CUDA_COMPILER_LAUNCHER} ${OUTBOARD_NVCC} ${OUTBOARD_NVCC_FLAGS} -I${PROJECT_SOURCE_DIR}/tests
            ${ARGN} -MD -MF ${output}.d ${source} -o ${CMAKE_CURRENT_BINARY_DIR}/${output})
endfunction()

# A program with the static runtime, as nvcc makes by default. Our linker flags apply, so sanitizers do too.
function(outboard_runtime_program target source)
  get_filename_component(name ${source} NAME_WE)
  outboard_nvcc(${name}.o ${source} -c)
  outboard_driver_program(${target} ${name}.o)
  target_link_libraries(${target} PRIVATE ${cudart_static} rt)
  set_target_properties(${target} PROPERTIES OUTPUT_NAME ${name} LINKER_LANGUAGE CXX)
endfunction()

function(outboard_link_nvrtc target)
  find_library(nvrtc libnvrtc.so.13 PATHS ${OUTBOARD_CUDA_LIBRARY_DIRS} NO_DEFAULT_PATH NO_CACHE REQUIRED)
  get_filename_component(folder ${nvrtc} DIRECTORY)
  target_link_libraries(${target} PRIVATE ${nvrtc})
  target_link_options(${target} PRIVATE -Wl,--disable-new-dtags,-rpath,${folder}:/usr/local/cuda/lib64)
endfunction()
