/* Which operations a client and its worker agree on. The two may be of different releases: an operation keeps its
 * number in all of them, and its signature changes when the meaning of its bytes does. The caller holds the lock. */
#pragma once

#include "generated/calls.h"

/* All zeroes: they agree on everything. */
typedef struct ob_operations {
    bool differs[OB_OP_COUNT];
    bool was_named[OB_OP_COUNT]; /* on stderr, as a function that fails for that reason */
    uint32_t server_release;
} ob_operations;

/* Takes in what obHello returned. */
void ob_operations_compare(ob_operations *operations, const ob_signature_list *servers, const uint64_t *signatures);

/* For a call of `function` that needs `op`, which differs. Says so the first time, and which end to upgrade. Returns
 * CUDA_ERROR_NOT_SUPPORTED. */
CUresult ob_operations_refuse(ob_operations *operations, ob_op op, ob_op function, const char *server);
