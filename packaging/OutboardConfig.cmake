# find_package(Outboard) gives Outboard::outboard (link.h, store.h) and Outboard::memory (memory_events.h).
if(TARGET Outboard::outboard)
  return()
endif()
get_filename_component(_outboard_prefix "${CMAKE_CURRENT_LIST_DIR}" REALPATH)
get_filename_component(_outboard_prefix "${_outboard_prefix}/../../.." ABSOLUTE)
add_library(Outboard::outboard SHARED IMPORTED)
add_library(Outboard::memory SHARED IMPORTED)
set_target_properties(Outboard::outboard PROPERTIES IMPORTED_LOCATION "${_outboard_prefix}/lib/liboutboard.so.1")
set_target_properties(Outboard::memory PROPERTIES IMPORTED_LOCATION "${_outboard_prefix}/lib/liboutboard_memory.so.1")
set_target_properties(Outboard::outboard Outboard::memory PROPERTIES
                      INTERFACE_INCLUDE_DIRECTORIES "${_outboard_prefix}/include")
unset(_outboard_prefix)
