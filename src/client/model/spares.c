#include "client/model/spares.h"

#include <stdlib.h>
#include <unistd.h>

#include "base/clock.h"
#include "base/thread.h"
#include "client/model/activity.h"
#include "client/model/arena.h"
#include "client/model/capture.h"
#include "client/model/device.h"
#include "client/model/headroom.h"
#include "generated/client_calls.h"

#define SPARE_LIFE OB_SECOND
#define MAX_HELD ((size_t)2 << 30)

enum {
    GRANULE = 2 << 20, /* the driver packs smaller blocks together, so what they take is unknown */
    BINS = 32,
    GROWTH = 3,
    CHECK_MICROSECONDS = 100000,
};

/* One size in one context. */
typedef struct bin {
    ob_context *context;
    uint64_t life;
    size_t size;
    size_t in_use; /* blocks that the program holds */
    int64_t last_used;
    unsigned next, count;
    bool is_being_filled;
    CUdeviceptr spares[OB_MAX_SPARES];
} bin;

typedef struct ob_spares {
    bin bins[BINS];
    bool keeper_runs;
} ob_spares;

// NOLINTBEGIN(bugprone-macro-parentheses): `each` is a name to declare
#define EACH_BIN(each, all)                                                                                            \
    for (bin *each = (all) != NULL ? (all)->bins : NULL; each != NULL && each < (all)->bins + BINS; each++)
// NOLINTEND(bugprone-macro-parentheses)

/* A context takes its memory with it. */
static unsigned spares_on(const bin *s)
{
    return s->context != NULL && s->context->life == s->life ? s->count - s->next : 0;
}

static bin *find_bin(const ob_context *context, size_t size)
{
    ob_spares *all = context->session->model->spares;
    EACH_BIN (s, all)
        if (s->size == size && s->context == context && s->life == context->life)
            return s;
    return NULL;
}

static bin *clear_a_bin(ob_context *context, size_t size)
{
    ob_spares *all = context->session->model->spares;
    bin *oldest = NULL;
    EACH_BIN (s, all)
        if (spares_on(s) == 0 && !s->is_being_filled && (oldest == NULL || s->last_used < oldest->last_used))
            oldest = s;
    if (oldest != NULL)
        *oldest = (bin){.context = context, .life = context->life, .size = size};
    return oldest;
}

size_t ob_spares_size(const ob_thread *thread, CUdevice device)
{
    ob_spares *all = ob_model_of(thread)->spares;
    size_t size = ob_arenas_spare_size(device);
    EACH_BIN (s, all)
        if (spares_on(s) > 0 && s->context->facts.device == device)
            size += spares_on(s) * s->size;
    return size;
}

/* Of those last used by then. */
static bool any_spares(const ob_thread *thread, int64_t used_by)
{
    ob_spares *all = ob_model_of(thread)->spares;
    EACH_BIN (s, all)
        if (spares_on(s) > 0 && s->last_used <= used_by)
            return true;
    return false;
}

static void give_back(ob_thread *thread, int64_t used_by)
{
    ob_spares *all = ob_model_of(thread)->spares;
    ob_context *target = thread->target;
    EACH_BIN (s, all) {
        if (spares_on(s) == 0 || s->last_used > used_by)
            continue;
        thread->target = s->context;
        ob_submit_obFreeSpares(thread, OB_POST, s->spares + s->next, s->count - s->next);
        s->next = s->count;
    }
    thread->target = target;
}

/* A free waits for the device, which must then not be waiting for the program. */
bool ob_spares_make_room(ob_thread *thread)
{
    bool has_shrunk = ob_arenas_make_room(thread);
    has_shrunk |= ob_headroom_give_back(thread);
    if (!any_spares(thread, INT64_MAX) || ob_model_of(thread)->host_functions_pending > 0)
        return has_shrunk;
    give_back(thread, INT64_MAX);
    return true;
}

/* A load has used up the images that went ahead of it, so it makes room beforehand. */
bool ob_spares_give_way(ob_thread *thread)
{
    const ob_command_head *head = (const ob_command_head *)thread->command.bytes;
    return head->op != OB_OP_obLoad && ob_spares_make_room(thread);
}

