outboard_layer(ob_job job ob_protocol ob_link)
