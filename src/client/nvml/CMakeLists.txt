file(GLOB sources CONFIGURE_DEPENDS *.c)
add_library(outboard_nvml SHARED ${sources} ${PROJECT_BINARY_DIR}/generated/nvml/nvml_client.c)
target_link_libraries(outboard_nvml PRIVATE ob_nvml_functions ob_place)
# nodelete: the session and the strings that it has handed out outlive a dlclose.
target_link_options(outboard_nvml PRIVATE LINKER:--version-script=${CMAKE_CURRENT_SOURCE_DIR}/exports.map
                    LINKER:-Bsymbolic,-z,nodelete,--no-undefined)
set_target_properties(outboard_nvml PROPERTIES OUTPUT_NAME nvidia-ml SOVERSION 1
                      LIBRARY_OUTPUT_DIRECTORY ${PROJECT_BINARY_DIR}/lib/outboard)
