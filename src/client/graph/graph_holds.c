#include "client/graph/graph_holds.h"

#include <stdlib.h>

#include "client/memory/memory.h"
#include "client/memory/mirror.h"
#include "client/model/capture.h"
#include "client/model/host_call.h"
#include "client/session/tickets.h"
#include "generated/client_calls.h"
#include "protocol/box.h"

typedef struct entry {
    ob_handle node;
    ob_hold *hold;
} entry;

typedef struct launch {
    struct launch *next;
    ob_ticket ticket;
    ob_holds holds;
} launch;

static ob_table by_id;
static _Atomic bool heeds_marks;
static launch *oldest_launch, *newest_launch;
static ob_hold *spent; /* their bounces are for the next copy, until they can be freed without a wait */

static entry *entries_of(const ob_holds *holds)
{
    return (entry *)holds->entries.bytes;
}

static size_t count_of(const ob_holds *holds)
{
    return holds->entries.size / sizeof(entry);
}

static void let_go(ob_hold *hold)
{
    if (--hold->users > 0)
        return;
    if (hold->id != 0) {
        ob_host_call_remove(hold->id);
        ob_table_remove(&by_id, hold->id);
    }
    if (hold->bounce == NULL) {
        free(hold);
        return;
    }
    hold->next_spent = spent;
    spent = hold;
}

/* Takes over `hold`, whose host call is `function`. */
static CUresult add(ob_holds *holds, ob_hold *hold, CUhostFn function, void *data)
{
    uint64_t id;
    entry *added = NULL;
    hold->id = 0;
    hold->users = 1;
    if (ob_host_call_add(&(ob_host_call){.function = function, .data = data, .lasting = true}, &id) == CUDA_SUCCESS) {
        hold->id = id;
        added = ob_table_put(&by_id, id, hold) ? (entry *)ob_buffer_extend(&holds->entries, sizeof *added) : NULL;
    }
    if (added == NULL) {
        let_go(hold);
        return CUDA_ERROR_OUT_OF_MEMORY;
    }
    *added = (entry){0, hold};
    return CUDA_SUCCESS;
}

CUresult ob_holds_add_host(ob_holds *holds, CUhostFn function, void *data, uint64_t *id)
{
    ob_hold *hold = calloc(1, sizeof *hold);
    if (hold == NULL)
        return CUDA_ERROR_OUT_OF_MEMORY;
    hold->host = (CUDA_HOST_NODE_PARAMS){function, data};
    CUresult result = add(holds, hold, function, data);
    if (result == CUDA_SUCCESS)
        *id = hold->id;
    return result;
}

void ob_holds_heed_marks(void)
{
    heeds_marks = true;
}

static void move_rows(void *argument)
{
    const ob_hold *hold = argument;
    const ob_box *box = &hold->box;
    uint8_t *mark = hold->bounce + ob_bounce_mark_offset(ob_box_size(box));
    bool is_enabled = *mark != 0 || !heeds_marks;
    *mark = 0;
    if (!is_enabled)
        return;
    ob_box_end end = hold->fetches ? box->from : box->to;
    ob_box_specify(box, &end);
    uint8_t *packed = hold->bounce;
    for (size_t z = 0; z < box->depth; z++)
        for (size_t y = 0; y < box->height; y++, packed += box->width) {
            uint8_t *row = ob_pointer_to(ob_box_start(&end) + ob_box_offset(&end, 0, y, z));
            memcpy(hold->fetches ? packed : row, hold->fetches ? row : packed, box->width);
        }
}

/* Null if it has gone with its context. */
static ob_range *bounce_of(const ob_hold *hold)
{
    return ob_memory_with_serial(ob_handle_of(hold->bounce), hold->bounce_serial);
}

static ob_hold *take_spent(const ob_context *context, size_t size)
{
    for (ob_hold **at = &spent; *at != NULL; at = &(*at)->next_spent) {
        ob_hold *hold = *at;
        const ob_range *range = bounce_of(hold);
        if (range != NULL && range->context == context && range->size >= size) {
            *at = hold->next_spent;
            return hold;
        }
    }
    return NULL;
}

