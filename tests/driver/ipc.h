/* The state of an interprocess event, in memory that the processes share. */
#pragma once

#include "stream.h"

typedef struct td_shared_event td_shared_event;

td_shared_event *td_shared_event_create(void);
void td_shared_event_release(td_shared_event *event); /* may be null */
void td_shared_event_export(const td_shared_event *event, CUipcEventHandle *handle);
CUresult td_shared_event_import(const CUipcEventHandle *handle, td_shared_event **event);
CUresult td_shared_event_record(td_shared_event *event, CUstream stream);
bool td_shared_event_is_done(const td_shared_event *event);
CUresult td_shared_event_wait(td_shared_event *event, CUstream stream); /* the caller waits if `stream` is null */
