outboard_layer(ob_link link ob_base ob_memwatch)
target_link_libraries(ob_link PRIVATE ob_boringssl)
