outboard_layer(ob_protocol protocol ob_content ob_link)
