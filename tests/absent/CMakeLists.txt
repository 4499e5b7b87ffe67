add_library(test_cufile SHARED cufile.c)
set_target_properties(test_cufile PROPERTIES OUTPUT_NAME cufile SOVERSION 0)
