add_executable(slow_link slow_link.c)
target_link_libraries(slow_link PRIVATE Threads::Threads)
set_target_properties(slow_link PROPERTIES RUNTIME_OUTPUT_DIRECTORY ${PROJECT_BINARY_DIR}/bin)

add_executable(mirror_cost mirror_cost.c)
target_link_libraries(mirror_cost PRIVATE ob_protocol)
set_target_properties(mirror_cost PROPERTIES RUNTIME_OUTPUT_DIRECTORY ${PROJECT_BINARY_DIR}/bin)

add_executable(link_speed link_speed.c carriers/outboard.c carriers/tcp.c carriers/zeromq.c)
target_link_libraries(link_speed PRIVATE ob_library ${CMAKE_DL_LIBS})
add_dependencies(link_speed slow_link)
set_target_properties(link_speed PROPERTIES RUNTIME_OUTPUT_DIRECTORY ${PROJECT_BINARY_DIR}/bin)