static CUresult new_bounce(ob_thread *thread, size_t size, ob_hold **made)
{
    void *bounce = NULL;
    if ((*made = calloc(1, sizeof **made)) == NULL)
        return CUDA_ERROR_OUT_OF_MEMORY;
    CUresult result = ob_cuMemHostAlloc(thread, &bounce, size, CU_MEMHOSTALLOC_PORTABLE);
    if (result != CUDA_SUCCESS) {
        free(*made);
        return result;
    }
    (*made)->bounce = bounce;
    (*made)->bounce_serial = ob_memory_serial(ob_handle_of(bounce));
    return CUDA_SUCCESS;
}

CUresult ob_holds_add_bounce(ob_thread *thread, ob_holds *holds, const ob_box *box, bool fetches, const ob_hold **added)
{
    size_t mark = ob_bounce_mark_offset(ob_box_size(box)), size = mark + sizeof(uint32_t);
    ob_hold *hold = take_spent(thread->context, size);
    CUresult result = hold != NULL ? CUDA_SUCCESS : new_bounce(thread, size, &hold);
    if (result != CUDA_SUCCESS)
        return result;
    hold->bounce[mark] = 0;
    hold->box = *box;
    hold->fetches = fetches;
    *added = hold;
    result = add(holds, hold, move_rows, hold);
    return result == CUDA_SUCCESS ? ob_mirror_share(thread, bounce_of(hold)) : result;
}

const ob_hold *ob_hold_with_id(uint64_t id)
{
    return ob_table_get(&by_id, id);
}

CUresult ob_holds_share(ob_holds *to, const ob_holds *from, ob_handle node)
{
    size_t count = count_of(from);
    entry *added = count > 0 ? (entry *)ob_buffer_extend(&to->entries, count * sizeof *added) : NULL;
    if (count > 0 && added == NULL)
        return CUDA_ERROR_OUT_OF_MEMORY;
    for (size_t i = 0; i < count; i++) {
        entry each = entries_of(from)[i];
        added[i] = (entry){node != 0 ? node : each.node, each.hold};
        each.hold->users++;
    }
    return CUDA_SUCCESS;
}

void ob_holds_drop_node(ob_holds *holds, ob_handle node)
{
    entry *entries = entries_of(holds);
    size_t kept = 0;
    for (size_t i = 0; i < count_of(holds); i++) {
        if (entries[i].node == node)
            let_go(entries[i].hold);
        else
            entries[kept++] = entries[i];
    }
    holds->entries.size = kept * sizeof *entries;
}

void ob_holds_clear(ob_holds *holds)
{
    for (size_t i = 0; i < count_of(holds); i++)
        let_go(entries_of(holds)[i].hold);
    ob_buffer_free(&holds->entries);
}

CUresult ob_holds_keep_until(const ob_holds *holds, ob_ticket ticket)
{
    launch *kept = calloc(1, sizeof *kept);
    if (kept == NULL || ob_holds_share(&kept->holds, holds, 0) != CUDA_SUCCESS) {
        free(kept);
        return CUDA_ERROR_OUT_OF_MEMORY;
    }
    kept->ticket = ticket;
    *(oldest_launch != NULL ? &newest_launch->next : &oldest_launch) = kept;
    newest_launch = kept;
    return CUDA_SUCCESS;
}

void ob_holds_sweep(ob_thread *thread)
{
    while (oldest_launch != NULL && ob_ticket_is_done(oldest_launch->ticket)) {
        launch *finished = oldest_launch;
        oldest_launch = finished->next;
        ob_holds_clear(&finished->holds);
        free(finished);
    }
    while (spent != NULL && !ob_capture_is_any_active()) {
        ob_hold *hold = spent;
        const ob_range *range = bounce_of(hold);
        if (range != NULL && range->context->last_work > range->context->synced)
            break; /* freeing would wait for that work, which may be waiting for this thread */
        spent = hold->next_spent;
        if (range != NULL)
            ob_cuMemFreeHost(thread, hold->bounce);
        free(hold);
    }
}
