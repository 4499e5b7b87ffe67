outboard_layer(ob_memwatch memwatch ob_base)
