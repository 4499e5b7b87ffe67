#include "server/staging.h"

#include <pthread.h>
#include <stdlib.h>

#include "base/bell.h"
#include "base/clock.h"
#include "protocol/messages.h"
#include "server/call.h"
#include "server/driver.h"

enum { ALIGNMENT = 64, SLAB_SIZE = (8 << 20) + (64 << 10) };

/* Past this much, a lease first waits for an earlier one to end. It does not wait for ever, because the streams that
 * hold the others may be waiting for a later command. */
#define COMFORTABLE_TOTAL ((size_t)256 << 20)
#define PATIENCE (100 * OB_MILLISECOND)

/* Filled from front to back, and used again once every lease in it has ended. */
typedef struct ob_slab {
    struct ob_slab *next;
    ob_handle context;
    uint8_t *bytes;
    size_t size, used, leases;
} ob_slab;

typedef struct request {
    ob_handle context;
    size_t size;
    ob_lease *lease;
} request;

static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;
static ob_slab *slabs;
static _Atomic size_t total_size;
static ob_bell slab_emptied;

static bool try_lease(void *argument)
{
    const request *wanted = argument;
    pthread_mutex_lock(&lock);
    ob_slab *slab = slabs;
    while (slab != NULL && (slab->context != wanted->context || slab->size - slab->used < wanted->size))
        slab = slab->next;
    if (slab != NULL) {
        uint8_t *start = slab->bytes + slab->used;
        *wanted->lease = (ob_lease){slab, (_Atomic uint32_t *)start, start + ALIGNMENT};
        atomic_store(wanted->lease->word, 0);
        slab->used += wanted->size;
        slab->leases++;
    }
    pthread_mutex_unlock(&lock);
    return slab != NULL;
}

static CUresult add_slab(ob_handle context, size_t size)
{
    ob_slab *slab = malloc(sizeof *slab);
    if (slab == NULL)
        return CUDA_ERROR_OUT_OF_MEMORY;
    void *bytes;
    CUstreamCaptureMode mode = ob_driver_relax_mode();
    CUresult result = ob_driver.cuMemHostAlloc(&bytes, size, CU_MEMHOSTALLOC_PORTABLE | CU_MEMHOSTALLOC_DEVICEMAP);
    ob_driver_restore_mode(mode);
    if (result != CUDA_SUCCESS) {
        free(slab);
        return result;
    }
    pthread_mutex_lock(&lock);
    *slab = (ob_slab){.next = slabs, .context = context, .bytes = bytes, .size = size};
    slabs = slab;
    total_size += size;
    pthread_mutex_unlock(&lock);
    return CUDA_SUCCESS;
}

CUresult ob_staging_lease(size_t size, ob_lease *lease)
{
    if (size > OB_MAX_MESSAGE_BODY)
        return CUDA_ERROR_INVALID_VALUE;
    request wanted = {ob_call_current()->context, ALIGNMENT + ob_align_up(size, ALIGNMENT), lease};
    while (!try_lease(&wanted)) {
        if (total_size >= COMFORTABLE_TOTAL && ob_bell_sleep(&slab_emptied, try_lease, &wanted, PATIENCE))
            break;
        CUresult result = add_slab(wanted.context, ob_max(wanted.size, SLAB_SIZE));
        if (result != CUDA_SUCCESS)
            return result;
    }
    return CUDA_SUCCESS;
}

void ob_staging_end_lease(const ob_lease *lease)
{
    pthread_mutex_lock(&lock);
    bool emptied = --lease->slab->leases == 0;
    if (emptied)
        lease->slab->used = 0;
    pthread_mutex_unlock(&lock);
    if (emptied)
        ob_bell_ring(&slab_emptied);
}

void ob_staging_forget(ob_handle context)
{
    pthread_mutex_lock(&lock);
    for (ob_slab **at = &slabs; *at != NULL;) {
        ob_slab *slab = *at;
        if (slab->context != context) {
            at = &slab->next;
            continue;
        }
        *at = slab->next;
        total_size -= slab->size;
        free(slab);
    }
    pthread_mutex_unlock(&lock);
}
