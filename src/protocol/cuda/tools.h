/* Commands for the driver's log, notifications and core dump settings. */
#pragma once

#include "protocol/cuda/types.h"

enum {
    OB_MAX_LOG_DUMP = 65536, /* the driver keeps 25,600 bytes */
    OB_MAX_CORE_DUMP_VALUE = 1024,
    OB_MAX_CALLBACK_BODY = 4096,
};

/* Has the worker send an OB_NOTICE_CALLBACK to `listener` for each log message, or else each notification of `device`.
 */
CUresult obListen(ob_handle listener, int to_log, CUdevice device);
CUresult obStopListening(ob_handle listener, int to_log, CUdevice device);

CUresult obLogsDump(CUlogIterator *iterator, char *text, size_t *size, unsigned flags);

/* Gets or sets, for the current context or globally. */
CUresult obCoreDumpAttribute(int set, int global, CUcoredumpSettings attribute, void *value, size_t *size);

/* Of the worker, which holds the client's GPU state. */
CUresult obProcessState(CUprocessState *state);

/* A core dump is a file on the server, and its trigger a pipe there; a client may ask for neither. */
static inline bool ob_flags_ask_for_core_dump(unsigned context_flags)
{
    return context_flags & (CU_CTX_COREDUMP_ENABLE | CU_CTX_USER_COREDUMP_ENABLE);
}

static inline bool ob_setting_asks_for_core_dump(CUcoredumpSettings attribute, const uint8_t *value)
{
    if (value == NULL || attribute == CU_COREDUMP_TRIGGER_HOST || attribute == CU_COREDUMP_LIGHTWEIGHT ||
        attribute == CU_COREDUMP_GENERATION_FLAGS)
        return false;
    bool is_switch = attribute == CU_COREDUMP_ENABLE_ON_EXCEPTION || attribute == CU_COREDUMP_ENABLE_USER_TRIGGER;
    return !is_switch || *value != 0;
}
