/* Prints a server's status as tables, for people. */
#pragma once

#include <yyjson.h>

void ob_status_print_table(yyjson_val *answer);
