file(GLOB sources CONFIGURE_DEPENDS *.c)
outboard_derive(tables.c tables ${sources})

# Has GCC call cpu/run.c before each load and store of a kernel. That file sits under kernels, where ASan must not.
file(CONFIGURE OUTPUT cpu_kernels.cpp CONTENT "#include \"cpu/cuda_on_cpu.hpp\"\n${TEST_KERNEL_INCLUDES}")
add_library(test_driver_cpu OBJECT cpu/code.c cpu/run.c ${CMAKE_CURRENT_BINARY_DIR}/cpu_kernels.cpp)
set_source_files_properties(
  ${CMAKE_CURRENT_BINARY_DIR}/cpu_kernels.cpp PROPERTIES COMPILE_OPTIONS
  "-fsanitize=kernel-address;-fsanitize-recover=kernel-address;--param=asan-instrumentation-with-call-threshold=0")
target_compile_options(test_driver_cpu PRIVATE -O2 -fno-sanitize=all $<$<COMPILE_LANGUAGE:CXX>:-fno-exceptions -Wno-psabi>)
target_include_directories(test_driver_cpu PRIVATE .)
target_link_libraries(test_driver_cpu PRIVATE cuda_headers)

add_library(test_driver SHARED ${sources} tables.c)
target_include_directories(test_driver PRIVATE .)
target_link_libraries(test_driver PRIVATE test_driver_cpu cuda_headers ob_protocol ob_link ob_base m)
target_link_options(test_driver PRIVATE -Wl,--version-script=${CMAKE_CURRENT_SOURCE_DIR}/exports.map -Wl,-Bsymbolic
                    -Wl,-z,defs -Wl,-z,nodelete)
set_target_properties(
  test_driver PROPERTIES OUTPUT_NAME cuda SOVERSION 1 C_VISIBILITY_PRESET default LINKER_LANGUAGE C
  LIBRARY_OUTPUT_DIRECTORY ${PROJECT_BINARY_DIR}/test-driver)

# The same with packing.h's addresses. Its built-in variables are not among those, so it is loaded at a fixed place.
file(CONFIGURE OUTPUT packs.c CONTENT "_Bool td_packs = 1;\n")
add_library(packing_test_driver SHARED ${CMAKE_CURRENT_BINARY_DIR}/packs.c $<TARGET_OBJECTS:test_driver>)
get_target_property(libraries test_driver LINK_LIBRARIES)
target_link_libraries(packing_test_driver PRIVATE ${libraries})
target_link_options(packing_test_driver PRIVATE $<TARGET_PROPERTY:test_driver,LINK_OPTIONS> -Wl,-Ttext-segment=0x60000000)
set_target_properties(packing_test_driver PROPERTIES OUTPUT_NAME cuda SOVERSION 1 C_VISIBILITY_PRESET default
                      LIBRARY_OUTPUT_DIRECTORY ${PROJECT_BINARY_DIR}/test-driver/packing)
file(MAKE_DIRECTORY ${PROJECT_BINARY_DIR}/test-driver/packing)
file(CREATE_LINK ../libnvidia-ml.so.1 ${PROJECT_BINARY_DIR}/test-driver/packing/libnvidia-ml.so.1 SYMBOLIC)
