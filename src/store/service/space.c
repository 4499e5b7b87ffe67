#include "store/service/space.h"

#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#include "base/deadline.h"
#include "store/safetensors/safetensors.h"

ob_space *ob_space_new(ob_store_quota *quota, ob_key_quota *key, const char *owner_id, const char *stem)
{
    ob_space *space = malloc(sizeof *space);
    if (space == NULL)
        return NULL;
    /* Readers that never pause must not starve a trainer. */
    *space = (ob_space){.account = {.quota = quota, .key = key},
                        .least_version = (uint64_t)(ob_read_clock(CLOCK_REALTIME) / OB_MICROSECOND),
                        .lock = PTHREAD_RWLOCK_WRITER_NONRECURSIVE_INITIALIZER_NP};
    ob_cond_init(&space->writeback.changed);
    TAILQ_INIT(&space->committers);
    snprintf(space->owner_id, sizeof space->owner_id, "%s", owner_id);
    snprintf(space->stem, sizeof space->stem, "%s", stem);
    if (getentropy(&space->seed, sizeof space->seed) == 0)
        return space;
    free(space);
    return NULL;
}

static size_t cost_of(const char *name)
{
    return sizeof(ob_stored_tensor) + strlen(name) + 1 + 2 * sizeof(ob_table_slot);
}

static void free_stored(ob_space *space, ob_stored_tensor *stored)
{
    ob_layer_free(&space->account, stored->value);
    ob_layer_free(&space->account, stored->state);
    ob_memory_uncharge(&space->account, cost_of(stored->name));
    free(stored->unsaved.rows);
    free(stored->being_saved.rows);
    free(stored);
}

void ob_space_clear(ob_space *space)
{
    for (ob_stored_tensor *each = LIST_FIRST(&space->tensors), *next; each != NULL; each = next) {
        next = LIST_NEXT(each, entry);
        free_stored(space, each);
    }
    LIST_INIT(&space->tensors);
    LIST_INIT(&space->layered);
    LIST_INIT(&space->unsaved);
    ob_table_clear(&space->index, NULL);
    space->put_id = space->tensor_count = 0;
    space->version = 0;
    space->size = 0;
    space->shard = (ob_shard){0};
}

void ob_space_free(ob_space *space)
{
    ob_space_clear(space);
    ob_buffer_free(&space->files.changes);
    free(space->shares);
    free(space);
}

bool ob_name_is_reserved(const char *name)
{
    return strcmp(name, OB_SAFETENSORS_METADATA) == 0 || strncmp(name, OB_STATE_PREFIX, strlen(OB_STATE_PREFIX)) == 0;
}

uint64_t ob_space_next_version(const ob_space *space)
{
    return ob_max(space->version + 1, space->least_version);
}

static uint64_t key_of(const ob_space *space, const char *name)
{
    return ob_hash(space->seed, name, strlen(name));
}

ob_stored_tensor *ob_space_find(const ob_space *space, const char *name)
{
    ob_stored_tensor *stored = ob_table_get(&space->index, key_of(space, name));
    while (stored != NULL && strcmp(stored->name, name) != 0)
        stored = stored->same_hash;
    return stored;
}

ob_layer *ob_space_find_at(const ob_space *space, const char *name, uint64_t version, ob_stored_tensor **stored,
                           ob_failure *failure)
{
    *stored = ob_space_find(space, name);
    ob_layer *layer = *stored != NULL ? ob_layer_at((*stored)->value, version) : NULL;
    if (layer == NULL)
        ob_fail(failure, OB_STORE_NOT_FOUND, "the store has no tensor named \"%.300s\"%s", name,
                space->version == 0 && !space->is_persistent
                    ? "; the space is empty, and a server without --store-dir keeps nothing when it stops"
                    : "");
    return layer;
}

ob_stored_tensor *ob_space_add(ob_space *space, const char *name, ob_failure *failure)
{
    if (!ob_memory_charge(&space->account, cost_of(name), failure))
        return NULL;
    uint64_t key = key_of(space, name);
    ob_stored_tensor *stored = calloc(1, sizeof *stored + strlen(name) + 1),
                     *same_hash = ob_table_get(&space->index, key);
    if (stored == NULL || !ob_table_put(&space->index, key, stored)) {
        free(stored);
        ob_memory_uncharge(&space->account, cost_of(name));
        ob_fail_exhausted(failure);
        return NULL;
    }
    stored->same_hash = same_hash;
    memcpy(stored->name, name, strlen(name) + 1);
    LIST_INSERT_HEAD(&space->tensors, stored, entry);
    return stored;
}

static void remove_stored(ob_space *space, ob_stored_tensor *stored)
{
    uint64_t key = key_of(space, stored->name);
    ob_stored_tensor *before = ob_table_get(&space->index, key);
    if (before == stored) {
        ob_table_remove(&space->index, key);
        if (stored->same_hash != NULL)
            ob_table_put(&space->index, key, stored->same_hash); /* into the room just made */
    } else {
        while (before->same_hash != stored)
            before = before->same_hash;
        before->same_hash = stored->same_hash;
    }
    LIST_REMOVE(stored, entry);
    free_stored(space, stored);
}

