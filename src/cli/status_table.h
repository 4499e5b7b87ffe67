/* A server's status, for people. */
#pragma once

#include <json-c/json.h>

void ob_status_print_table(const json_object *answer);
