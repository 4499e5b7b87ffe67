/* Streams of any session, and order between them. */
#pragma once

#include "client/several/route.h"

/* A stream with its context, since a default stream's handle means another in each. */
typedef struct ob_queue {
    CUcontext context;
    CUstream stream;
} ob_queue;

/* Our own memory lies just below a window's host zone: no worker has anything there. */
#define OB_STAGING_OFFSET (OB_HOST_ZONE - (UINT64_C(2) << 30))
#define OB_FLAGS_OFFSET (OB_HOST_ZONE - (UINT64_C(1) << 30))

/* Evaluates `call` with the queue's context current. */
#define OB_IN_QUEUE(queue, call)                                                                                       \
    __extension__({                                                                                                    \
        CUresult entered_ = cuCtxPushCurrent_v2((queue).context);                                                      \
        entered_ == CUDA_SUCCESS ? ob_queue_leave(call) : entered_;                                                    \
    })

static inline CUresult ob_queue_leave(CUresult result)
{
    cuCtxPopCurrent_v2(NULL);
    return result;
}

/* For a stream of the program's that is about to be ordered with another server's. One in a capture is refused. */
CUresult ob_queue_of(CUstream stream, ob_queue *queue);

/* A new event, recorded in `queue`. */
CUresult ob_queue_mark(ob_queue queue, CUevent *event);

/* Makes future work in `later` wait for all that `earlier` holds now. The caller does not wait. */
CUresult ob_queue_order(ob_queue later, ob_queue earlier);

/* cuStreamWaitEvent, for a stream and an event of two servers. */
CUresult ob_wait_across(CUstream stream, CUevent event, unsigned flags);

/* Work that the program queues in one server's stream, and that another must do, takes a *detour* through `side`. */
typedef struct ob_detour {
    ob_queue main, side;
} ob_detour;

CUresult ob_detour_begin(ob_detour *detour, CUstream stream, CUdeviceptr address);
CUresult ob_detour_begin_on(ob_detour *detour, ob_queue main, ob_session *session, CUdeviceptr address);

/* `result` is that of queueing the work. */
CUresult ob_detour_end(const ob_detour *detour, CUresult result);
