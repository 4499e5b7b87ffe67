outboard_driver_program(mover mover.c)

outboard_driver_program(compiler compiler.c)
outboard_link_nvrtc(compiler)

add_executable(bad_parcels bad_parcels.c)
target_link_libraries(bad_parcels PRIVATE ob_cuda_calls ob_content ob_job)
add_dependencies(bad_parcels cuda_generated)

add_executable(test_codec test_codec.c)
target_link_libraries(test_codec PRIVATE ob_content cmocka)
add_test(NAME content.codec COMMAND test_codec)

foreach(name palette fat_binary)
  add_executable(test_${name} test_${name}.c)
  target_link_libraries(test_${name} PRIVATE ob_content ob_protocol cmocka)
  add_test(NAME content.${name} COMMAND test_${name})
endforeach()

outboard_driver_program(fat_loader fat_loader.c)
outboard_nvcc(fat_kernel.fatbin ${CMAKE_CURRENT_SOURCE_DIR}/fat_kernel.cu -fatbin -gencode arch=compute_90,code=sm_90)
add_custom_target(fat_kernel ALL DEPENDS fat_kernel.fatbin)
