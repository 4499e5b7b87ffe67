outboard_layer(ob_place place ob_job ${CMAKE_DL_LIBS})
