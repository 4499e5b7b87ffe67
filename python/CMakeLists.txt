# The package is laid out in the build as it is installed: PYTHONPATH=build/lib/python.
set(package ${PROJECT_BINARY_DIR}/lib/python/outboard)
file(GLOB files CONFIGURE_DEPENDS RELATIVE ${CMAKE_CURRENT_SOURCE_DIR}/outboard outboard/*.py outboard/*.pyi outboard/py.typed)
foreach(file ${files})
  add_custom_command(OUTPUT ${package}/${file} DEPENDS outboard/${file}
                     COMMAND ${CMAKE_COMMAND} -E copy ${CMAKE_CURRENT_SOURCE_DIR}/outboard/${file} ${package}/${file})
  list(APPEND copies ${package}/${file})
endforeach()
add_custom_target(python_package ALL DEPENDS ${copies})
install(FILES ${copies} DESTINATION ${OUTBOARD_PYTHON_DIR}/outboard)

# What a job's own interpreter loads. It is installed with the shims, and `outboard run` puts it on PYTHONPATH.
file(GLOB files CONFIGURE_DEPENDS RELATIVE ${CMAKE_CURRENT_SOURCE_DIR} sitecustomize.py outboard_plugins/*.py)
foreach(file ${files})
  configure_file(${file} ${PROJECT_BINARY_DIR}/lib/outboard/python/${file} COPYONLY)
endforeach()

# The limited API lets one build serve every Python from 3.10 on.
if(NOT OUTBOARD_PYTHON_INCLUDE)
  execute_process(COMMAND ${Python3_EXECUTABLE} -c "import sysconfig; print(end=sysconfig.get_path('include'))"
                  OUTPUT_VARIABLE OUTBOARD_PYTHON_INCLUDE)
endif()
if(Python3_VERSION VERSION_LESS 3.10 OR NOT EXISTS ${OUTBOARD_PYTHON_INCLUDE}/Python.h)
  message(FATAL_ERROR "The Python package needs Python 3.10 or newer, with its headers (python3-dev).")
endif()
file(GLOB sources CONFIGURE_DEPENDS extension/*.c)
add_library(python_extension MODULE ${sources})
target_include_directories(python_extension SYSTEM PRIVATE ${OUTBOARD_PYTHON_INCLUDE})
target_compile_definitions(python_extension PRIVATE Py_LIMITED_API=0x030A0000)
target_link_libraries(python_extension PRIVATE outboard_link)
if(SKBUILD)
  set(to_library .)
  install(TARGETS outboard_link LIBRARY DESTINATION outboard NAMELINK_SKIP)
else()
  file(RELATIVE_PATH to_library /${OUTBOARD_PYTHON_DIR}/outboard /lib)
endif()
set_target_properties(python_extension PROPERTIES OUTPUT_NAME _native PREFIX "" SUFFIX .abi3.so BUILD_RPATH_USE_ORIGIN ON
                      LIBRARY_OUTPUT_DIRECTORY ${package} INSTALL_RPATH $ORIGIN/${to_library})
add_dependencies(python_package python_extension)
install(TARGETS python_extension DESTINATION ${OUTBOARD_PYTHON_DIR}/outboard)
