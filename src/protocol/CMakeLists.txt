outboard_layer(ob_protocol protocol ob_memwatch ob_base)
