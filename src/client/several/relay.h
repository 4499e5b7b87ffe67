/* Copies from one server's device memory to another's. The bytes come down to this process and go up again. */
#pragma once

#include "client/several/order.h"
#include "protocol/cuda/box.h"

/* The server that has this end in device memory or an array. */
static inline ob_session *ob_session_holding(const ob_box_end *end)
{
    return end->type == CU_MEMORYTYPE_ARRAY ? ob_session_of(end->array) : ob_window_holder(ob_box_base(end));
}

/* Queues the copy in the order of `queue`, which may be on a third server. Blocks only while a GiB is under way. */
CUresult ob_relay(ob_box box, ob_queue queue);
