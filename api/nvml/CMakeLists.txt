set(generated ${PROJECT_BINARY_DIR}/generated/nvml)
set(outputs nvml_functions.h nvml_functions.c nvml_client.c nvml_server.c)
list(TRANSFORM outputs PREPEND ${generated}/)
file(GLOB inputs CONFIGURE_DEPENDS *.api ../generator/*.py)
add_custom_command(
  OUTPUT ${generated}/nvml.stamp
  BYPRODUCTS ${outputs}
  COMMAND Python3::Interpreter -B -m generator.nvml ${CMAKE_C_COMPILER} ${OUTBOARD_NVML_INCLUDE} ${generated}
  COMMAND ${CMAKE_COMMAND} -E touch ${generated}/nvml.stamp
  DEPENDS ${inputs} ${OUTBOARD_NVML_INCLUDE}/nvml.h
  WORKING_DIRECTORY ${PROJECT_SOURCE_DIR}/api
  COMMENT "Generating NVML's stubs and tables")
add_custom_target(nvml_generated DEPENDS ${generated}/nvml.stamp)

add_library(nvml_headers INTERFACE)
target_include_directories(nvml_headers SYSTEM INTERFACE ${OUTBOARD_NVML_INCLUDE})
# Makes nvml.h declare every version of each function under its own name.
target_compile_definitions(nvml_headers INTERFACE NVML_NO_UNVERSIONED_FUNC_DEFS)
target_compile_options(nvml_headers INTERFACE -Wno-deprecated-declarations)

add_library(ob_nvml_functions STATIC ${generated}/nvml_functions.c)
add_dependencies(ob_nvml_functions nvml_generated)
target_include_directories(ob_nvml_functions PUBLIC ${generated})
target_link_libraries(ob_nvml_functions PUBLIC nvml_headers ob_job)
