/* The calling thread's last failure, which `ob_last_error` gives. The store's public calls set it too. */
#pragma once

#include <outboard/link.h>

#include "base/compiler.h"

/* These return the result. */
ob_result ob_result_fail(ob_result result, const char *format, ...) OB_PRINTF(2, 3);
ob_result ob_result_exhausted(void);
ob_result ob_result_missing(const char *function);
