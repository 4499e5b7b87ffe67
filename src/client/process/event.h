#pragma once

#include "client/session/thread.h"

/* As cuEventQuery, but leaves the failure of an earlier posted call for the program to hear. */
CUresult ob_event_peek(ob_thread *thread, CUevent handle);
