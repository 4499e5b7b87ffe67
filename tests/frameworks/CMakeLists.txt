outboard_runtime_program(endings ${CMAKE_CURRENT_SOURCE_DIR}/endings.cu)
