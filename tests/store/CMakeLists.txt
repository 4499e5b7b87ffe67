# Through the shared library, as users have it.
add_library(store_test_rig STATIC rig.c)
target_include_directories(store_test_rig PUBLIC ..)
target_link_libraries(store_test_rig PUBLIC outboard_link link_test_rig m)

foreach(subject tensors versions training service saving requests)
  add_executable(test_store_${subject} test_${subject}.c)
  target_link_libraries(test_store_${subject} PRIVATE store_test_rig)
  add_test(NAME store.${subject} COMMAND test_store_${subject})
endforeach()
target_link_libraries(test_store_requests PRIVATE ob_store)
target_link_options(test_store_requests PRIVATE LINKER:--wrap=ob_link_submit)

add_executable(store_client store_client.c)
target_link_libraries(store_client PRIVATE outboard_link)
outboard_driver_program(store_cuda store_cuda.c)
target_link_libraries(store_cuda PRIVATE outboard_link)
set_target_properties(store_cuda PROPERTIES SKIP_BUILD_RPATH OFF)
set_target_properties(store_client store_cuda PROPERTIES BUILD_WITH_INSTALL_RPATH ON INSTALL_RPATH $ORIGIN/../../lib)
