outboard_layer(ob_memwatch memwatch ob_base ${CMAKE_DL_LIBS})
target_include_directories(ob_memwatch PUBLIC ${PROJECT_SOURCE_DIR}/include)
target_link_libraries(ob_memwatch PRIVATE cuda_headers)

# include/outboard/memory_events.h as a library. Hooks and a thread point into it, so it outlives a dlclose.
add_library(outboard_memory SHARED $<TARGET_OBJECTS:ob_memwatch>)
target_include_directories(outboard_memory PUBLIC ${PROJECT_SOURCE_DIR}/include)
target_link_libraries(outboard_memory PRIVATE ob_base ${CMAKE_DL_LIBS})
target_link_options(outboard_memory PRIVATE LINKER:-Bsymbolic LINKER:-z,nodelete LINKER:-z,now LINKER:--no-undefined)
set_target_properties(outboard_memory PROPERTIES SOVERSION 1 LIBRARY_OUTPUT_DIRECTORY ${PROJECT_BINARY_DIR}/lib)
