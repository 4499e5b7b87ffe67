outboard_layer(ob_link link ob_base OpenSSL::SSL)
