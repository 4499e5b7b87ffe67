# They need a device, so test_rdma.py runs them and ctest does not.
foreach(subject transport link)
  add_executable(test_rdma_${subject} test_${subject}.c)
  target_link_libraries(test_rdma_${subject} PRIVATE link_test_rig)
endforeach()
