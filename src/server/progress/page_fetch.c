#include "server/progress/page_fetch.h"

#include <stdlib.h>

#include "base/doorbell.h"
#include "base/thread.h"
#include "protocol/cuda/mirror.h"
#include "server/core/driver.h"
#include "server/core/outbox.h"
#include "server/progress/packed_download.h"

enum { QUEUE_LENGTH = 4096, BUFFERS = 16, BUFFER_SIZE = OB_FETCH_MAX_PAGES * OB_PAGE_BYTES, SMALLEST_LENT = 1 << 20 };

typedef struct fetch {
    ob_page_request request;
    uint64_t batches; /* that had arrived before it */
} fetch;

static _Atomic uint64_t batches;

static fetch queue[QUEUE_LENGTH];
static _Atomic uint64_t added, served;
static ob_doorbell was_added, was_served;

void ob_page_fetch_note_commands(void)
{
    atomic_store_explicit(&batches, atomic_load_explicit(&batches, memory_order_relaxed) + 1, memory_order_release);
}

static void check(ob_status status)
{
    if (status != OB_OK)
        ob_outbox_give_up(status == OB_NO_MEMORY ? "the server is out of memory"
                                                 : "the client sent a malformed request for pages");
}

static bool is_still_idle(void *asked)
{
    return ((const fetch *)asked)->batches == batches;
}

/* The link reads a long reply where it lies. So the buffers take turns. */
static struct {
    uint8_t *bytes;
    uint64_t message; /* that was last lent from it */
} buffers[BUFFERS], *current = buffers;

static uint8_t *await_buffer(void)
{
    if (current->bytes == NULL && (current->bytes = aligned_alloc(BUFFER_SIZE, BUFFER_SIZE)) == NULL)
        check(OB_NO_MEMORY);
    if (current->message != 0)
        ob_outbox_await_return(current->message);
    current->message = 0;
    return current->bytes;
}

/* A copy leaves the pages on the GPU, and is ten times as fast as the faults that reading them would take. */
static bool copy_from_device(void *unused, uintptr_t start, size_t size)
{
    (void)unused;
    CUcontext context = NULL;
    if (ob_driver.cuPointerGetAttribute(&context, CU_POINTER_ATTRIBUTE_CONTEXT, start) != CUDA_SUCCESS ||
        context == NULL || ob_driver.cuCtxSetCurrent(context) != CUDA_SUCCESS)
        return false;
    ob_driver_relax_mode();
    if (ob_driver.cuMemHostGetFlags(&(unsigned){0}, current->bytes) != CUDA_SUCCESS) /* a context's end unpins it */
        ob_driver.cuMemHostRegister_v2(current->bytes, BUFFER_SIZE, CU_MEMHOSTREGISTER_PORTABLE);
    CUstream own = NULL;
    bool is_copied = ob_driver.cuStreamCreate(&own, CU_STREAM_NON_BLOCKING) == CUDA_SUCCESS &&
                     ob_driver.cuMemcpyDtoHAsync_v2(current->bytes, start, size, own) == CUDA_SUCCESS &&
                     ob_driver.cuStreamSynchronize(own) == CUDA_SUCCESS;
    if (own != NULL)
        ob_driver.cuStreamDestroy_v2(own);
    ob_driver.cuCtxSetCurrent(NULL);
    return is_copied;
}

static void send_pages(void *unused, const ob_page_reply *reply)
{
    (void)unused;
    ob_notice notice = {.type = OB_NOTICE_MIRROR, .subject = OB_MIRROR_PAGES, .size = sizeof *reply};
    ob_outbox_add(notice, reply);
    notice.subject = OB_MIRROR_PAGE_BYTES;
    notice.size = ob_page_reply_bytes(reply);
    size_t timed = 0;
    if (notice.size > 0 && !ob_packed_download_try(notice, current->bytes, &timed)) {
        if (notice.size < SMALLEST_LENT) {
            ob_outbox_add(notice, current->bytes);
        } else {
            current->message = ob_outbox_lend(notice, current->bytes, OB_TAG_OF_PAGES);
            current = &buffers[(current - buffers + 1) % BUFFERS];
        }
    }
    ob_packed_download_stop_clock(timed);
    ob_outbox_flush();
}

static bool has_work(void *unused)
{
    (void)unused;
    return served < added;
}

static void *serve(void *replica)
{
    for (;;) {
        ob_doorbell_wait(&was_added, has_work, NULL);
        fetch *next = &queue[served % QUEUE_LENGTH];
        check(
            ob_page_server_fetch(replica, &next->request,
                                 &(ob_page_sender){is_still_idle, copy_from_device, send_pages, await_buffer(), next}));
        served++;
        ob_doorbell_ring(&was_served);
    }
    return NULL;
}

static bool has_room(void *unused)
{
    (void)unused;
    return added - served < QUEUE_LENGTH;
}

void ob_page_fetch_take(ob_replica *replica, const ob_page_request *request)
{
    if (request->verb != OB_PAGES_FETCH && request->verb != OB_PAGES_FETCH_IDLE) {
        check(ob_page_server_watch(replica, request));
        return;
    }
    if (added == 0 && !ob_thread_start("ob-pages", serve, replica))
        ob_outbox_give_up("cannot start a thread; raise the server's limits on processes and memory");
    ob_doorbell_wait(&was_served, has_room, NULL);
    queue[added % QUEUE_LENGTH] = (fetch){*request, batches};
    added++;
    ob_doorbell_ring(&was_added);
}

bool ob_page_fetch_is_idle(void)
{
    return served == added;
}
