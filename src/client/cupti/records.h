/* Calls and the GPU's work, in CUPTI's terms. */
#pragma once

#include "client/cupti/buffers.h"
#include "client/cupti/timestamps.h"
#include "client/profile/observer.h"

/* The number of the runtime's function that does the same; zero if there is none. */
CUpti_CallbackId ob_cupti_runtime_id(ob_op op);

/* What a copy's end on the host is to the program. To the worker it is always pinned. */
CUpti_ActivityMemoryKind ob_cupti_host_memory_of(const ob_traced_call *call);

/* Its `kind` is the usual one for such work. */
ob_cupti_record ob_cupti_record_of(const ob_work *work, CUpti_ActivityMemoryKind host, const ob_cupti_clock *clock);
