enable_language(CXX)
set(CMAKE_CXX_STANDARD 17)

file(GLOB test_kernels CONFIGURE_DEPENDS kernels/*.cuh)
foreach(header ${test_kernels})
  string(APPEND TEST_KERNEL_INCLUDES "#include \"${header}\"\n")
endforeach()

file(GLOB parts CONFIGURE_DEPENDS */CMakeLists.txt)
foreach(part ${parts})
  get_filename_component(folder ${part} DIRECTORY)
  add_subdirectory(${folder})
endforeach()
