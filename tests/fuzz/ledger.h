#pragma once

#include "fuzz.h"
#include "server/core/ledger.h"

/* Makes this process a worker whose key has a limit on memory, which also keeps inputs from taking the machine's. */
static inline void fuzz_join_ledger(void)
{
    int fd;
    ob_ledger *ledger = ob_ledger_create(&fd);
    CHECK(ledger != NULL && ob_ledger_join(fd, 0));
    ledger->account_count = 1;
    ledger->memory_limit = UINT64_C(2) << 30;
}
