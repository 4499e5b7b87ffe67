/* A batch is the writes of one request, or of one training round, once their bytes have all arrived. It is committed
 * whole, as one version of its space. */
#pragma once

#include "store/service/space.h"

typedef enum ob_write_kind { OB_WRITE_REPLACE, OB_WRITE_REMOVE, OB_WRITE_UPDATE } ob_write_kind;

typedef struct ob_write {
    struct ob_write *next;
    ob_write_kind kind;
    ob_rule rule;
    ob_spec spec; /* as it was given */
    bool has_rows;
    ob_block ids, data;
    char name[];
} ob_write;

/* All zeroes is an empty one. */
typedef struct ob_batch {
    ob_write *first, *last;
    size_t count;
    uint64_t put_id;        /* 0: the space keeps its own */
    uint64_t least_version; /* keeps several servers at the same numbers */
} ob_batch;

/* With no blocks yet. */
ob_write *ob_batch_add(ob_memory_account *account, ob_batch *batch, const char *name, ob_write_kind kind,
                       ob_failure *failure);

/* Leaves `from` empty. */
void ob_batch_append(ob_batch *to, ob_batch *from);
void ob_batch_clear(ob_memory_account *account, ob_batch *batch);

/* Whether it could be committed now, memory aside. */
bool ob_batch_check(ob_space *space, const ob_batch *batch, ob_shard shard, ob_failure *failure);

/* All of it, as one version, or none. Updates of one tensor are summed in the batch's order. The caller clears it, and
 * wakes those who wait. */
bool ob_batch_commit(ob_space *space, ob_batch *batch, ob_shard shard, uint64_t *version, ob_failure *failure);

/* For commit.c. The caller holds the space's lock. */
bool ob_write_check(const ob_space *space, const ob_write *write, ob_shard shard, ob_failure *failure);

static inline size_t ob_write_row_count(const ob_write *write)
{
    return write->ids.size / sizeof(int64_t);
}
