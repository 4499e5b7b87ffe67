file(GLOB sources CONFIGURE_DEPENDS *.cu)
foreach(source ${sources})
  get_filename_component(name ${source} NAME_WE)
  outboard_runtime_program(case_${name} ${source})
endforeach()

outboard_link_nvrtc(case_nvrtc_and_link)
