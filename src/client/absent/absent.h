/* Libraries that come with NVIDIA's driver and work only beside it. Each source here stands in for one, so that a
 * program which links or probes it still runs, and one which uses it is told why that fails. */
#pragma once

#include <stdatomic.h>

#include "base/compiler.h"
#include "base/log.h"

static inline void ob_absent_explain(const char *what, const char *cure)
{
    static atomic_flag said = ATOMIC_FLAG_INIT;
    if (!atomic_flag_test_and_set(&said))
        ob_log("%s is not supported on a remote GPU; %s", what, cure);
}

/* Defines a function that ignores its arguments, whatever they are. */
#define OB_ABSENT(name, result)                                                                                        \
    OB_EXPORT int name(void)                                                                                           \
    {                                                                                                                  \
        explain();                                                                                                     \
        return result;                                                                                                 \
    }
