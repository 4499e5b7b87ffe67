#include "client/model/spares.h"

#include <stdlib.h>

#include "client/model/activity.h"
#include "client/model/arena.h"
#include "client/model/capture.h"
#include "client/model/device.h"
#include "client/model/headroom.h"
#include "generated/client_calls.h"

#define MAX_HELD ((size_t)2 << 30)
#define LARGEST_PACKED (OB_GRANULE / 2) /* the driver packs these together, and gives larger blocks whole granules */
#define LARGEST_ASSORTED OB_RUNWAY_SMALLEST
/* On a faster one, an assortment or a runway takes longer than the waits that it saves. */
#define SLOW_LINK (2 * OB_MILLISECOND)

enum {
    PACKING = 512,
    STEPS_PER_DOUBLING = 4,
    BINS = 128,
    BIN_SIZE = 64,
    GROWTH = 3,
    MIXED = 3,           /* new sizes, from which on a program gets an assortment */
    USES_PER_LAYER = 16, /* of that */
};

/* One size in one context. */
typedef struct bin {
    ob_context *context;
    uint64_t life;
    size_t size;
    size_t uses; /* with no long pause between */
    int64_t last_used;
    unsigned count;
    CUdeviceptr spares[BIN_SIZE];
} bin;

typedef struct ob_spares {
    bin bins[BINS];
    size_t uses, new_sizes, large_uses; /* with no long pause between */
    int64_t last_used;
    bool worker_counts_some;
    ob_runway runway;

    /* Of the one call that is fetching more. */
    bool is_being_filled;
    unsigned wanted;
    size_t sizes[OB_MAX_SPARES];
    CUdeviceptr addresses[OB_MAX_SPARES];
} ob_spares;

// NOLINTBEGIN(bugprone-macro-parentheses): `each` is a name to declare
#define EACH_BIN(each, all)                                                                                            \
    for (bin *each = (all) != NULL ? (all)->bins : NULL; each != NULL && each < (all)->bins + BINS; each++)
// NOLINTEND(bugprone-macro-parentheses)

/* A context takes its memory with it. */
static unsigned spares_on(const bin *s)
{
    return s->context != NULL && s->context->life == s->life ? s->count : 0;
}

static bin *find_bin(const ob_context *context, size_t size)
{
    ob_spares *all = context->session->model->spares;
    EACH_BIN (s, all)
        if (s->size == size && s->context == context && s->life == context->life)
            return s;
    return NULL;
}

/* Null if all are in use. */
static bin *ensure_bin(ob_context *context, size_t size)
{
    bin *oldest = find_bin(context, size);
    if (oldest != NULL)
        return oldest;
    ob_spares *all = context->session->model->spares;
    EACH_BIN (s, all)
        if (spares_on(s) == 0 && (oldest == NULL || s->last_used < oldest->last_used))
            oldest = s;
    if (oldest != NULL)
        *oldest = (bin){.context = context, .life = context->life, .size = size};
    return oldest;
}

/* On every device, for CU_DEVICE_INVALID. */
static size_t size_on(const ob_thread *thread, CUdevice device)
{
    ob_spares *all = ob_model_of(thread)->spares;
    size_t size = 0;
    EACH_BIN (s, all)
        if (spares_on(s) > 0 && (device == CU_DEVICE_INVALID || s->context->facts.device == device))
            size += spares_on(s) * s->size;
    return size;
}

