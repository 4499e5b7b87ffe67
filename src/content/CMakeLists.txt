# Static, like OpenSSL: the program may carry another zstd.
find_library(ZSTD_LIBRARY libzstd.a REQUIRED)
outboard_layer(ob_content content ob_link ob_base ${ZSTD_LIBRARY})
set_source_files_properties(codec.c palette.c PROPERTIES COMPILE_OPTIONS -O3) # vectorizes their loops
