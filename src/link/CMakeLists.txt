outboard_layer(ob_link link ob_base ob_memwatch OpenSSL::SSL)
