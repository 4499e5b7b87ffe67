outboard_runtime_program(example_saxpy ${CMAKE_CURRENT_SOURCE_DIR}/saxpy.cu)