/* Only while the device is idle: otherwise the free would hold up the commands behind it, which a kernel may need. A
 * busy program is idle only as one of its own waits ends, so those try too. */
void ob_spares_give_back_stale(ob_thread *thread)
{
    int64_t used_by = ob_now() - SPARE_LIFE;
    ob_context *target = thread->target;
    bool is_due = any_spares(thread, used_by);
    if (is_due && ob_activity_has_ceased(thread)) {
        give_back(thread, used_by);
        is_due = false;
    }
    thread->target = target;
    ob_model_of(thread)->spares_are_due = is_due;
}

static void *keep_watch(void *argument)
{
    ob_session *session = argument;
    ob_thread *thread = ob_thread_adopt();
    if (thread != NULL)
        thread->session = session;
    for (bool goes_on = true; goes_on;) {
        usleep(CHECK_MICROSECONDS);
        ob_lock();
        goes_on = thread != NULL && !ob_session_has_ended(session);
        if (goes_on)
            ob_spares_give_back_stale(thread);
        session->model->spares->keeper_runs = goes_on = goes_on && any_spares(thread, INT64_MAX);
        ob_unlock();
    }
    return NULL;
}

static CUresult allocate_with_spares(ob_thread *thread, bin *s, CUdeviceptr *address)
{
    size_t held = ob_spares_size(thread, s->context->facts.device);
    size_t room = (MAX_HELD - ob_min(held, MAX_HELD)) / s->size;
    unsigned wanted = (unsigned)ob_min(ob_min(GROWTH * (s->in_use + 1), OB_MAX_SPARES), room), count = 0;
    s->next = s->count = 0;
    s->is_being_filled = true;
    CUresult result = ob_call_obAllocate(thread, address, s->size, held, wanted, &count, s->spares);
    s->is_being_filled = false;
    if (result != CUDA_SUCCESS || count > wanted)
        return result != CUDA_SUCCESS ? result : ob_session_refuse_reply(thread->session);
    s->count = count;
    s->last_used = ob_now();
    ob_device_note_taken(s->context->facts.device, (count + 1) * s->size);
    ob_spares *all = ob_model_of(thread)->spares;
    if (count > 0 && !all->keeper_runs)
        all->keeper_runs = ob_thread_start("ob-spares", keep_watch, thread->session);
    return CUDA_SUCCESS;
}

/* During a capture, and after a fault, the driver has its own answer. */
static bin *bin_for(const ob_thread *thread, size_t size)
{
    ob_context *context;
    if (size == 0 || size % GRANULE != 0 || ob_context_usable(thread, &context) != CUDA_SUCCESS ||
        context->green != NULL || ob_capture_is_any_active())
        return NULL;
    ob_model *model = ob_model_of(thread);
    if (model->spares == NULL)
        model->spares = calloc(1, sizeof *model->spares);
    bin *s = find_bin(context, size);
    return s != NULL ? s : clear_a_bin(context, size);
}

CUresult ob_spares_allocate(ob_thread *thread, CUdeviceptr *address, size_t size)
{
    bin *s = address != NULL ? bin_for(thread, size) : NULL;
    CUresult result = CUDA_SUCCESS;
    if (s != NULL)
        s->last_used = ob_now();
    if (s != NULL && spares_on(s) > 0)
        *address = s->spares[s->next++];
    else if (s != NULL && s->in_use > 0 && !s->is_being_filled)
        result = allocate_with_spares(thread, s, address);
    else if ((result = ob_call_cuMemAlloc_v2(thread, address, size)) == CUDA_SUCCESS && thread->context != NULL)
        ob_device_note_taken(thread->context->facts.device, size);
    if (result == CUDA_SUCCESS && s != NULL && (s = find_bin(thread->context, size)) != NULL)
        s->in_use++;
    return result;
}

void ob_spares_note_free(const ob_context *context, size_t size)
{
    bin *s = context != NULL ? find_bin(context, size) : NULL;
    if (s != NULL && s->in_use > 0)
        s->in_use--;
}
