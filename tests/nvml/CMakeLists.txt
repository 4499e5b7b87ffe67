add_library(test_nvml SHARED library.c)
target_link_libraries(test_nvml PRIVATE nvml_headers)
target_link_options(test_nvml PRIVATE LINKER:-Bsymbolic)
set_target_properties(test_nvml PROPERTIES OUTPUT_NAME nvidia-ml SOVERSION 1 C_VISIBILITY_PRESET default
                      LIBRARY_OUTPUT_DIRECTORY ${PROJECT_BINARY_DIR}/test-driver)

# No run path, and lazy binding: each test chooses the NVML, and the test one lacks most functions.
add_executable(nvml_scenarios scenarios.c)
target_link_libraries(nvml_scenarios PRIVATE outboard_nvml nvml_headers Threads::Threads)
target_link_options(nvml_scenarios PRIVATE LINKER:-z,lazy)
set_target_properties(nvml_scenarios PROPERTIES SKIP_BUILD_RPATH ON)

add_executable(nvml_random_questions random_questions.c)
target_link_libraries(nvml_random_questions PRIVATE outboard_nvml ob_nvml_functions ${CMAKE_DL_LIBS})
set_target_properties(nvml_random_questions PROPERTIES SKIP_BUILD_RPATH ON)

add_executable(nvml_bad_requests bad_requests.c)
target_link_libraries(nvml_bad_requests PRIVATE ob_nvml_functions)