size_t ob_spares_size(const ob_thread *thread, CUdevice device)
{
    return ob_arenas_spare_size(device) + size_on(thread, device) / OB_GRANULE * OB_GRANULE;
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

/* The worker does not hear when the program takes one. */
static void tell_of_none(ob_thread *thread)
{
    ob_spares *all = ob_model_of(thread)->spares;
    if (all == NULL || !all->worker_counts_some)
        return;
    all->worker_counts_some = false;
    ob_submit_obFreeSpares(thread, OB_POST, NULL, 0, 0);
}

static void give_back(ob_thread *thread, int64_t used_by)
{
    ob_spares *all = ob_model_of(thread)->spares;
    ob_context *target = thread->target;
    EACH_BIN (s, all) {
        if (spares_on(s) == 0 || s->last_used > used_by)
            continue;
        thread->target = s->context;
        unsigned count = s->count;
        s->count = 0;
        ob_submit_obFreeSpares(thread, OB_POST, s->spares, count, size_on(thread, CU_DEVICE_INVALID));
    }
    thread->target = target;
}

/* A free waits for the device, which must then not be waiting for the program. */
bool ob_spares_make_room(ob_thread *thread)
{
    bool has_shrunk = ob_arenas_make_room(thread);
    has_shrunk |= ob_headroom_give_back(thread);
    bool has_spares = any_spares(thread, INT64_MAX);
    if (has_spares && ob_model_of(thread)->host_functions_pending > 0)
        return has_shrunk;
    give_back(thread, INT64_MAX);
    tell_of_none(thread);
    return has_shrunk || has_spares;
}

/* A load has used up the images that went ahead of it, so it makes room beforehand. */
bool ob_spares_give_way(ob_thread *thread)
{
    const ob_command_head *head = (const ob_command_head *)thread->command.bytes;
    return head->op != OB_OP_obLoad && ob_spares_make_room(thread);
}

/* Only while the device is idle: otherwise the free would hold up the commands behind it, which a kernel may need. A
 * busy program is idle only as one of its own waits ends, so those try too. */
bool ob_spares_give_back_stale(ob_thread *thread)
{
    ob_spares *all = ob_model_of(thread)->spares;
    int64_t used_by = ob_now() - OB_AHEAD_LIFE;
    ob_context *target = thread->target;
    bool is_due = any_spares(thread, used_by);
    if (is_due && ob_activity_has_ceased(thread)) {
        give_back(thread, used_by);
        is_due = false;
    }
    thread->target = target;
    ob_model_of(thread)->spares_are_due = is_due;
    if (any_spares(thread, INT64_MAX) || (all != NULL && all->is_being_filled))
        return true;
    tell_of_none(thread);
    return false;
}

void ob_spares_recall(const ob_thread *thread)
{
    ob_spares *all = ob_model_of(thread)->spares;
    EACH_BIN (s, all)
        s->last_used = 0;
}

void ob_spares_forget_runway(const ob_session *session)
{
    if (session->model->spares != NULL)
        session->model->spares->runway = (ob_runway){0};
}

/* What a block takes. */
static size_t footprint_of(size_t size)
{
    return ob_align_up(size, size <= LARGEST_PACKED ? PACKING : OB_GRANULE);
}

/* The size in an assortment that serves for this one. It takes less than a quarter more. */
static size_t assorted_size_for(size_t size)
{
    size_t step = PACKING;
    while (2 * step * STEPS_PER_DOUBLING < size && size <= LARGEST_PACKED)
        step *= 2;
    return footprint_of(ob_align_up(size, step));
}

static bool is_recent(int64_t time)
{
    return ob_now() - time < OB_AHEAD_LIFE;
}

/* Asks for enough to bring those of this size to `target`, within `*room`. */
static void wish_for(ob_spares *all, const ob_context *context, size_t size, size_t target, size_t *room)
{
    const bin *s = find_bin(context, size);
    for (size_t count = s != NULL ? spares_on(s) : 0;
         count < ob_min(target, BIN_SIZE) && size <= *room && all->wanted < OB_MAX_SPARES; count++) {
        all->sizes[all->wanted++] = size;
        *room -= size;
    }
}

static void wish(const ob_thread *thread, ob_spares *all, const bin *lacking, size_t room)
{
    all->wanted = 0;
    if (lacking->uses > 1)
        wish_for(all, lacking->context, lacking->size, GROWTH * lacking->uses, &room);
    if (all->new_sizes < MIXED || thread->session->waits.round_trip < SLOW_LINK)
        return;
    for (size_t size = PACKING; size <= LARGEST_ASSORTED; size = assorted_size_for(size + 1)) {
        const bin *s = find_bin(lacking->context, size);
        size_t uses = s != NULL && is_recent(s->last_used) ? s->uses : 0;
        if (s != lacking || uses < 2)
            wish_for(all, lacking->context, size, 1 + all->uses / USES_PER_LAYER + uses, &room);
    }
}

static void keep(ob_thread *thread, ob_spares *all, ob_context *context)
{
    for (unsigned i = 0; i < all->wanted; i++) {
        if (all->addresses[i] == 0)
            continue;
        all->worker_counts_some = true;
        ob_device_note_taken(context->facts.device, all->sizes[i]);
        bin *s = ob_headroom_keep_watch(thread) ? ensure_bin(context, all->sizes[i]) : NULL;
        if (s == NULL || s->count == BIN_SIZE) {
            ob_submit_obFreeSpares(thread, OB_POST, &all->addresses[i], 1, size_on(thread, CU_DEVICE_INVALID));
            continue;
        }
        s->uses = is_recent(s->last_used) ? s->uses : 0;
        s->last_used = ob_now();
        s->spares[s->count++] = all->addresses[i];
    }
}

static CUresult allocate_with_spares(ob_thread *thread, const bin *lacking, CUdeviceptr *address, size_t size)
{
    ob_spares *all = ob_model_of(thread)->spares;
    ob_context *context = lacking->context;
    CUdevice device = context->facts.device;
    uint64_t life = context->life;
    size_t held = size_on(thread, device);
    bool suits_runway = all->large_uses > 1 && size > OB_RUNWAY_SMALLEST && size <= OB_RUNWAY_LARGEST &&
                        (thread->session->waits.round_trip >= SLOW_LINK || getenv("OUTBOARD_TEST_RUNWAY") != NULL);
    uint64_t wanted = suits_runway ? ob_headroom_wish(device) + GROWTH * footprint_of(size) : 0;
    if (suits_runway)
        all->runway = (ob_runway){0};
    ob_block_grant grant;
    wish(thread, all, lacking, MAX_HELD - ob_min(held, MAX_HELD));
    all->is_being_filled = true;
    CUresult result =
        ob_call_obAllocate(thread, address, size, held, all->sizes, all->wanted, all->addresses, wanted, &grant);
    all->is_being_filled = false;
    if (result != CUDA_SUCCESS)
        return result;
    if (suits_runway) {
        all->runway = grant.runway;
        ob_headroom_note_grant(thread, device, size, grant.headroom);
    } else {
        ob_device_note_taken(device, size);
        ob_headroom_note_allowance(thread, device, grant.headroom.allowance);
    }
    if (context->life == life)
        keep(thread, all, context);
    return CUDA_SUCCESS;
}

/* During a capture, and after a fault, the driver has its own answer. */
static bin *bin_for(const ob_thread *thread, size_t size)
{
    ob_context *context;
    if (size == 0 || size > SIZE_MAX / 2 || ob_context_usable(thread, &context) != CUDA_SUCCESS ||
        context->green != NULL || ob_capture_is_any_active())
        return NULL;
    ob_model *model = ob_model_of(thread);
    if (model->spares == NULL)
        model->spares = calloc(1, sizeof *model->spares);
    return ensure_bin(context, footprint_of(size));
}

static void note_use(bin *s)
{
    s->uses = 1 + (is_recent(s->last_used) ? s->uses : 0);
    s->last_used = ob_now();
}

CUresult ob_spares_allocate(ob_thread *thread, CUdeviceptr *address, size_t size)
{
    bin *own = address != NULL ? bin_for(thread, size) : NULL;
    ob_spares *all = ob_model_of(thread)->spares;
    if (own != NULL) {
        note_use(own);
        if (!is_recent(all->last_used))
            all->uses = all->new_sizes = all->large_uses = 0;
        all->last_used = own->last_used;
        all->uses++;
        all->new_sizes += own->uses == 1 && size <= LARGEST_ASSORTED;
        all->large_uses += size > OB_RUNWAY_SMALLEST;
        bin *s = spares_on(own) > 0 ? own : find_bin(own->context, assorted_size_for(size));
        if (s != NULL && s != own)
            note_use(s);
        if (s != NULL && spares_on(s) > 0) {
            *address = s->spares[--s->count];
            return CUDA_SUCCESS;
        }
    }
    ob_runway rest;
    uint64_t placed = own != NULL ? ob_runway_place(all->runway, size, &rest) : 0;
    if (placed != 0 && ob_headroom_take(own->context->facts.device, footprint_of(size))) {
        all->runway = rest;
        return ob_submit_obAllocateAt(thread, OB_POST, *address = placed, size);
    }
    if (own != NULL && !all->is_being_filled)
        return allocate_with_spares(thread, own, address, size);
    CUresult result = ob_call_cuMemAlloc_v2(thread, address, size);
    if (result == CUDA_SUCCESS && thread->context != NULL)
        ob_device_note_taken(thread->context->facts.device, size);
    return result;
}
