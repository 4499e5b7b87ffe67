outboard_layer(ob_protocol protocol ob_link)
