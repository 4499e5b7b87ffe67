file(GLOB_RECURSE sources CONFIGURE_DEPENDS *.c)
add_library(ob_store STATIC ${sources})
target_link_libraries(ob_store PUBLIC ob_library ob_job ob_json m ${CMAKE_DL_LIBS} PRIVATE OpenSSL::Crypto)

# No fused multiply-add, so that every machine rounds an update as NumPy does.
set_source_files_properties(service/arithmetic.c PROPERTIES COMPILE_OPTIONS "-O3;-fno-math-errno;-ffp-contract=off")

# include/outboard/store.h is part of liboutboard.
target_sources(outboard_link PRIVATE $<TARGET_OBJECTS:ob_store>)
target_link_libraries(outboard_link PRIVATE ob_job ob_json m ${CMAKE_DL_LIBS})
