/* The driver's log, core dump settings and process state. */
#pragma once

#include "generated/calls.h"

/* Says once why not. */
CUresult ob_core_dump_refuse(void);