bool ob_space_is_pinned(const ob_space *space, bool for_state, uint64_t first, uint64_t end)
{
    for (const ob_pin *each = LIST_FIRST(&space->pins); each != NULL; each = LIST_NEXT(each, entry)) {
        if (each->version >= first && each->version < end && (each->purpose != OB_PIN_READ || !for_state))
            return true;
    }
    return false;
}

static bool is_value_pinned(const void *space, uint64_t first, uint64_t end)
{
    return ob_space_is_pinned(space, false, first, end);
}

static bool is_state_pinned(const void *space, uint64_t first, uint64_t end)
{
    return ob_space_is_pinned(space, true, first, end);
}

void ob_space_prune(ob_space *space, ob_stored_tensor *stored)
{
    ob_history_collect(&space->account, &stored->value, is_value_pinned, space);
    ob_history_collect(&space->account, &stored->state, is_state_pinned, space);
    bool is_layered = (stored->value != NULL && stored->value->older != NULL) ||
                      (stored->state != NULL && stored->state->older != NULL);
    if (is_layered && !stored->is_layered)
        LIST_INSERT_HEAD(&space->layered, stored, layered_entry);
    if (!is_layered && stored->is_layered)
        LIST_REMOVE(stored, layered_entry);
    stored->is_layered = is_layered;
    if (stored->value == NULL && stored->state == NULL && !ob_stored_tensor_is_unsaved(stored))
        remove_stored(space, stored);
}

static bool can_client_see_tensors(ob_space *space)
{
    bool can = space->tensor_count > 0;
    pthread_mutex_lock(&space->pin_lock);
    for (const ob_pin *each = LIST_FIRST(&space->pins); each != NULL; each = LIST_NEXT(each, entry))
        can |= each->purpose != OB_PIN_WRITEBACK && each->tensor_count > 0;
    pthread_mutex_unlock(&space->pin_lock);
    return can;
}

bool ob_space_check_shard(ob_space *space, ob_shard shard, ob_failure *failure)
{
    if ((shard.index == space->shard.index && shard.count == space->shard.count) || !can_client_see_tensors(space))
        return true;
    return ob_fail(failure, OB_STORE_CONFLICT,
                   "this server is number %u of %u for that space, not number %u of %u; give the same servers in the "
                   "same order as when it was filled",
                   space->shard.index + 1, space->shard.count, shard.index + 1, shard.count);
}

void ob_space_pin(ob_space *space, ob_pin *pin, ob_pin_purpose purpose)
{
    *pin = (ob_pin){.version = space->version,
                    .put_id = space->put_id,
                    .size = space->size,
                    .tensor_count = space->tensor_count,
                    .shard = space->shard,
                    .purpose = purpose};
    pthread_mutex_lock(&space->pin_lock);
    LIST_INSERT_HEAD(&space->pins, pin, entry);
    pthread_mutex_unlock(&space->pin_lock);
}

void ob_space_unpin(ob_space *space, ob_pin *pin)
{
    pthread_rwlock_rdlock(&space->lock);
    pthread_mutex_lock(&space->pin_lock);
    LIST_REMOVE(pin, entry);
    pthread_mutex_unlock(&space->pin_lock);
    bool has_kept_layers = pin->version < space->version && !LIST_EMPTY(&space->layered);
    pthread_rwlock_unlock(&space->lock);
    if (!has_kept_layers) /* so readers do not wait for each other */
        return;
    pthread_rwlock_wrlock(&space->lock);
    for (ob_stored_tensor *each = LIST_FIRST(&space->layered), *next; each != NULL; each = next) {
        next = LIST_NEXT(each, layered_entry);
        ob_space_prune(space, each);
    }
    pthread_rwlock_unlock(&space->lock);
}

static int compare_names(const void *a, const void *b)
{
    return strcmp((*(ob_stored_tensor *const *)a)->name, (*(ob_stored_tensor *const *)b)->name);
}

ob_stored_tensor **ob_space_list(const ob_space *space, uint64_t version, const char *prefix, size_t *count)
{
    size_t length = strlen(prefix), all = 1;
    for (ob_stored_tensor *each = LIST_FIRST(&space->tensors); each != NULL; each = LIST_NEXT(each, entry))
        all++;
    ob_stored_tensor **found = malloc(all * sizeof(ob_stored_tensor *));
    *count = 0;
    if (found == NULL)
        return NULL;
    for (ob_stored_tensor *each = LIST_FIRST(&space->tensors); each != NULL; each = LIST_NEXT(each, entry)) {
        if (strncmp(each->name, prefix, length) == 0 && ob_layer_at(each->value, version) != NULL)
            found[(*count)++] = each;
    }
    qsort(found, *count, sizeof(ob_stored_tensor *), compare_names);
    return found;
}
