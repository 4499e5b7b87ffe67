cmake_minimum_required(VERSION 3.22)
project(outboard VERSION 0.2.0 LANGUAGES C)

set(CMAKE_C_STANDARD 11)
set(CMAKE_C_VISIBILITY_PRESET hidden)
set(CMAKE_POSITION_INDEPENDENT_CODE ON)
set(CMAKE_EXPORT_COMPILE_COMMANDS ON)
if(NOT CMAKE_BUILD_TYPE)
  set(CMAKE_BUILD_TYPE RelWithDebInfo)
endif()
string(REPLACE -O3 -O2 CMAKE_C_FLAGS_RELEASE "${CMAKE_C_FLAGS_RELEASE}") # packages get what the tests ran
option(OUTBOARD_DEVELOP "Build the tests, examples and benchmarks too, and make warnings errors" ON)
add_compile_options(-Wall -Wextra $<$<BOOL:${OUTBOARD_DEVELOP}>:-Werror>)
add_compile_definitions(_GNU_SOURCE OB_VERSION_STRING="${PROJECT_VERSION}")
include_directories(src)

option(OUTBOARD_SANITIZE "Build with ASan and UBSan" OFF)
if(OUTBOARD_SANITIZE)
  add_compile_options(-fsanitize=address,undefined -fno-sanitize-recover=all -fno-omit-frame-pointer)
  add_link_options(-fsanitize=address,undefined)
endif()
option(OUTBOARD_FUZZ "Build the fuzzers in place of the tests; needs Clang" OFF)
if(OUTBOARD_FUZZ)
  add_compile_options(-fsanitize=fuzzer-no-link -fsanitize-recover=pointer-overflow) # tests/fuzz/fuzz.c stops at those
endif()

find_package(Threads REQUIRED)
if(SKBUILD)
  set(Python3_EXECUTABLE ${Python_EXECUTABLE})
endif()
find_package(Python3 3.9 REQUIRED COMPONENTS Interpreter)

# Configuring downloads nothing: scripts/setup has filled this folder.
set(OUTBOARD_DEPS ${PROJECT_SOURCE_DIR}/.deps)
function(outboard_needs file goal)
  if(NOT EXISTS ${OUTBOARD_DEPS}/${file})
    message(FATAL_ERROR "${OUTBOARD_DEPS}/${file} is missing. Run `scripts/setup ${goal}`.")
  endif()
endfunction()
include(cmake/openssl.cmake)
include(cmake/json.cmake)
include(cmake/cuda_toolkit.cmake)
include(cmake/cuda_programs.cmake)
include(cmake/layout.cmake)

# A layer is a static library of every source in some folders of src/.
function(outboard_layer name folders)
  list(TRANSFORM folders REPLACE ".+" "${PROJECT_SOURCE_DIR}/src/\\0/*.c")
  file(GLOB sources CONFIGURE_DEPENDS ${folders})
  add_library(${name} STATIC ${sources})
  target_link_libraries(${name} PUBLIC ${ARGN})
endfunction()

# Generated files have a function for each of the driver's, and take long to optimize once sanitizers have added their checks.
function(outboard_generated_sources)
  set_source_files_properties(${ARGN} PROPERTIES GENERATED ON COMPILE_OPTIONS $<$<BOOL:${OUTBOARD_SANITIZE}>:-O0>)
endfunction()

outboard_layer(ob_base base Threads::Threads ob_json)

enable_testing()
set(for_developers)
if(OUTBOARD_FUZZ)
  set(for_developers tests/fuzz)
elseif(OUTBOARD_DEVELOP)
  set(for_developers examples tests bench)
endif()
foreach(part src/link src/library src/protocol src/job src/place src/mirror api api/nvml src/memwatch src/content src/store src/cudart src/client
             src/client/nvml src/client/absent src/client/preload src/server src/server/nvml src/supervisor src/cli python
             ${for_developers} packaging)
  if(EXISTS ${PROJECT_SOURCE_DIR}/${part}/CMakeLists.txt)
    add_subdirectory(${part})
  endif()
endforeach()
