#pragma once

#include "fuzz.h"
#include "server/core/accounting.h"

/* Makes this process a worker whose key has a limit on memory, which also keeps inputs from taking the machine's. */
static inline void fuzz_join_accounting(void)
{
    int fd;
    ob_accounting *accounting = ob_accounting_create(&fd);
    CHECK(accounting != NULL && ob_accounting_join(fd, 0));
    accounting->account_count = 1;
    accounting->memory_limit = UINT64_C(2) << 30;
}
