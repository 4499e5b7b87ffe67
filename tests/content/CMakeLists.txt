outboard_driver_program(mover mover.c)

outboard_driver_program(compiler compiler.c)
outboard_link_nvrtc(compiler)

add_executable(bad_parcels bad_parcels.c)
target_link_libraries(bad_parcels PRIVATE ob_cuda_calls ob_content ob_job)
add_dependencies(bad_parcels cuda_generated)

add_executable(test_codec test_codec.c)
target_link_libraries(test_codec PRIVATE ob_content cmocka)
add_test(NAME content.codec COMMAND test_codec)
