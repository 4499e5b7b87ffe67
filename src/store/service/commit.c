/* Committing a batch, which makes it the next version of its space. A commit first plans each tensor's change, which
 * may fail and leaves no trace, and then makes them all, which cannot. */
#include <stdlib.h>
#include <string.h>

#include "base/clock.h"
#include "store/service/arithmetic.h"
#include "store/service/batch.h"

enum { LOOK_AHEAD = 8 };

typedef struct ordered {
    ob_write *write;
    size_t order;
} ordered;

/* All that a batch does to one tensor. */
typedef struct change {
    const ordered *writes;
    size_t write_count;
    ob_stored_tensor *stored;
    ob_layer *value, *state; /* new layers; null where the newest is written in place */
    ob_part part;
    bool is_sparse;
    const uint8_t **sources; /* for a sparse one, grouped by row */
    ob_row_set rows;
    uint32_t *ends; /* of each row's sources */
} change;

static int compare_writes(const void *left, const void *right)
{
    const ordered *a = left, *b = right;
    int order = strcmp(a->write->name, b->write->name);
    return order != 0 ? order : (a->order > b->order) - (a->order < b->order);
}

/* A dense write among sparse ones counts as all the rows. */
static size_t rows_in(const change *plan, const ob_write *write)
{
    return write->has_rows ? ob_write_row_count(write) : (size_t)plan->part.rows;
}

static int64_t row_of(const change *plan, const ob_write *write, size_t index)
{
    return write->has_rows ? ((const int64_t *)write->ids.bytes)[index] - plan->part.first_row : (int64_t)index;
}

/* A counting sort, which keeps each row's sources in the order in which they were sent. */
static bool group_by_row(change *plan, size_t row_size)
{
    size_t total = 0;
    for (size_t w = 0; w < plan->write_count; w++)
        total += rows_in(plan, plan->writes[w].write);
    if (total > OB_MAX_ROW_SET || !ob_row_set_reserve(&plan->rows, total) ||
        (plan->ends = calloc(total + 1, sizeof *plan->ends)) == NULL ||
        (plan->sources = malloc((total + 1) * sizeof *plan->sources)) == NULL)
        return false;
    for (size_t w = 0; w < plan->write_count; w++) {
        for (size_t i = 0, count = rows_in(plan, plan->writes[w].write); i < count; i++)
            plan->ends[ob_row_set_add(&plan->rows, row_of(plan, plan->writes[w].write, i)) + 1]++;
    }
    for (size_t i = 0; i < plan->rows.count; i++)
        plan->ends[i + 1] += plan->ends[i]; /* each is a start for now, and filling moves it to its end */
    for (size_t w = 0; w < plan->write_count; w++) {
        const ob_write *write = plan->writes[w].write;
        for (size_t i = 0, count = rows_in(plan, write); i < count; i++)
            plan->sources[plan->ends[ob_row_set_find(&plan->rows, row_of(plan, write, i))]++] =
                write->data.bytes + i * row_size;
    }
    return true;
}

static bool list_sources(change *plan)
{
    plan->sources = malloc((plan->write_count + 1) * sizeof *plan->sources);
    for (size_t w = 0; plan->sources != NULL && w < plan->write_count; w++)
        plan->sources[w] = plan->writes[w].write->data.bytes;
    return plan->sources != NULL;
}

/* Sets `*made` if `newest`, of `size` bytes, cannot be written in place. */
static bool make_writable(ob_space *space, const change *plan, ob_layer *newest, bool is_state, size_t size,
                          ob_layer **made, ob_failure *failure)
{
    bool is_pinned = ob_space_is_pinned(space, is_state, newest->version, UINT64_MAX);
    if (!is_pinned && newest->kind == OB_LAYER_WHOLE)
        return true;
    if (!is_pinned && plan->is_sparse)
        return ob_layer_reserve(&space->account, newest, &plan->rows, failure);
    *made = ob_layer_new(&space->account, plan->is_sparse ? OB_LAYER_PATCH : OB_LAYER_WHOLE, &newest->spec, failure);
    if (*made == NULL)
        return false;
    if (plan->is_sparse)
        return ob_layer_reserve(&space->account, *made, &plan->rows, failure);
    if (!ob_block_make(&space->account, size, false, &(*made)->block, failure))
        return false;
    ob_layer_copy(newest, 0, size, (*made)->block.bytes);
    return true;
}

