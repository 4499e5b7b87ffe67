/* The programs that test_load.py measures. It gives them a count on stdin, and looks at them while they await the next.
 */
#pragma once

#include <unistd.h>

#include "contract/contract.h"

/* Zero once stdin has ended. */
static inline size_t next_count(void)
{
    char line[32] = "";
    dprintf(STDOUT_FILENO, any_failure() ? "failed\n" : "ready\n");
    return fgets(line, sizeof line, stdin) != NULL ? strtoull(line, NULL, 10) : 0;
}
