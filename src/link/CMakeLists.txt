outboard_layer(ob_link "link;link/tcp;link/unix;link/rdma" ob_base ob_memwatch)
target_link_libraries(ob_link PRIVATE ob_boringssl)
