set(shims ${PROJECT_BINARY_DIR}/lib/outboard)
set_property(DIRECTORY PROPERTY LINK_OPTIONS "") # never sanitized, since any program may load it
add_compile_options(-fno-sanitize=all)

add_library(outboard_cupti SHARED cupti.c)
add_dependencies(outboard_cupti cuda_generated)
target_include_directories(outboard_cupti PRIVATE ${PROJECT_BINARY_DIR})
target_link_libraries(outboard_cupti PRIVATE ${CMAKE_DL_LIBS})
target_link_options(outboard_cupti PRIVATE LINKER:--no-undefined)
set_target_properties(outboard_cupti PROPERTIES LIBRARY_OUTPUT_DIRECTORY ${shims})

# Empty libraries with NVIDIA's names, which lead to it. They are for JAX, which looks functions up in the library of
# that name, and they are off the library path, so that no other program gets them in place of NVIDIA's.
file(CONFIGURE OUTPUT empty.c CONTENT "typedef int nothing;\n")
foreach(cuda 12 13)
  file(CONFIGURE OUTPUT ${cuda}.map CONTENT "libcupti.so.${cuda} {};\n")
  add_library(cupti_${cuda} SHARED ${CMAKE_CURRENT_BINARY_DIR}/empty.c)
  target_link_libraries(cupti_${cuda} PRIVATE -Wl,--no-as-needed outboard_cupti)
  target_link_options(cupti_${cuda} PRIVATE LINKER:--version-script=${CMAKE_CURRENT_BINARY_DIR}/${cuda}.map)
  set_target_properties(cupti_${cuda} PROPERTIES OUTPUT_NAME cupti SUFFIX .so.${cuda} SKIP_BUILD_RPATH ON
                                                 LIBRARY_OUTPUT_DIRECTORY ${shims}/python/jax_plugins)
endforeach()
