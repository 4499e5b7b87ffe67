configure_file(nvidia_smi/nvidia-smi.sh ${PROJECT_BINARY_DIR}/lib/outboard/bin/nvidia-smi COPYONLY)
configure_file(run/jax_plugin.py ${PROJECT_BINARY_DIR}/lib/outboard/python/jax_plugins/outboard.py COPYONLY)
configure_file(run/cpu_only.py ${PROJECT_BINARY_DIR}/lib/outboard/python/_outboard_cpu_only.py COPYONLY)
configure_file(run/jax_package.py ${PROJECT_BINARY_DIR}/lib/outboard/python/jax_plugins/__init__.py COPYONLY)

file(GLOB_RECURSE sources CONFIGURE_DEPENDS *.c)
add_executable(outboard ${sources})
target_link_libraries(outboard PRIVATE ob_supervisor ob_worker ob_nvml_worker ob_json)
add_dependencies(outboard outboard_cupti) # which it preloads into every job
set_target_properties(outboard PROPERTIES RUNTIME_OUTPUT_DIRECTORY ${PROJECT_BINARY_DIR}/bin)
