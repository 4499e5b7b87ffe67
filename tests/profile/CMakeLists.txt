# Linked as PyTorch is: to NVIDIA's CUPTI, by a path that beats LD_LIBRARY_PATH.
get_filename_component(nvidias_folder ${OUTBOARD_CUPTI_INCLUDE}/../lib ABSOLUTE)
outboard_driver_program(profiled profiled.c recorder.c)
target_link_libraries(profiled PRIVATE ${nvidias_folder}/libcupti.so.13)
target_link_options(profiled PRIVATE LINKER:--disable-new-dtags,-rpath,${nvidias_folder})

add_library(driver_with_cupti SHARED driver_with_cupti.c)
target_link_libraries(driver_with_cupti PRIVATE test_driver cuda_headers ${CMAKE_DL_LIBS})
target_link_options(driver_with_cupti PRIVATE LINKER:--no-as-needed)
set_target_properties(driver_with_cupti PROPERTIES LIBRARY_OUTPUT_DIRECTORY ${PROJECT_BINARY_DIR}/test-driver) # by its NVML

add_executable(test_clock test_clock.c ${PROJECT_SOURCE_DIR}/src/client/profile/clock.c)
target_link_libraries(test_clock PRIVATE cmocka)
add_test(NAME profile.clock COMMAND test_clock)
