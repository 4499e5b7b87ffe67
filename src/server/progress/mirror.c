#include "server/progress/mirror.h"

#include <pthread.h>
#include <sys/prctl.h>

#include "base/doorbell.h"
#include "base/thread.h"
#include "memwatch/mappings.h"
#include "mirror/diff.h"
#include "mirror/packed_diff.h"
#include "mirror/replica_poll.h"
#include "server/core/call.h"
#include "server/core/driver.h"
#include "server/core/handles.h"
#include "server/core/outbox.h"
#include "server/core/room.h"
#include "server/progress/page_fetch.h"

static pthread_once_t starting = PTHREAD_ONCE_INIT;
static _Atomic(ob_replica *) replica; /* null until there has been a mirror */

static _Atomic bool busy; /* as the client last said */
static ob_doorbell became_busy;
static _Atomic int64_t last_change;
static _Atomic uint64_t diffs_received;
static _Atomic bool is_opening; /* out of turn */

/* ---- Exchanging bytes. Nothing here calls the driver. ---- */

static ob_status queue_diff(void *unused, const void *diff, size_t size)
{
    (void)unused;
    ob_outbox_add((ob_notice){.type = OB_NOTICE_MIRROR, .size = size}, diff);
    return OB_OK;
}

static bool publish(ob_replica_urgency urgency)
{
    ob_status status = ob_replica_publish(replica, urgency);
    if (status == OB_NO_MEMORY)
        ob_outbox_give_up("the server is out of memory for the changes to host memory");
    return status == OB_OK;
}

void ob_mirror_collect(void)
{
    if (replica != NULL)
        publish(OB_REPLICA_NOW);
}

static bool is_busy(void *unused)
{
    (void)unused;
    return busy;
}

static void *poll_while_busy(void *unused)
{
    prctl(PR_SET_TIMERSLACK, (unsigned long)OB_MICROSECOND);
    for (int64_t took = 0;;) {
        ob_doorbell_sleep(&became_busy, is_busy, unused, -1);
        ob_replica_nap(last_change, took);
        int64_t started = ob_now();
        if (publish(OB_REPLICA_WHEN_SETTLED)) {
            ob_outbox_flush();
            last_change = ob_now();
        }
        took = ob_now() - started;
    }
    return NULL;
}

static void note_collision(void *unused, uintptr_t address, bool is_managed)
{
    static atomic_bool has_warned;
    (void)unused;
    if (is_managed)
        ob_outbox_give_up(OB_MANAGED_COLLISION, (uint64_t)address);
    if (!atomic_exchange(&has_warned, true))
        ob_room_tell_user(OB_MAPPED_COLLISION, (uint64_t)address);
}

static void take_diff(const ob_buffer *body, bool is_packed)
{
    static ob_buffer unpacked;
    unpacked.size = 0;
    const ob_buffer *diff = is_packed ? &unpacked : body;
    ob_status stored = is_packed ? ob_diff_unpack(body->bytes, body->size, &unpacked) : OB_OK;
    if (stored == OB_OK)
        stored = ob_replica_apply(replica, diff->bytes, diff->size);
    if (stored != OB_OK)
        ob_outbox_give_up(stored == OB_NO_MEMORY ? "the server is out of memory"
                                                 : "the client sent malformed changes to host memory");
}

uint64_t ob_mirror_diffs_received(void)
{
    return diffs_received;
}

static void open_out_of_turn(const ob_mirror_opening *opening);

static bool is_well_formed(uint32_t subject, size_t size)
{
    switch (subject) {
    case OB_MIRROR_DIFF:
    case OB_MIRROR_PACKED_DIFF:
        return replica != NULL && size > 0 && size <= OB_DIFF_MAX_BYTES;
    case OB_MIRROR_PAGES:
        return replica != NULL && size % sizeof(ob_page_request) == 0 && size <= OB_DIFF_MAX_BYTES;
    case OB_MIRROR_OPEN:
        return size == sizeof(ob_mirror_opening) && !is_opening;
    default:
        return (subject == OB_MIRROR_BUSY || subject == OB_MIRROR_IDLE) && size == 0;
    }
}

ob_status ob_mirror_receive(ob_link *link, uint32_t subject, size_t size)
{
    static ob_buffer body;
    last_change = ob_now();
    if (!is_well_formed(subject, size))
        ob_outbox_give_up("the client sent a malformed message about host memory");
    bool is_diff = subject == OB_MIRROR_DIFF || subject == OB_MIRROR_PACKED_DIFF;
    diffs_received += is_diff;
    body.size = 0;
    if (size > 0 && ob_buffer_extend(&body, size) == NULL)
        ob_outbox_give_up("the server is out of memory");
    ob_status status = size > 0 ? ob_link_read(link, body.bytes, size) : OB_OK;
    if (status != OB_OK)
        return status;
    if (is_diff) {
        take_diff(&body, subject == OB_MIRROR_PACKED_DIFF);
    } else if (subject == OB_MIRROR_PAGES) {
        for (size_t at = 0; at < size; at += sizeof(ob_page_request))
            ob_page_fetch_take(replica, (const ob_page_request *)(body.bytes + at));
    } else if (subject == OB_MIRROR_OPEN) {
        open_out_of_turn((const ob_mirror_opening *)body.bytes);
    } else {
        busy = subject == OB_MIRROR_BUSY;
        ob_doorbell_ring(&became_busy);
    }
    return OB_OK;
}

/* ---- Opening and closing ---- */

static void start(void)
{
    ob_replica *created = ob_replica_create(OB_REPLICA_DEVICE, NULL, queue_diff, NULL);
    if (created != NULL)
        ob_replica_observe(created, (ob_replica_observer){.note_collision = note_collision});
    replica = created;
    if (replica == NULL || !ob_thread_start("ob-mirror", poll_while_busy, NULL))
        ob_outbox_give_up("cannot start a thread; raise the server's limits on processes and memory");
}

