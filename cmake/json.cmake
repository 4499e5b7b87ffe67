# ob_json is yyjson, as <yyjson.h>: one source file, which scripts/setup has fetched.
outboard_needs(yyjson-0.10.0/yyjson.c build)
set(yyjson ${OUTBOARD_DEPS}/yyjson-0.10.0)
add_library(ob_json STATIC ${yyjson}/yyjson.c)
target_include_directories(ob_json SYSTEM PUBLIC ${yyjson})
# Its own switches: export nothing, and leave out the parts that we do not call.
target_compile_definitions(ob_json PUBLIC yyjson_api= YYJSON_DISABLE_UTILS=1)
target_compile_options(ob_json PRIVATE -w $<$<BOOL:${OUTBOARD_SANITIZE}>:-O0>)
