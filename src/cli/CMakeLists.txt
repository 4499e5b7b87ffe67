configure_file(nvidia-smi.sh ${PROJECT_BINARY_DIR}/lib/outboard/bin/nvidia-smi COPYONLY)
configure_file(jax_plugin.py ${PROJECT_BINARY_DIR}/lib/outboard/python/jax_plugins/outboard.py COPYONLY)

file(GLOB sources CONFIGURE_DEPENDS *.c doctor/*.c via/*.c)
add_executable(outboard ${sources})
target_link_libraries(outboard PRIVATE ob_supervisor ob_worker ob_nvml_worker ob_json)
set_target_properties(outboard PROPERTIES RUNTIME_OUTPUT_DIRECTORY ${PROJECT_BINARY_DIR}/bin)

file(GLOB_RECURSE named_in CONFIGURE_DEPENDS ${PROJECT_SOURCE_DIR}/src/*.[ch] ${PROJECT_SOURCE_DIR}/python/outboard/*.py)
add_custom_command(OUTPUT all_names.h DEPENDS list_names.py ${named_in} COMMENT "Listing flags and variables"
  COMMAND Python3::Interpreter ${CMAKE_CURRENT_SOURCE_DIR}/list_names.py all_names.h ${named_in} VERBATIM)
target_sources(outboard PRIVATE all_names.h)
target_include_directories(outboard PRIVATE ${CMAKE_CURRENT_BINARY_DIR})
