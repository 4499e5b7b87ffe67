set(shims ${PROJECT_BINARY_DIR}/lib/outboard)

# What `outboard demo` runs.
if(NOT TARGET test_driver)
  set(TEST_KERNEL_INCLUDES "#include \"${PROJECT_SOURCE_DIR}/tests/kernels/examples.cuh\"\n")
  add_subdirectory(${PROJECT_SOURCE_DIR}/tests/driver ${PROJECT_BINARY_DIR}/tests/driver)
endif()
outboard_driver_program(demo_saxpy demo/saxpy.c)
set_target_properties(demo_saxpy PROPERTIES OUTPUT_NAME saxpy RUNTIME_OUTPUT_DIRECTORY ${shims}/demo)
configure_file(${PROJECT_SOURCE_DIR}/scripts/demo ${shims}/demo/run COPYONLY)
file(CREATE_LINK ../../../test-driver/libcuda.so.1 ${shims}/demo/test-driver.so SYMBOLIC)

# An empty library with a shim's unversioned name, which leads to the shim. It stands in for the usual link where there
# can be none: in a wheel, and among the libraries that `outboard.connect` has loaded.
file(CONFIGURE OUTPUT empty.c CONTENT "typedef int nothing;\n")
foreach(shim cuda_shim outboard_nvml nvdec nvenc optix)
  get_target_property(name ${shim} OUTPUT_NAME)
  add_library(${shim}_alias SHARED ${CMAKE_CURRENT_BINARY_DIR}/empty.c)
  target_link_libraries(${shim}_alias PRIVATE -Wl,--no-as-needed $<TARGET_FILE:${shim}>)
  add_dependencies(${shim}_alias ${shim})
  set_target_properties(${shim}_alias PROPERTIES OUTPUT_NAME ${name} LIBRARY_OUTPUT_DIRECTORY ${shims}/aliases
                                                 SKIP_BUILD_RPATH ON)
  add_dependencies(python_package ${shim}_alias)
endforeach()

set(share ${CMAKE_CURRENT_BINARY_DIR}/share)
add_custom_command(
  OUTPUT ${share}/man/man1/outboard.1 DEPENDS outboard manual.py COMMENT "Writing the man page and shell completions"
  COMMAND Python3::Interpreter ${CMAKE_CURRENT_SOURCE_DIR}/manual.py ${share} ${CMAKE_CROSSCOMPILING_EMULATOR}
          $<TARGET_FILE:outboard>)
add_custom_target(manual ALL DEPENDS ${share}/man/man1/outboard.1)

set(root ${OUTBOARD_ROOT_DIR})
install(TARGETS outboard DESTINATION ${OUTBOARD_BIN_DIR})
install(DIRECTORY ${share} DESTINATION ${root})
install(PROGRAMS $<TARGET_FILE:test_driver> DESTINATION ${root}/lib/outboard/demo RENAME test-driver.so)
set(left_out PATTERN __pycache__ EXCLUDE PATTERN test-driver.so EXCLUDE)
if(SKBUILD)
  list(APPEND left_out REGEX "/outboard/lib(cuda|nv)[^/]*[.]so$" EXCLUDE)
  install(DIRECTORY ${shims}/aliases/ DESTINATION ${root}/lib/outboard USE_SOURCE_PERMISSIONS)
endif()
install(DIRECTORY ${shims} DESTINATION ${root}/lib USE_SOURCE_PERMISSIONS ${left_out})
if(OUTBOARD_NOTICES)
  install(DIRECTORY ${OUTBOARD_NOTICES}/ DESTINATION ${root}/share/doc/outboard/linked)
endif()
if(SKBUILD)
  return()
endif()

# For programs that use the libraries.
include(CMakePackageConfigHelpers)
install(TARGETS outboard_link outboard_memory DESTINATION lib)
install(DIRECTORY ${PROJECT_SOURCE_DIR}/include/outboard DESTINATION include)
write_basic_package_version_file(OutboardConfigVersion.cmake COMPATIBILITY SameMajorVersion)
install(FILES OutboardConfig.cmake ${CMAKE_CURRENT_BINARY_DIR}/OutboardConfigVersion.cmake DESTINATION lib/cmake/Outboard)
function(outboard_pkg_config name description)
  configure_file(library.pc.in ${name}.pc @ONLY)
  install(FILES ${CMAKE_CURRENT_BINARY_DIR}/${name}.pc DESTINATION lib/pkgconfig)
endfunction()
outboard_pkg_config(outboard "Outboard's link and tensor store")
outboard_pkg_config(outboard_memory "Outboard's memory events and registration cache")
