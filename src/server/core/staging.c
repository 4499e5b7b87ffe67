#include "server/core/staging.h"

#include <pthread.h>
#include <stdlib.h>
#include <sys/mman.h>

#include "base/clock.h"
#include "base/doorbell.h"
#include "protocol/messages.h"
#include "server/core/call.h"
#include "server/core/driver.h"
#include "server/core/outbox.h"

enum { ALIGNMENT = 64, SLAB_SIZE = (8 << 20) + (64 << 10) };

/* Past this much, a lease first waits for an earlier one to end. It does not wait for ever, because the streams that
 * hold the others may be waiting for a later command. */
#define COMFORTABLE_TOTAL ((size_t)256 << 20)
#define PATIENCE (100 * OB_MILLISECOND)

/* Uploads land in slabs that we map ourselves, so that none goes away with its context while a lane writes to it. */
enum { LANDING_SLABS_A_CONTEXT = 16, LANDING_SLABS = 128 };

/* Filled from front to back, and used again once every lease in it has ended. */
typedef struct ob_slab {
    struct ob_slab *next;
    ob_handle context;
    uint8_t *bytes;
    size_t size, used, leases, keepers;
    bool is_pinned, is_refused; /* of a landing slab */
} ob_slab;

typedef struct request {
    ob_handle context;
    size_t size;
    ob_lease *lease;
} request;

static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;
static ob_slab *slabs, *landing_slabs;
static _Atomic size_t total_size;
static ob_doorbell slab_emptied;

static size_t lease_size(size_t size)
{
    return ALIGNMENT + ob_align_up(size, ALIGNMENT);
}

static ob_lease lease_at(ob_slab *slab, uint8_t *start)
{
    return (ob_lease){slab, (_Atomic uint32_t *)start, start + ALIGNMENT};
}

static ob_lease carve(ob_slab *slab, size_t size)
{
    ob_lease lease = lease_at(slab, slab->bytes + slab->used);
    atomic_store(lease.word, 0);
    slab->used += size;
    slab->leases++;
    return lease;
}

static bool try_lease(void *argument)
{
    const request *wanted = argument;
    pthread_mutex_lock(&lock);
    ob_slab *slab = slabs;
    while (slab != NULL && (slab->context != wanted->context || slab->size - slab->used < wanted->size))
        slab = slab->next;
    if (slab != NULL)
        *wanted->lease = carve(slab, wanted->size);
    pthread_mutex_unlock(&lock);
    return slab != NULL;
}

