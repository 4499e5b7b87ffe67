/* Calls and the GPU's work, in CUPTI's terms. */
#pragma once

#include "client/cupti/buffers.h"
#include "client/cupti/timestamps.h"
#include "client/profile/observer.h"

/* The number of the runtime's function that does the same; zero if there is none. */
CUpti_CallbackId ob_cupti_runtime_id(ob_op op);

/* The worker's driver has numbers of its own, which only CUPTI there would tell. */
uint32_t ob_cupti_graph_id(const void *graph_or_executable);

/* What a call's work is to the program. To the worker each copy is asynchronous, and host memory is pinned. */
typedef struct ob_cupti_terms {
    uint8_t host_memory; /* a CUpti_ActivityMemoryKind */
    bool is_async;
    uint32_t graph; /* zero for none */
} ob_cupti_terms;

ob_cupti_terms ob_cupti_terms_of(const ob_traced_call *call);

/* Its `kind` is the usual one for such work. */
ob_cupti_record ob_cupti_record_of(const ob_work *work, ob_cupti_terms terms, const ob_cupti_clock *clock);
