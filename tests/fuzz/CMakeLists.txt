# fuzzer(NAME [SOURCES ...] [LIBRARIES ...]) builds NAME.c, and wraps each function that a source names in WRAP().
# Other builds only list the sources, for clang-tidy.
function(fuzzer name)
  cmake_parse_arguments(its "" "" "SOURCES;LIBRARIES" ${ARGN})
  add_executable(fuzz_${name} EXCLUDE_FROM_ALL ${name}.c ${its_SOURCES})
  target_link_libraries(fuzz_${name} PRIVATE ${its_LIBRARIES} fuzz_support)
  foreach(source ${name}.c ${its_SOURCES})
    if(EXISTS ${CMAKE_CURRENT_SOURCE_DIR}/${source})
      set_property(DIRECTORY APPEND PROPERTY CMAKE_CONFIGURE_DEPENDS ${source})
      file(STRINGS ${source} wrapped REGEX "^WRAP")
      string(REGEX REPLACE "WRAP\\(([a-z_]+)\\)\\\;" "LINKER:--wrap=\\1" options "${wrapped}")
      target_link_options(fuzz_${name} PRIVATE ${options})
    endif()
  endforeach()
  add_dependencies(fuzzers fuzz_${name})
endfunction()

# product_part(NAME SOURCES ... LIBRARIES ...) is a library of sources that the product links only into a whole.
function(product_part name)
  cmake_parse_arguments(its "" "" "SOURCES;LIBRARIES" ${ARGN})
  add_library(${name} STATIC EXCLUDE_FROM_ALL ${its_SOURCES})
  target_link_libraries(${name} PRIVATE ${its_LIBRARIES})
  set_target_properties(${name} PROPERTIES EXPORT_COMPILE_COMMANDS OFF) # or clang-tidy reads each file twice
endfunction()

add_custom_target(fuzzers)
add_compile_options(-Wno-missing-field-initializers -Wno-missing-braces)
add_link_options(-fsanitize=fuzzer LINKER:--wrap=__ubsan_handle_pointer_overflow)
add_library(fuzz_support OBJECT EXCLUDE_FROM_ALL fuzz.c)
target_link_libraries(fuzz_support PUBLIC ob_link)

set(cli ${PROJECT_SOURCE_DIR}/src/cli)
product_part(fuzz_cli SOURCES ${cli}/options/nearest.c ${cli}/keys/key_list.c
             ${cli}/keys/key_list_text.c ${cli}/keys/key_terms.c ${cli}/via/words.c ${cli}/store/store_npy.c
             LIBRARIES ob_supervisor)

fuzzer(settings LIBRARIES fuzz_cli ob_supervisor)
fuzzer(tensor_files LIBRARIES fuzz_cli ob_store)
fuzzer(content LIBRARIES ob_worker)
fuzzer(handshake LIBRARIES ob_supervisor)
fuzzer(frames)
fuzzer(store SOURCES stub_link.c LIBRARIES ob_store)

file(GLOB nvml_client CONFIGURE_DEPENDS ${PROJECT_SOURCE_DIR}/src/client/nvml/*.c)
product_part(fuzz_nvml_client SOURCES ${nvml_client} LIBRARIES ob_nvml_functions ob_place)
fuzzer(nvml SOURCES stub_link.c LIBRARIES fuzz_nvml_client ob_nvml_worker)

file(GLOB api CONFIGURE_DEPENDS ${PROJECT_SOURCE_DIR}/api/cuda/*.api ${PROJECT_SOURCE_DIR}/api/generator/*.py
     ${PROJECT_SOURCE_DIR}/src/protocol/cuda/*.h)
add_custom_command(
  OUTPUT encoders.c DEPENDS encoders.py ${api} COMMENT "Generating the fuzzer's encoders"
  COMMAND ${CMAKE_COMMAND} -E env PYTHONPATH=${PROJECT_SOURCE_DIR}/api ${Python3_EXECUTABLE} -B
          ${CMAKE_CURRENT_SOURCE_DIR}/encoders.py ${CMAKE_C_COMPILER} ${OUTBOARD_CUDA_INCLUDE} encoders.c
  COMMAND ${CMAKE_COMMAND} -E touch encoders.c)
set(client_side command_words.c command_examples.c ${CMAKE_CURRENT_BINARY_DIR}/encoders.c)
set_source_files_properties(${client_side} PROPERTIES COMPILE_OPTIONS "-fno-sanitize=all;-Wno-unused-variable")
fuzzer(commands SOURCES ${client_side} isolate.c stub_link.c LIBRARIES ob_worker)
target_include_directories(fuzz_commands PRIVATE .)

get_target_property(shim cuda_shim SOURCES)
get_target_property(shims_libraries cuda_shim LINK_LIBRARIES)
product_part(fuzz_shim SOURCES ${shim} LIBRARIES ${shims_libraries})
fuzzer(replies SOURCES scenes.c isolate.c stub_link.c LIBRARIES fuzz_shim cuda_headers)
target_include_directories(fuzz_replies PRIVATE ${PROJECT_BINARY_DIR})