static bool plan_state(ob_space *space, change *plan, ob_failure *failure)
{
    ob_spec spec = plan->stored->value->spec;
    spec.type = ob_rule_state_type(spec.type);
    size_t size = plan->part.size * (spec.type.bits / plan->stored->value->spec.type.bits);
    ob_layer *newest = ob_layer_at(plan->stored->state, UINT64_MAX);
    if (newest != NULL)
        return make_writable(space, plan, newest, true, size, &plan->state, failure);
    if (ob_spec_size(&spec) == SIZE_MAX)
        return ob_fail(failure, OB_STORE_INVALID, "\"%.200s\" is too large for Adagrad", plan->stored->name);
    return (plan->state = ob_layer_new(&space->account, OB_LAYER_WHOLE, &spec, failure)) != NULL &&
           ob_block_make(&space->account, size, true, &plan->state->block, failure);
}

static bool plan_update(ob_space *space, change *plan, ob_shard shard, ob_failure *failure)
{
    ob_layer *newest = plan->stored->value;
    const ob_rule *rule = &plan->writes->write->rule;
    plan->part = ob_part_of(plan->stored->name, &newest->spec, shard);
    for (size_t w = 0; w < plan->write_count; w++) {
        const ob_rule *other = &plan->writes[w].write->rule;
        plan->is_sparse |= plan->writes[w].write->has_rows;
        if (other->kind != rule->kind || other->learning_rate != rule->learning_rate ||
            other->epsilon != rule->epsilon || other->scale != rule->scale)
            return ob_fail(failure, OB_STORE_MISMATCH,
                           "one round sent \"%.200s\" with different rules, learning rates or scales; use the same",
                           plan->stored->name);
    }
    if (!(plan->is_sparse ? group_by_row(plan, ob_spec_row_size(&newest->spec)) : list_sources(plan)))
        return ob_fail_exhausted(failure);
    return make_writable(space, plan, newest, false, plan->part.size, &plan->value, failure) &&
           (rule->kind != OB_UPDATE_ADAGRAD || plan_state(space, plan, failure));
}

static bool plan_change(ob_space *space, change *plan, ob_shard shard, ob_failure *failure)
{
    const ob_write *first = plan->writes->write;
    for (size_t w = 0; w < plan->write_count; w++) {
        if (!ob_write_check(space, plan->writes[w].write, shard, failure))
            return false;
        if (plan->writes[w].write->kind != OB_WRITE_UPDATE && plan->write_count > 1)
            return ob_fail(failure, OB_STORE_INVALID, "one call names \"%.200s\" twice", first->name);
    }
    if ((plan->stored = ob_space_find(space, first->name)) == NULL &&
        (plan->stored = ob_space_add(space, first->name, failure)) == NULL)
        return false;
    if (first->kind == OB_WRITE_UPDATE)
        return plan_update(space, plan, shard, failure);
    ob_layer_kind kind = first->kind == OB_WRITE_REPLACE ? OB_LAYER_WHOLE : OB_LAYER_ABSENT;
    return (plan->value = ob_layer_new(&space->account, kind, &first->spec, failure)) != NULL &&
           (plan->stored->state == NULL ||
            (plan->state = ob_layer_new(&space->account, OB_LAYER_ABSENT, &first->spec, failure)) != NULL);
}

static void push(ob_layer **newest, ob_layer **made, uint64_t version)
{
    if (*made != NULL) {
        (*made)->older = *newest;
        *newest = *made;
        *made = NULL;
    }
    (*newest)->version = version;
}

static void update_rows(const change *plan, const ob_rule *rule, ob_layer *value, ob_layer *state)
{
    size_t row_size = ob_spec_row_size(&value->spec), state_size = state != NULL ? ob_spec_row_size(&state->spec) : 0;
    const int64_t *ids = plan->rows.ids;
    for (size_t i = 0, start = 0; i < plan->rows.count; start = plan->ends[i++]) {
        if (i + LOOK_AHEAD < plan->rows.count && value->kind == OB_LAYER_WHOLE)
            __builtin_prefetch(value->block.bytes + (size_t)ids[i + LOOK_AHEAD] * row_size, 1);
        ob_rule_apply(rule, value->spec.type, ob_layer_writable_row(value, ids[i], row_size),
                      state != NULL ? ob_layer_writable_row(state, ids[i], state_size) : NULL, plan->sources + start,
                      plan->ends[i] - start, row_size);
    }
}

