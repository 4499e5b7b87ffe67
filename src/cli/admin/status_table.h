/* A server's status, for people. */
#pragma once

#include <yyjson.h>

void ob_status_print_table(yyjson_val *answer);
