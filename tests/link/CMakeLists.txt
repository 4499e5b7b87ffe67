add_library(link_test_rig STATIC pair.c relay.c rdma_faults.c)
target_link_libraries(link_test_rig PUBLIC ob_link cmocka)
target_link_options(link_test_rig INTERFACE LINKER:--wrap=ob_transport_for,--undefined=__wrap_ob_transport_for)

foreach(subject address messages failures resume lanes loans cuts unix tls distance)
  add_executable(test_link_${subject} test_${subject}.c)
  target_link_libraries(test_link_${subject} PRIVATE link_test_rig)
  add_test(NAME link.${subject} COMMAND test_link_${subject})
endforeach()

foreach(subject distance cuts)
  target_sources(test_link_${subject} PRIVATE distance.c)
  target_link_options(test_link_${subject} PRIVATE LINKER:--wrap=ob_socket_is_local,--wrap=getsockopt,--wrap=setsockopt)
endforeach()
add_test(NAME link.cuts_far_away COMMAND test_link_cuts)
set_tests_properties(link.cuts_far_away PROPERTIES ENVIRONMENT OUTBOARD_TEST_DISTANT=1)

foreach(subject messages failures)
  add_test(NAME link.${subject}_over_unix COMMAND test_link_${subject})
  set_tests_properties(link.${subject}_over_unix PROPERTIES ENVIRONMENT OUTBOARD_TEST_UNIX=1)
endforeach()

# TSan excludes the other sanitizers, so the plain build carries a second copy of the link for it.
if(NOT OUTBOARD_SANITIZE)
  file(GLOB sources CONFIGURE_DEPENDS ${PROJECT_SOURCE_DIR}/src/base/*.c ${PROJECT_SOURCE_DIR}/src/link/*.c
       ${PROJECT_SOURCE_DIR}/src/link/*/*.c)
  add_executable(test_link_cuts_tsan test_cuts.c pair.c relay.c rdma_faults.c ${sources})
  target_compile_options(test_link_cuts_tsan PRIVATE -fsanitize=thread -O1 $<$<C_COMPILER_ID:GNU>:-Wno-tsan>)
  target_link_options(test_link_cuts_tsan PRIVATE -fsanitize=thread LINKER:--wrap=ob_transport_for)
  target_link_libraries(test_link_cuts_tsan PRIVATE $<TARGET_PROPERTY:ob_link,LINK_LIBRARIES> ob_json cmocka)
  set_target_properties(test_link_cuts_tsan PROPERTIES EXPORT_COMPILE_COMMANDS OFF) # or clang-tidy reads each file twice
  # Older TSan runtimes cannot start under the wider address randomization of newer kernels.
  add_test(NAME link.cuts_tsan COMMAND sh -c "setarch -R true && exec setarch -R \"$0\" || exec \"$0\""
                                       $<TARGET_FILE:test_link_cuts_tsan>)
endif()
