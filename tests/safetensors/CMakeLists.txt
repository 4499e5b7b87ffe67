add_executable(test_safetensors test_safetensors.c)
target_link_libraries(test_safetensors PRIVATE ob_store cmocka)
add_test(NAME safetensors COMMAND test_safetensors)
