#include "client/graph/bounce.h"

#include <stdlib.h>

#include "client/memory/mirror.h"
#include "client/model/capture.h"
#include "generated/client_calls.h"
#include "protocol/cuda/box.h"

static _Atomic bool heeds_marks;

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
    for (ob_hold **at = &ob_spent_holds; *at != NULL; at = &(*at)->next_spent) {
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
    result = ob_holds_add(thread, holds, hold, move_rows, hold);
    return result == CUDA_SUCCESS ? ob_mirror_share(thread, bounce_of(hold)) : result;
}

void ob_holds_sweep(ob_thread *thread)
{
    ob_holds_release_finished();
    while (ob_spent_holds != NULL && !ob_capture_is_any_active()) {
        ob_hold *hold = ob_spent_holds;
        const ob_range *range = bounce_of(hold);
        if (range != NULL && range->context->last_work > range->context->synced)
            break; /* freeing would wait for that work, which may be waiting for this thread */
        ob_spent_holds = hold->next_spent;
        if (range != NULL)
            ob_cuMemFreeHost(thread, hold->bounce);
        free(hold);
    }
}
