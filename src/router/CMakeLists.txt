set(generated ${PROJECT_BINARY_DIR}/generated)
file(GLOB inputs CONFIGURE_DEPENDS ${PROJECT_SOURCE_DIR}/api/cuda/*.api ${PROJECT_SOURCE_DIR}/api/router/*.api
     ${PROJECT_SOURCE_DIR}/api/generator/*.py)
add_custom_command(
  OUTPUT ${generated}/router.stamp
  BYPRODUCTS ${generated}/router_calls.h ${generated}/router_entries.c
  COMMAND Python3::Interpreter -B -m generator.cuda_router ${CMAKE_C_COMPILER} ${OUTBOARD_CUDA_INCLUDE} ${generated}
  COMMAND ${CMAKE_COMMAND} -E touch ${generated}/router.stamp
  DEPENDS ${inputs}
  WORKING_DIRECTORY ${PROJECT_SOURCE_DIR}/api
  COMMENT "Generating the router's entry points")
add_custom_target(router_generated DEPENDS ${generated}/router.stamp)

outboard_generated_sources(${generated}/router_entries.c)
file(GLOB sources CONFIGURE_DEPENDS *.c)
add_library(cuda_router SHARED ${sources} ${generated}/router_entries.c)
add_dependencies(cuda_router cuda_generated router_generated cuda_shim)
target_link_libraries(cuda_router PRIVATE ob_cudart ob_cuda_calls ob_job ob_base ${CMAKE_DL_LIBS})
set_target_properties(cuda_router PROPERTIES OUTPUT_NAME cuda SOVERSION 1
                                             LIBRARY_OUTPUT_DIRECTORY ${PROJECT_BINARY_DIR}/lib/outboard/several)
target_link_options(cuda_router PRIVATE LINKER:--exclude-libs,ALL LINKER:-Bsymbolic LINKER:-z,nodelete LINKER:--no-undefined)
