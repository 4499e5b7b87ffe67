/* Outboard's own CUPTI, the library through which profilers watch CUDA. A program reaches these functions through
 * src/client/preload, which exports their names. None is called with the client's lock. */
#pragma once

#include <cupti_activity.h>
#include <cupti_version.h>

#include "client/profile/observer.h"

/* For the table in preload/table.h. */
void *ob_cupti_find(const char *name);
CUptiResult ob_cupti_refuse(const char *what);

/* Call after a change in what is enabled. */
void ob_cupti_update_watching(void);

/* ---- callbacks.c ---- */

bool ob_cupti_wants_callbacks(void);
void ob_cupti_call_back(ob_traced_call *call, CUpti_ApiCallbackSite site);
void ob_cupti_unsubscribe(void);

/* ---- activity.c ---- */

bool ob_cupti_wants_calls(void);
void ob_cupti_begin_activity(ob_traced_call *call);
void ob_cupti_end_activity(const ob_traced_call *call);
void ob_cupti_take_work(const ob_work *work);
void ob_cupti_disable_all(void);

/* ---- What is supported: `ob_NAME` has the prototype of `NAME`. ---- */
#define OB_CUPTI_FUNCTIONS(EACH)                                                                                       \
    EACH(cuptiActivityDisable)                                                                                         \
    EACH(cuptiActivityEnable)                                                                                          \
    EACH(cuptiActivityEnableDriverApi)                                                                                 \
    EACH(cuptiActivityEnableRuntimeApi)                                                                                \
    EACH(cuptiActivityFlushAll)                                                                                        \
    EACH(cuptiActivityGetNextRecord)                                                                                   \
    EACH(cuptiActivityGetNumDroppedRecords)                                                                            \
    EACH(cuptiActivityPopExternalCorrelationId)                                                                        \
    EACH(cuptiActivityPushExternalCorrelationId)                                                                       \
    EACH(cuptiActivityRegisterCallbacks)                                                                               \
    EACH(cuptiActivityRegisterTimestampCallback)                                                                       \
    EACH(cuptiActivitySetAttribute)                                                                                    \
    EACH(cuptiEnableCallback)                                                                                          \
    EACH(cuptiEnableDomain)                                                                                            \
    EACH(cuptiFinalize)                                                                                                \
    EACH(cuptiGetContextId)                                                                                            \
    EACH(cuptiGetDeviceId)                                                                                             \
    EACH(cuptiGetGraphExecId)                                                                                          \
    EACH(cuptiGetGraphId)                                                                                              \
    EACH(cuptiGetResultString)                                                                                         \
    EACH(cuptiGetStreamId)                                                                                             \
    EACH(cuptiGetStreamIdEx)                                                                                           \
    EACH(cuptiGetTimestamp)                                                                                            \
    EACH(cuptiGetVersion)                                                                                              \
    EACH(cuptiSetThreadIdType)                                                                                         \
    EACH(cuptiSubscribe)                                                                                               \
    EACH(cuptiUnsubscribe)

#define OB_DECLARE(name) __typeof__(name) ob_##name;
OB_CUPTI_FUNCTIONS(OB_DECLARE)
#undef OB_DECLARE
