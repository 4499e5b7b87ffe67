#include "client/model/graph_holds.h"

#include <stdlib.h>

#include "client/model/host_call.h"
#include "client/session/tickets.h"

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
static launch *oldest_launch, *newest_launch;
ob_hold *ob_spent_holds;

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
    hold->next_spent = ob_spent_holds;
    ob_spent_holds = hold;
}

CUresult ob_holds_add(const ob_thread *thread, ob_holds *holds, ob_hold *hold, CUhostFn function, void *data)
{
    uint64_t id;
    entry *added = NULL;
    hold->id = 0;
    hold->users = 1;
    if (ob_host_call_add(thread, &(ob_host_call){.function = function, .data = data, .lasting = true}, &id) ==
        CUDA_SUCCESS) {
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

CUresult ob_holds_add_host(const ob_thread *thread, ob_holds *holds, CUhostFn function, void *data, uint64_t *id)
{
    ob_hold *hold = calloc(1, sizeof *hold);
    if (hold == NULL)
        return CUDA_ERROR_OUT_OF_MEMORY;
    hold->host = (CUDA_HOST_NODE_PARAMS){function, data};
    CUresult result = ob_holds_add(thread, holds, hold, function, data);
    if (result == CUDA_SUCCESS)
        *id = hold->id;
    return result;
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

void ob_holds_release_finished(void)
{
    while (oldest_launch != NULL && ob_ticket_is_done(oldest_launch->ticket)) {
        launch *finished = oldest_launch;
        oldest_launch = finished->next;
        ob_holds_clear(&finished->holds);
        free(finished);
    }
}
