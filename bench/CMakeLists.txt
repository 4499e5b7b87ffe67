add_executable(slow_link slow_link.c)
target_link_libraries(slow_link PRIVATE Threads::Threads)
set_target_properties(slow_link PROPERTIES RUNTIME_OUTPUT_DIRECTORY ${PROJECT_BINARY_DIR}/bin)

add_executable(mirror_cost mirror_cost.c)
target_link_libraries(mirror_cost PRIVATE ob_mirror)
set_target_properties(mirror_cost PROPERTIES RUNTIME_OUTPUT_DIRECTORY ${PROJECT_BINARY_DIR}/bin)

add_executable(link_speed link_speed.c carriers/outboard.c carriers/tcp.c carriers/zeromq.c)
target_link_libraries(link_speed PRIVATE ob_library ${CMAKE_DL_LIBS})
add_dependencies(link_speed slow_link)
set_target_properties(link_speed PROPERTIES RUNTIME_OUTPUT_DIRECTORY ${PROJECT_BINARY_DIR}/bin)

# The contracts' kernels, so that it runs on the test driver too.
set(image ${PROJECT_BINARY_DIR}/tests/contract/kernels.fatbin)
outboard_driver_program(call_cost call_cost.c)
add_dependencies(call_cost contract)
target_compile_definitions(call_cost PRIVATE KERNEL_IMAGE="${image}")
set_source_files_properties(call_cost.c PROPERTIES OBJECT_DEPENDS ${image})
set_target_properties(call_cost PROPERTIES RUNTIME_OUTPUT_DIRECTORY ${PROJECT_BINARY_DIR}/bin C_COMPILER_LAUNCHER "")

outboard_driver_program(copy_speed copy_speed.c)
target_link_libraries(copy_speed PRIVATE ob_base)
set_target_properties(copy_speed PROPERTIES RUNTIME_OUTPUT_DIRECTORY ${PROJECT_BINARY_DIR}/bin)
