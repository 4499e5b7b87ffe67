set(stubs client_calls.c client_functions.c client_entries.c client_routes.c client_procedures.c)
list(TRANSFORM stubs PREPEND ${PROJECT_BINARY_DIR}/generated/)
outboard_generated_sources(${stubs})
file(GLOB sources CONFIGURE_DEPENDS several/*.c process/*.c cupti/*.c profile/*.c graph/*.c kernel/*.c transfer/*.c
     move/*.c memory/*.c model/*.c session/*.c)

add_library(cuda_shim SHARED ${sources} ${stubs})
add_dependencies(cuda_shim cuda_generated)
target_link_libraries(cuda_shim PRIVATE ob_cudart ob_cuda_calls ob_content ob_mirror ob_place ob_job ob_protocol ob_link ob_base)
set_target_properties(cuda_shim PROPERTIES OUTPUT_NAME cuda SOVERSION 1
                                           LIBRARY_OUTPUT_DIRECTORY ${PROJECT_BINARY_DIR}/lib/outboard)
# Exports only the driver's symbols, hands out its own addresses whatever is preloaded, and outlives a dlclose,
# as its threads do.
target_link_options(cuda_shim PRIVATE LINKER:--exclude-libs,ALL LINKER:-Bsymbolic LINKER:-z,nodelete LINKER:--no-undefined)

if(OUTBOARD_SANITIZE)
  target_compile_definitions(cuda_shim PRIVATE OB_TEST_PAUSES)
endif()
if(CMAKE_SYSTEM_PROCESSOR STREQUAL x86_64)
  target_compile_options(cuda_shim PRIVATE -mprfchw) # a prefetch for writing; older processors ignore it
endif()
