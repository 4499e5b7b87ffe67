set(generated ${PROJECT_BINARY_DIR}/generated)
set(outputs calls.h calls.c client_procedures.c client_calls.h client_calls.c client_functions.c client_entries.c
            client_routes.h client_routes.c server_calls.h server_calls.c overflow_wrappers.h retry_wrappers.h
            cupti_names.h)
list(TRANSFORM outputs PREPEND ${generated}/)
set(src ${PROJECT_SOURCE_DIR}/src)
file(GLOB inputs CONFIGURE_DEPENDS *.api cuda/*.api routes/*.api generator/*.py ${src}/protocol/cuda/*.h
     ${src}/protocol/*.h ${src}/content/*.h ${src}/mirror/*.h)
add_custom_command(
  OUTPUT ${generated}/cuda.stamp
  BYPRODUCTS ${outputs}
  COMMAND Python3::Interpreter -B -m generator.cuda ${CMAKE_C_COMPILER} ${OUTBOARD_CUDA_INCLUDE} ${OUTBOARD_CUPTI_INCLUDE}
          ${generated}
  COMMAND ${CMAKE_COMMAND} -E touch ${generated}/cuda.stamp
  DEPENDS ${inputs}
  WORKING_DIRECTORY ${CMAKE_CURRENT_SOURCE_DIR}
  COMMENT "Generating the driver's stubs and decoders")
add_custom_target(cuda_generated DEPENDS ${generated}/cuda.stamp)

add_library(ob_cuda_calls STATIC ${generated}/calls.c)
add_dependencies(ob_cuda_calls cuda_generated)
target_include_directories(ob_cuda_calls PUBLIC ${PROJECT_BINARY_DIR})
# Makes cuda.h declare every version of each function under its own name.
target_compile_definitions(ob_cuda_calls PUBLIC __CUDA_API_VERSION_INTERNAL)
target_link_libraries(ob_cuda_calls PUBLIC cuda_headers)
