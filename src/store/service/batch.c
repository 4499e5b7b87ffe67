#include "store/service/batch.h"

#include <stdlib.h>
#include <string.h>

#include "store/service/arithmetic.h"

/* A full store can still delete, and no key can take it past its limit by that. */
static size_t cost_of(const char *name, ob_write_kind kind)
{
    return kind != OB_WRITE_REMOVE ? sizeof(ob_write) + strlen(name) + 1 : 0;
}

ob_write *ob_batch_add(ob_memory_account *account, ob_batch *batch, const char *name, ob_write_kind kind,
                       ob_failure *failure)
{
    if (kind != OB_WRITE_REMOVE && !ob_memory_charge(account, cost_of(name, kind), failure))
        return NULL;
    ob_write *write = calloc(1, sizeof *write + strlen(name) + 1);
    if (write == NULL) {
        ob_memory_uncharge(account, cost_of(name, kind));
        ob_fail_exhausted(failure);
        return NULL;
    }
    write->kind = kind;
    memcpy(write->name, name, strlen(name) + 1);
    ob_batch_append(batch, &(ob_batch){write, write, .count = 1});
    return write;
}

void ob_batch_append(ob_batch *to, ob_batch *from)
{
    if (from->first == NULL)
        return;
    *(to->last != NULL ? &to->last->next : &to->first) = from->first;
    to->last = from->last;
    to->count += from->count;
    *from = (ob_batch){0};
}

void ob_batch_clear(ob_memory_account *account, ob_batch *batch)
{
    for (ob_write *each = batch->first, *next; each != NULL; each = next) {
        next = each->next;
        ob_block_free(account, &each->ids);
        ob_block_free(account, &each->data);
        ob_memory_uncharge(account, cost_of(each->name, each->kind));
        free(each);
    }
    *batch = (ob_batch){0};
}

static bool check_rows(const ob_write *write, const ob_spec *stored, ob_shard shard, ob_failure *failure)
{
    const int64_t *ids = (const int64_t *)write->ids.bytes;
    if (!ob_rows_check(write->name, stored, ids, ob_write_row_count(write), failure))
        return false;
    ob_part part = ob_part_of(write->name, stored, shard);
    for (size_t i = 0; shard.count > 1 && i < ob_write_row_count(write); i++) {
        if (!ob_part_has_row(&part, ids[i]))
            return ob_fail(failure, OB_STORE_MISMATCH, "\"%.200s\" changed its shape while rows were sent to it",
                           write->name);
    }
    return true;
}

bool ob_write_check(const ob_space *space, const ob_write *write, ob_shard shard, ob_failure *failure)
{
    if (write->kind == OB_WRITE_REPLACE)
        return !ob_name_is_reserved(write->name) ||
               ob_fail(failure, OB_STORE_INVALID, "snapshots need the name \"%.200s\" for themselves; choose another",
                       write->name);
    ob_stored_tensor *stored;
    const ob_layer *layer = ob_space_find_at(space, write->name, UINT64_MAX, &stored, failure);
    if (layer == NULL || write->kind == OB_WRITE_REMOVE)
        return layer != NULL;
    if (!ob_spec_check(write->name, &layer->spec, &write->spec, write->has_rows, failure))
        return false;
    if (!ob_rule_takes(&write->rule, layer->spec.type))
        return ob_fail(failure, OB_STORE_UNSUPPORTED,
                       "\"%.200s\" is %s, but that update takes float16, bfloat16, float32 or float64%s", write->name,
                       ob_type_name(layer->spec.type),
                       write->rule.kind == OB_UPDATE_ADD ? ", or integers with no scale" : "");
    return !write->has_rows || check_rows(write, &layer->spec, shard, failure);
}

bool ob_batch_check(ob_space *space, const ob_batch *batch, ob_shard shard, ob_failure *failure)
{
    pthread_rwlock_rdlock(&space->lock);
    bool is_valid = ob_space_check_shard(space, shard, failure);
    for (const ob_write *each = batch->first; is_valid && each != NULL; each = each->next)
        is_valid = ob_write_check(space, each, shard, failure);
    pthread_rwlock_unlock(&space->lock);
    return is_valid;
}
