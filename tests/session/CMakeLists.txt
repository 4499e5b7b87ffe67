add_executable(bad_commands bad_commands.c)
target_link_libraries(bad_commands PRIVATE ob_cuda_calls ob_job)
add_dependencies(bad_commands cuda_generated)

outboard_driver_program(lied_to lied_to.c)
outboard_driver_program(failed_post failed_post.c)
add_library(lying_driver SHARED lying_driver.c)
target_link_libraries(lying_driver PRIVATE test_driver cuda_headers ${CMAKE_DL_LIBS})
target_link_options(lying_driver PRIVATE LINKER:--no-as-needed)
