outboard_layer(ob_library library ob_link)
target_include_directories(ob_library PUBLIC ${PROJECT_SOURCE_DIR}/include)

# include/outboard/link.h as a library. Its threads may outlast their hub by a moment, so it outlives a dlclose.
set(exports ${CMAKE_CURRENT_SOURCE_DIR}/exports.map)
add_library(outboard_link SHARED $<TARGET_OBJECTS:ob_library>)
target_include_directories(outboard_link PUBLIC ${PROJECT_SOURCE_DIR}/include)
target_link_libraries(outboard_link PRIVATE ob_link)
target_link_options(outboard_link PRIVATE LINKER:--version-script=${exports} LINKER:-Bsymbolic LINKER:-z,nodelete
                                          LINKER:--no-undefined)
set_target_properties(outboard_link PROPERTIES OUTPUT_NAME outboard SOVERSION 1 LINK_DEPENDS ${exports}
                                               LIBRARY_OUTPUT_DIRECTORY ${PROJECT_BINARY_DIR}/lib)
