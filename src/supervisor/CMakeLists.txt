find_library(OUTBOARD_EVENT_CORE libevent_core.a REQUIRED)
find_library(OUTBOARD_EVENT_EXTRA libevent_extra.a REQUIRED)
set(folders supervisor supervisor/child supervisor/process supervisor/cache supervisor/keys)
outboard_layer(ob_supervisor "${folders}" ob_worker ob_store ob_job ob_json cuda_headers ${OUTBOARD_EVENT_EXTRA}
               ${OUTBOARD_EVENT_CORE} ${CMAKE_DL_LIBS})