static void make_change(ob_space *space, change *plan, uint64_t version, uint64_t put_id)
{
    ob_write *write = plan->writes->write;
    ob_stored_tensor *stored = plan->stored;
    bool has_state = write->kind == OB_WRITE_UPDATE ? write->rule.kind == OB_UPDATE_ADAGRAD : plan->state != NULL;
    space->tensor_count -= ob_layer_at(stored->value, UINT64_MAX) != NULL;
    space->tensor_count += write->kind != OB_WRITE_REMOVE;
    uint64_t weight = ob_stored_tensor_file_size(stored);
    put_id ^= write->kind == OB_WRITE_UPDATE ? stored->value->put_id : 0;
    push(&stored->value, &plan->value, version);
    stored->value->put_id = put_id;
    if (has_state)
        push(&stored->state, &plan->state, version);
    if (write->kind != OB_WRITE_UPDATE) {
        stored->value->block = write->data;
        write->data = (ob_block){0};
    } else if (plan->is_sparse) {
        update_rows(plan, &write->rule, stored->value, has_state ? stored->state : NULL);
    } else {
        ob_rule_apply(&write->rule, stored->value->spec.type, stored->value->block.bytes,
                      has_state ? stored->state->block.bytes : NULL, plan->sources, plan->write_count, plan->part.size);
    }
    space->size += ob_stored_tensor_file_size(stored) - weight;
    if (space->is_persistent)
        ob_unsaved_note(space, stored, plan->is_sparse ? &plan->rows : NULL, (size_t)plan->part.rows);
}

static void end_change(ob_space *space, change *plan)
{
    ob_layer_free(&space->account, plan->value);
    ob_layer_free(&space->account, plan->state);
    ob_row_set_free(&plan->rows);
    free(plan->sources);
    free(plan->ends);
    if (plan->stored != NULL)
        ob_space_prune(space, plan->stored);
}

static size_t group_by_name(const ob_batch *batch, ordered *writes, change *changes)
{
    size_t count = 0, change_count = 0;
    for (ob_write *each = batch->first; each != NULL; each = each->next, count++)
        writes[count] = (ordered){each, count};
    qsort(writes, count, sizeof *writes, compare_writes);
    for (size_t i = 0; i < count; i++) {
        if (i == 0 || strcmp(writes[i].write->name, writes[i - 1].write->name) != 0)
            changes[change_count++] = (change){.writes = &writes[i]};
        changes[change_count - 1].write_count++;
    }
    return change_count;
}

/* Versions start from the clock's microseconds, and never come faster than those, so the next start is past them all.
 */
static uint64_t take_version(ob_space *space, uint64_t least)
{
    int64_t now;
    while ((now = ob_now()) - space->committed_at < OB_MICROSECOND)
        continue;
    space->committed_at = now;
    return ob_max(ob_space_next_version(space), ob_min(least, OB_LAST_VERSION / 2));
}

bool ob_batch_commit(ob_space *space, ob_batch *batch, ob_shard shard, uint64_t *version, ob_failure *failure)
{
    ordered *writes = malloc((batch->count + 1) * sizeof *writes);
    change *changes = malloc((batch->count + 1) * sizeof *changes);
    bool succeeds = (writes != NULL && changes != NULL) || ob_fail_exhausted(failure);
    size_t count = writes != NULL && changes != NULL ? group_by_name(batch, writes, changes) : 0;
    pthread_rwlock_wrlock(&space->lock);
    succeeds = succeeds && ob_space_check_shard(space, shard, failure);
    for (size_t i = 0; succeeds && i < count; i++)
        succeeds = plan_change(space, &changes[i], shard, failure);
    if (succeeds) {
        *version = take_version(space, batch->least_version);
        for (size_t i = 0; i < count; i++)
            make_change(space, &changes[i], *version, batch->put_id);
        space->shard = shard;
        space->put_id = batch->put_id != 0 ? batch->put_id : space->put_id;
        space->version = *version;
    }
    for (size_t i = 0; i < count; i++)
        end_change(space, &changes[i]);
    pthread_rwlock_unlock(&space->lock);
    free(changes);
    free(writes);
    return succeeds;
}
