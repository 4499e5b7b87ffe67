#include "store/service/space.h"

#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#include "base/deadline.h"
#include "store/safetensors.h"

ob_space *ob_space_new(ob_budget *budget, ob_key_budget *key, const char *owner_id, const char *stem)
{
    ob_space *space = malloc(sizeof *space);
    if (space == NULL)
        return NULL;
    /* Readers that never pause must not starve a trainer. */
    *space = (ob_space){.purse = {.budget = budget, .key = key},
                        .least_version = (uint64_t)(ob_read_clock(CLOCK_REALTIME) / OB_MICROSECOND),
                        .lock = PTHREAD_RWLOCK_WRITER_NONRECURSIVE_INITIALIZER_NP};
    ob_cond_init(&space->saver.changed);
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
    return sizeof(ob_named) + strlen(name) + 1 + 2 * sizeof(ob_table_slot);
}

static void free_named(ob_space *space, ob_named *named)
{
    ob_layer_free(&space->purse, named->value);
    ob_layer_free(&space->purse, named->state);
    ob_purse_refund(&space->purse, cost_of(named->name));
    free(named->unsaved.rows);
    free(named->being_saved.rows);
    free(named);
}

void ob_space_clear(ob_space *space)
{
    for (ob_named *each = LIST_FIRST(&space->tensors), *next; each != NULL; each = next) {
        next = LIST_NEXT(each, entry);
        free_named(space, each);
    }
    LIST_INIT(&space->tensors);
    LIST_INIT(&space->layered);
    LIST_INIT(&space->unsaved);
    ob_table_clear(&space->index, NULL);
    space->mark = space->tensor_count = 0;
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

ob_named *ob_space_find(const ob_space *space, const char *name)
{
    ob_named *named = ob_table_get(&space->index, key_of(space, name));
    while (named != NULL && strcmp(named->name, name) != 0)
        named = named->same_hash;
    return named;
}

ob_layer *ob_space_find_at(const ob_space *space, const char *name, uint64_t version, ob_named **named,
                           ob_failure *failure)
{
    *named = ob_space_find(space, name);
    ob_layer *layer = *named != NULL ? ob_layer_at((*named)->value, version) : NULL;
    if (layer == NULL)
        ob_fail(failure, OB_STORE_NOT_FOUND, "the store has no tensor named \"%.300s\"%s", name,
                space->version == 0 && !space->is_kept
                    ? "; the space is empty, and a server without --store-dir keeps nothing when it stops"
                    : "");
    return layer;
}

ob_named *ob_space_add(ob_space *space, const char *name, ob_failure *failure)
{
    if (!ob_purse_spend(&space->purse, cost_of(name), failure))
        return NULL;
    uint64_t key = key_of(space, name);
    ob_named *named = calloc(1, sizeof *named + strlen(name) + 1), *same_hash = ob_table_get(&space->index, key);
    if (named == NULL || !ob_table_put(&space->index, key, named)) {
        free(named);
        ob_purse_refund(&space->purse, cost_of(name));
        ob_fail_exhausted(failure);
        return NULL;
    }
    named->same_hash = same_hash;
    memcpy(named->name, name, strlen(name) + 1);
    LIST_INSERT_HEAD(&space->tensors, named, entry);
    return named;
}

static void remove_named(ob_space *space, ob_named *named)
{
    uint64_t key = key_of(space, named->name);
    ob_named *before = ob_table_get(&space->index, key);
    if (before == named) {
        ob_table_remove(&space->index, key);
        if (named->same_hash != NULL)
            ob_table_put(&space->index, key, named->same_hash); /* into the room just made */
    } else {
        while (before->same_hash != named)
            before = before->same_hash;
        before->same_hash = named->same_hash;
    }
    LIST_REMOVE(named, entry);
    free_named(space, named);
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

void ob_space_tidy(ob_space *space, ob_named *named)
{
    ob_history_collect(&space->purse, &named->value, is_value_pinned, space);
    ob_history_collect(&space->purse, &named->state, is_state_pinned, space);
    bool is_layered =
        (named->value != NULL && named->value->older != NULL) || (named->state != NULL && named->state->older != NULL);
    if (is_layered && !named->is_layered)
        LIST_INSERT_HEAD(&space->layered, named, layered_entry);
    if (!is_layered && named->is_layered)
        LIST_REMOVE(named, layered_entry);
    named->is_layered = is_layered;
    if (named->value == NULL && named->state == NULL && !ob_named_is_unsaved(named))
        remove_named(space, named);
}

static bool can_client_see_tensors(ob_space *space)
{
    bool can = space->tensor_count > 0;
    pthread_mutex_lock(&space->pin_lock);
    for (const ob_pin *each = LIST_FIRST(&space->pins); each != NULL; each = LIST_NEXT(each, entry))
        can |= each->purpose != OB_PIN_SAVER && each->tensor_count > 0;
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
                    .mark = space->mark,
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
    for (ob_named *each = LIST_FIRST(&space->layered), *next; each != NULL; each = next) {
        next = LIST_NEXT(each, layered_entry);
        ob_space_tidy(space, each);
    }
    pthread_rwlock_unlock(&space->lock);
}

static int compare_names(const void *a, const void *b)
{
    return strcmp((*(ob_named *const *)a)->name, (*(ob_named *const *)b)->name);
}

ob_named **ob_space_list(const ob_space *space, uint64_t version, const char *prefix, size_t *count)
{
    size_t length = strlen(prefix), all = 1;
    for (ob_named *each = LIST_FIRST(&space->tensors); each != NULL; each = LIST_NEXT(each, entry))
        all++;
    ob_named **found = malloc(all * sizeof(ob_named *));
    *count = 0;
    if (found == NULL)
        return NULL;
    for (ob_named *each = LIST_FIRST(&space->tensors); each != NULL; each = LIST_NEXT(each, entry)) {
        if (strncmp(each->name, prefix, length) == 0 && ob_layer_at(each->value, version) != NULL)
            found[(*count)++] = each;
    }
    qsort(found, *count, sizeof(ob_named *), compare_names);
    return found;
}
