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

outboard_driver_program(describer describer.c)
add_executable(test_cubin test_cubin.c)
target_link_libraries(test_cubin PRIVATE ob_protocol cmocka)
add_test(NAME content.cubin COMMAND test_cubin WORKING_DIRECTORY ${CMAKE_CURRENT_BINARY_DIR})

# The same cubins, plain, in LZ4 and in zstd.
file(CONFIGURE OUTPUT basic_kernels.cu CONTENT "#include \"kernels/basic.cuh\"\n")
list(REMOVE_ITEM OUTBOARD_NVCC_FLAGS -arch=sm_75 --no-compress)
foreach(source ${CMAKE_CURRENT_BINARY_DIR}/basic_kernels.cu ${CMAKE_CURRENT_SOURCE_DIR}/varied_kernels.cu)
  get_filename_component(name ${source} NAME_WE)
  foreach(mode none speed default)
    outboard_nvcc(${name}.${mode}.fatbin ${source} -fatbin -gencode arch=compute_90,code=sm_90 --compress-mode=${mode}
                  -Xfatbin=-compress-all)
    list(APPEND cubins ${name}.${mode}.fatbin)
  endforeach()
endforeach()
add_custom_target(cubins ALL DEPENDS ${cubins})
add_dependencies(test_cubin cubins)
