add_executable(cli_member member.c)
target_link_libraries(cli_member PRIVATE ob_protocol)

add_library(cli_stuck_driver SHARED stuck_driver.c)
