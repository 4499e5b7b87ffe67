add_executable(cli_member member.c)
target_link_libraries(cli_member PRIVATE ob_job)

add_library(cli_stuck_driver SHARED stuck_driver.c)

add_library(cli_curious_driver SHARED curious_driver.c)
target_link_libraries(cli_curious_driver PRIVATE test_driver)
target_link_options(cli_curious_driver PRIVATE LINKER:--no-as-needed)

# NVML is looked for beside the driver, so the two have a folder of their own. Each needs a name other than that of the
# library which it stands in front of.
foreach(part driver nvml)
  add_library(cli_crowded_${part} MODULE crowded_driver.c)
  target_link_libraries(cli_crowded_${part} PRIVATE test_${part} cuda_headers nvml_headers ${CMAKE_DL_LIBS})
  target_link_options(cli_crowded_${part} PRIVATE LINKER:--no-as-needed)
  set_target_properties(cli_crowded_${part} PROPERTIES LIBRARY_OUTPUT_DIRECTORY crowded)
endforeach()
target_compile_definitions(cli_crowded_nvml PRIVATE IS_NVML)
set_target_properties(cli_crowded_nvml PROPERTIES OUTPUT_NAME nvidia-ml SUFFIX .so.1)

add_library(cli_late_clock MODULE late_clock.c)
target_link_libraries(cli_late_clock PRIVATE ${CMAKE_DL_LIBS})