CUresult ob_mirror_add(ob_mirror_span span)
{
    pthread_once(&starting, start);
    CUresult result = ob_mirror_pages_add(span);
    unsigned traits = (span.is_drivers ? OB_REPLICA_FOREIGN : OB_REPLICA_OWN) |
                      (span.flags & OB_MIRROR_MANAGED ? OB_REPLICA_MANAGED : 0) |
                      (span.flags & OB_MIRROR_PAGED ? OB_REPLICA_PAGED : 0);
    if (result != CUDA_SUCCESS || ob_replica_add(replica, span.id, span.start, span.size, traits) == OB_OK)
        return result;
    ob_mirror_pages_remove(span.id);
    return CUDA_ERROR_OUT_OF_MEMORY;
}

static void remove_mirror(uint32_t id)
{
    ob_replica_remove(replica, id);
    ob_mirror_pages_remove(id);
}

bool ob_mirror_could_fit(size_t size)
{
    return size / ob_page_size() < (size_t)sysconf(_SC_PHYS_PAGES) / 2;
}

static CUresult register_in_place(void *memory, size_t size, bool read_only)
{
    unsigned flags = CU_MEMHOSTREGISTER_PORTABLE | CU_MEMHOSTREGISTER_DEVICEMAP;
    CUresult result =
        ob_driver.cuMemHostRegister_v2(memory, size, flags | (read_only ? CU_MEMHOSTREGISTER_READ_ONLY : 0));
    if (result != CUDA_SUCCESS)
        return result;
    CUdeviceptr on_device;
    if (ob_driver.cuMemHostGetDevicePointer_v2(&on_device, memory, 0) == CUDA_SUCCESS &&
        on_device == ob_handle_of(memory))
        return CUDA_SUCCESS;
    ob_driver.cuMemHostUnregister(memory);
    return CUDA_ERROR_NOT_SUPPORTED;
}

CUresult ob_serve_obMirrorOpen(uint32_t id, uint64_t start, size_t size, unsigned flags)
{
    CUresult result = ob_mirror_could_fit(size) ? ob_mirror_add((ob_mirror_span){id, start, size, false, flags})
                                                : CUDA_ERROR_OUT_OF_MEMORY;
    if (result != CUDA_SUCCESS)
        return result;
    CUstreamCaptureMode mode = ob_driver_relax_mode();
    result = register_in_place(ob_pointer_to(start), size, flags & OB_MIRROR_READ_ONLY);
    ob_driver_restore_mode(mode);
    if (result != CUDA_SUCCESS)
        remove_mirror(id);
    return result;
}

static void *run_opening(void *argument)
{
    const ob_mirror_opening *opening = argument;
    void *context;
    CUresult result = ob_handles_import(OB_HANDLE_CUcontext, opening->context, &context) && context != NULL
                          ? ob_driver.cuCtxSetCurrent(context)
                          : CUDA_ERROR_INVALID_CONTEXT;
    if (result == CUDA_SUCCESS)
        result = ob_serve_obMirrorOpen(opening->id, opening->start, opening->size, opening->flags);
    is_opening = false;
    ob_outbox_send((ob_notice){.type = OB_NOTICE_MIRROR, .code = result, .subject = OB_MIRROR_OPEN}, NULL);
    return NULL;
}

/* On a thread of its own, because it calls the driver. */
static void open_out_of_turn(const ob_mirror_opening *opening)
{
    static ob_mirror_opening current;
    current = *opening;
    is_opening = true;
    if (!ob_thread_start("ob-mirror-open", run_opening, &current))
        ob_outbox_give_up("cannot start a thread; raise the server's limits on processes and memory");
}

/* Only a context that has faulted refuses to unregister, and that one runs no more kernels. */
static void unregister(uint32_t id)
{
    ob_mirror_span span;
    if (!ob_mirror_pages_find(id, &span) || span.is_drivers)
        return;
    CUstreamCaptureMode mode = ob_driver_relax_mode();
    ob_driver.cuMemHostUnregister(ob_pointer_to(span.start));
    ob_driver_restore_mode(mode);
}

CUresult ob_serve_obMirrorClose(const uint32_t *ids, size_t count)
{
    if (ids == NULL || replica == NULL)
        return CUDA_ERROR_INVALID_VALUE;
    for (size_t i = 0; i < count; i++)
        unregister(ids[i]);
    ob_mirror_collect();
    for (size_t i = 0; i < count; i++)
        remove_mirror(ids[i]);
    return CUDA_SUCCESS;
}

CUresult ob_serve_obMirrorDrop(uint32_t id)
{
    if (replica == NULL)
        return CUDA_ERROR_INVALID_VALUE;
    unregister(id);
    remove_mirror(id);
    return CUDA_SUCCESS;
}

/* ---- Moving ---- */

ob_replica *ob_mirror_replica(void)
{
    return replica;
}

bool ob_mirror_is_between_updates(void)
{
    return !is_opening && ob_page_fetch_is_idle() &&
           (replica == NULL || ob_replica_locate(replica, &(ob_replica_position){0}));
}

bool ob_mirror_describe_exchange(ob_mirror_exchange *exchange)
{
    *exchange = (ob_mirror_exchange){.diffs_received = diffs_received, .is_busy = busy};
    return replica != NULL && ob_replica_locate(replica, &exchange->position);
}

void ob_mirror_resume_exchange(const ob_mirror_exchange *exchange)
{
    pthread_once(&starting, start);
    ob_replica_resume(replica, exchange->position);
    diffs_received = exchange->diffs_received;
    busy = exchange->is_busy != 0;
    ob_doorbell_ring(&became_busy);
}
