outboard_layer(ob_mirror mirror ob_memwatch ob_content)