static bool try_lease_harder(void *argument)
{
    ob_outbox_end_acknowledged_leases();
    return try_lease(argument);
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
    request wanted = {ob_call_current()->context, lease_size(size), lease};
    while (!try_lease(&wanted) && !try_lease_harder(&wanted)) {
        if (total_size >= COMFORTABLE_TOTAL && ob_doorbell_sleep(&slab_emptied, try_lease_harder, &wanted, PATIENCE))
            break;
        CUresult result = add_slab(wanted.context, ob_max(wanted.size, SLAB_SIZE));
        /* What the link has borrowed comes back, whatever the streams wait for. */
        bool can_wait = result == CUDA_ERROR_OUT_OF_MEMORY && total_size >= COMFORTABLE_TOTAL && ob_outbox_has_loans();
        if (result != CUDA_SUCCESS && !can_wait)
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
        ob_doorbell_ring(&slab_emptied);
}

void ob_staging_keep(const ob_lease *lease)
{
    pthread_mutex_lock(&lock);
    lease->slab->keepers++;
    lease->slab->leases++;
    pthread_mutex_unlock(&lock);
}

void ob_staging_let_go(const ob_lease *lease)
{
    pthread_mutex_lock(&lock);
    lease->slab->keepers--;
    if (--lease->slab->leases == 0)
        lease->slab->used = 0;
    pthread_mutex_unlock(&lock);
    ob_doorbell_ring(&slab_emptied);
}

/* The caller holds the lock. */
static ob_slab *find_landing_slab(ob_handle context, size_t size)
{
    size_t own = 0, all = 0;
    ob_slab **at = &landing_slabs;
    for (ob_slab *slab; (slab = *at) != NULL; at = &slab->next, all++) {
        if (slab->leases == 0 && !slab->is_pinned)
            slab->context = context;
        if (slab->context == context && slab->size - slab->used >= size)
            return slab;
        own += slab->context == context;
    }
    ob_slab *added = own < LANDING_SLABS_A_CONTEXT && all < LANDING_SLABS ? malloc(sizeof *added) : NULL;
    void *bytes =
        added != NULL ? mmap(NULL, SLAB_SIZE, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0) : MAP_FAILED;
    if (bytes == MAP_FAILED) {
        free(added);
        return NULL;
    }
    madvise(bytes, SLAB_SIZE, MADV_HUGEPAGE);
    *added = (ob_slab){.context = context, .bytes = bytes, .size = SLAB_SIZE};
    return *at = added;
}

void *ob_staging_land(ob_handle context, size_t size)
{
    pthread_mutex_lock(&lock);
    ob_slab *slab = size <= SLAB_SIZE - ALIGNMENT ? find_landing_slab(context, lease_size(size)) : NULL;
    void *bytes = slab != NULL ? carve(slab, lease_size(size)).bytes : NULL;
    pthread_mutex_unlock(&lock);
    return bytes;
}

ob_lease ob_staging_landed(void *bytes)
{
    pthread_mutex_lock(&lock);
    ob_slab *slab = landing_slabs;
    while ((uintptr_t)bytes - (uintptr_t)slab->bytes >= slab->size)
        slab = slab->next;
    pthread_mutex_unlock(&lock);
    return lease_at(slab, (uint8_t *)bytes - ALIGNMENT);
}

bool ob_staging_pin(const ob_lease *lease)
{
    ob_slab *slab = lease->slab;
    pthread_mutex_lock(&lock);
    bool is_usable = slab->context == ob_call_current()->context && !slab->is_refused, is_pinned = slab->is_pinned;
    pthread_mutex_unlock(&lock);
    if (!is_usable || is_pinned)
        return is_usable;
    CUstreamCaptureMode mode = ob_driver_relax_mode();
    is_pinned =
        ob_driver.cuMemHostRegister_v2(slab->bytes, slab->size,
                                       CU_MEMHOSTREGISTER_PORTABLE | CU_MEMHOSTREGISTER_DEVICEMAP) == CUDA_SUCCESS;
    ob_driver_restore_mode(mode);
    pthread_mutex_lock(&lock);
    slab->is_pinned = is_pinned;
    slab->is_refused = !is_pinned;
    pthread_mutex_unlock(&lock);
    return is_pinned;
}

/* Landing slabs are never removed, so the list can be walked across a call of the driver. */
static void unpin_landing_slabs(ob_handle context)
{
    pthread_mutex_lock(&lock);
    for (ob_slab *slab = landing_slabs; slab != NULL; slab = slab->next) {
        if (slab->context != context || !slab->is_pinned)
            continue;
        pthread_mutex_unlock(&lock);
        CUstreamCaptureMode mode = ob_driver_relax_mode();
        ob_driver.cuMemHostUnregister(slab->bytes);
        ob_driver_restore_mode(mode);
        pthread_mutex_lock(&lock);
        slab->is_pinned = false;
    }
    pthread_mutex_unlock(&lock);
}

static bool has_no_keepers(void *context)
{
    pthread_mutex_lock(&lock);
    const ob_slab *slab = slabs;
    while (slab != NULL && (slab->context != *(const ob_handle *)context || slab->keepers == 0))
        slab = slab->next;
    pthread_mutex_unlock(&lock);
    return slab == NULL;
}

void ob_staging_forget(ob_handle context)
{
    ob_doorbell_sleep(&slab_emptied, has_no_keepers, &context, -1);
    ob_outbox_end_all_leases();
    unpin_landing_slabs(context);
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
