# ob_json is json-c, as <json-c/json.h>. Static, so that the programs run where it is not installed.
find_path(JSON_C_INCLUDE_DIR json-c/json.h REQUIRED)
find_library(JSON_C_LIBRARY NAMES libjson-c.a json-c REQUIRED)
add_library(ob_json INTERFACE)
target_include_directories(ob_json SYSTEM INTERFACE ${JSON_C_INCLUDE_DIR})
target_link_libraries(ob_json INTERFACE ${JSON_C_LIBRARY})
# src/store/safetensors_json.c has the wrappers, and says why.
target_link_options(ob_json INTERFACE LINKER:--wrap=json_object_object_add LINKER:--wrap=printbuf_memappend)
