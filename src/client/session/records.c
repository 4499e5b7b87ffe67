#include "client/session/records.h"

#include <stdlib.h>

#include "client/session/entry.h"
#include "protocol/messages.h"

/* Lies in front of each record. The times count additions, removals and pauses. */
typedef struct ob_record_life {
    uint64_t added, removed, changes;
    ob_record_hooks hooks;
    struct ob_record_life *next_kept;
    _Alignas(max_align_t) ob_node node[];
} ob_record_life;

ob_registry ob_records;

static LIST_HEAD(, ob_record_pin) pins;
static uint64_t now;

static ob_record_life *life_of(const ob_node *node)
{
    return (ob_record_life *)((const uint8_t *)node - offsetof(ob_record_life, node));
}

/* A call can have found only records that existed at some time while it held the lock. */
static void free_unless_pinned(ob_record_life *life)
{
    ob_record_pin *pin;
    LIST_FOREACH (pin, &pins, entry) {
        if (life->added < pin->last_pause && life->removed > pin->first_pause) {
            life->next_kept = pin->kept;
            pin->kept = life;
            return;
        }
    }
    ob_registry_remove_owned(&ob_records, life->node); /* that a paused call has given it since */
    if (life->hooks.free_members != NULL)
        life->hooks.free_members(life->node);
    free(life);
}

static void release(ob_node *node)
{
    ob_record_life *life = life_of(node);
    life->removed = ++now;
    if (life->hooks.removed != NULL)
        life->hooks.removed(node);
    free_unless_pinned(life);
}

void ob_records_pin(ob_record_pin *pin)
{
    pin->last_pause = ++now;
    if (pin->first_pause != 0)
        return;
    pin->first_pause = now;
    LIST_INSERT_HEAD(&pins, pin, entry);
}

void ob_records_unpin(ob_record_pin *pin)
{
    if (pin->first_pause == 0)
        return;
    LIST_REMOVE(pin, entry);
    ob_record_life *kept = pin->kept;
    *pin = (ob_record_pin){0};
    for (ob_record_life *next; kept != NULL; kept = next) {
        next = kept->next_kept;
        free_unless_pinned(kept);
    }
}

void ob_records_after_fork(void)
{
    LIST_INIT(&pins);
}

CUresult ob_records_check_room(void)
{
    return ob_likely(ob_records.nodes.count < OB_MAX_HANDLES)
               ? CUDA_SUCCESS
               : ob_past_limit(OB_MAX_HANDLES,
                               "handles and allocations at once; destroy those that are no longer used");
}

void *ob_record_ensure(int kind, ob_handle handle, size_t size, ob_node *owner, const ob_record_hooks *hooks)
{
    ob_node *node = ob_registry_find(&ob_records, handle);
    if (node != NULL || handle == 0)
        return node != NULL && node->kind == kind ? node : NULL;
    ob_record_life *life = calloc(1, sizeof *life + size);
    if (life == NULL)
        return NULL;
    life->added = ++now;
    if (hooks != NULL)
        life->hooks = *hooks;
    *life->node = (ob_node){.id = handle, .kind = kind, .release = release};
    if (ob_registry_add(&ob_records, life->node, owner))
        return life->node;
    free(life);
    return NULL;
}

void ob_record_remove(int kind, const void *handle)
{
    ob_node *node = ob_record_find(kind, handle);
    if (node != NULL)
        ob_registry_remove(&ob_records, node);
}

uint64_t ob_record_state(const void *handle)
{
    const ob_node *node = ob_registry_find(&ob_records, ob_handle_of(handle));
    return node != NULL ? 1 + life_of(node)->changes : 0;
}

void ob_record_note_change(const void *handle)
{
    const ob_node *node = ob_registry_find(&ob_records, ob_handle_of(handle));
    if (node != NULL)
        life_of(node)->changes++;
}

bool ob_record_is_removed(const ob_node *node)
{
    return life_of(node)->removed != 0;
}
