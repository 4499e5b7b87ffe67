#include "client/several/side_streams.h"

#include <pthread.h>

#include "base/table.h"
#include "client/model/ranges.h"

enum { MOST_KEPT = 64 };

typedef struct kept {
    uint64_t key;
    CUstream stream;
} kept;

/* The idle ones. Nothing tells when the program's stream goes, so the oldest makes room. */
static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;
static kept idle[MOST_KEPT];
static size_t oldest;

static uint64_t key_of(ob_queue main, CUcontext side)
{
    uint64_t facts[] = {ob_handle_of(main.context), ob_handle_of(main.stream), ob_handle_of(side),
                        main.stream == CU_STREAM_PER_THREAD ? (uint64_t)pthread_self() : 0};
    return ob_hash(0, facts, sizeof facts);
}

static CUstream take_idle(uint64_t key)
{
    CUstream found = NULL;
    pthread_mutex_lock(&lock);
    for (size_t i = 0; found == NULL && i < MOST_KEPT; i++) {
        if (idle[i].key == key) {
            found = idle[i].stream;
            idle[i] = (kept){0};
        }
    }
    pthread_mutex_unlock(&lock);
    return found;
}

CUresult ob_side_stream_take(ob_queue main, ob_session *session, CUdeviceptr address, ob_queue *side)
{
    ob_lock();
    const ob_range *range = ob_range_at(address);
    const ob_context *context = range != NULL && range->context != NULL ? range->context : ob_context_on(session);
    ob_unlock();
    if (ob_session_has_ended(session) || context == NULL)
        return ob_session_has_ended(session) ? session->ended : CUDA_ERROR_INVALID_VALUE;
    unsigned flags;
    side->context = ob_pointer_to(context->node.id);
    side->stream = take_idle(key_of(main, side->context));
    if (side->stream != NULL && cuStreamGetFlags(side->stream, &flags) == CUDA_SUCCESS) /* else a reset took it */
        return CUDA_SUCCESS;
    return OB_IN_QUEUE(*side, cuStreamCreate(&side->stream, CU_STREAM_NON_BLOCKING));
}

void ob_side_stream_return(ob_queue main, ob_queue side)
{
    pthread_mutex_lock(&lock);
    size_t at = 0;
    while (at < MOST_KEPT && idle[at].key != 0)
        at++;
    if (at == MOST_KEPT)
        at = oldest++ % MOST_KEPT;
    CUstream displaced = idle[at].stream;
    idle[at] = (kept){key_of(main, side.context), side.stream};
    pthread_mutex_unlock(&lock);
    if (displaced != NULL)
        cuStreamDestroy_v2(displaced);
}
