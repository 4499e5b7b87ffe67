outboard_layer(ob_link "link;link/rdma;link/tcp;link/unix;link/core" ob_base ob_memwatch)
target_link_libraries(ob_link PRIVATE OpenSSL::SSL)
