# Through the shared library, as users have it.
add_library(library_test_rig STATIC peers.c)
target_include_directories(library_test_rig PUBLIC ..)
target_link_libraries(library_test_rig PUBLIC outboard_link link_test_rig)

foreach(subject messages connecting handlers byte_stream prefault)
  add_executable(test_library_${subject} test_${subject}.c)
  target_link_libraries(test_library_${subject} PRIVATE library_test_rig)
  add_test(NAME library.${subject} COMMAND test_library_${subject})
endforeach()
target_link_libraries(test_library_prefault PRIVATE ob_library)
