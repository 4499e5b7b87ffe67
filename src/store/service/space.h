/* A set of named tensors with one sequence of versions. */
#pragma once

#include <pthread.h>
#include <sys/queue.h>

#include "base/table.h"
#include "store/message.h"
#include "store/service/history.h"

#define OB_STATE_PREFIX "__adagrad__/" /* of the optimiser's tensors in a snapshot */

enum { OB_MAX_OWNER_ID = 64, OB_MAX_STEM = 64 };

typedef struct ob_guest ob_guest;

typedef struct ob_named {
    struct ob_named *same_hash;
    LIST_ENTRY(ob_named) entry, layered_entry;
    bool is_layered;
    ob_layer *value, *state; /* their newest layers; the state is Adagrad's */
    char name[];
} ob_named;

typedef struct ob_pin {
    LIST_ENTRY(ob_pin) entry;
    uint64_t version, mark;
    bool keeps_state;
} ob_pin;

typedef struct ob_share {
    char key_name[OB_STORE_MAX_LABEL + 1];
    ob_store_access access;
} ob_share;

typedef struct ob_space {
    LIST_ENTRY(ob_space) entry; /* this and the next three are guarded by the service's lock */
    size_t visitors;
    bool is_read, is_being_read; /* from its files */
    char owner_name[OB_STORE_MAX_LABEL + 1];
    char owner_id[OB_MAX_OWNER_ID + 1];
    char stem[OB_MAX_STEM]; /* stands for its name, in the names of its files too */
    ob_purse purse;

    pthread_rwlock_t lock; /* guards what follows */
    _Atomic uint64_t version;
    uint64_t mark, seed, tensor_count;
    ob_shard shard; /* binding while it has tensors */
    ob_table index;
    LIST_HEAD(, ob_named) tensors, layered; /* the second: those with more than one layer */
    pthread_mutex_t pin_lock;               /* lets those who only hold `lock` to read add or remove a pin */
    LIST_HEAD(, ob_pin) pins;

    pthread_mutex_t meeting; /* guards what follows. Taken before `lock` */
    LIST_HEAD(, ob_guest) guests;
    struct ob_group *group;
    TAILQ_HEAD(, ob_guest) committers; /* the first holds OB_VERB_LOCK */

    pthread_mutex_t share_lock;
    ob_share *shares;
    size_t share_count;

    pthread_mutex_t snapshot_lock;
    uint64_t saved_version;
    bool is_saved;
} ob_space;

ob_space *ob_space_new(ob_budget *budget, const char *owner_id, const char *stem);
void ob_space_clear(ob_space *space);
void ob_space_free(ob_space *space);

/* The caller holds the lock, from here to `ob_space_pin`. */

ob_named *ob_space_find(const ob_space *space, const char *name);

/* Fails with NOT_FOUND. */
ob_layer *ob_space_find_at(const ob_space *space, const char *name, uint64_t version, ob_named **named,
                           ob_failure *failure);

/* With no layers: `ob_space_tidy` removes it again unless it has got one. */
ob_named *ob_space_add(ob_space *space, const char *name, ob_failure *failure);

/* Drops the layers that no pin sees, and then the tensor itself if it has none. */
void ob_space_tidy(ob_space *space, ob_named *named);

bool ob_space_is_pinned(const ob_space *space, bool for_state, uint64_t first, uint64_t end);
bool ob_space_check_shard(const ob_space *space, ob_shard shard, ob_failure *failure);

void ob_space_pin(ob_space *space, ob_pin *pin, bool keeps_state);
void ob_space_unpin(ob_space *space, ob_pin *pin);

/* The tensors that a version has and whose names start with `prefix`, sorted. The caller holds the lock, and frees the
 * array, whose tensors last while the version is pinned. */
ob_named **ob_space_list(const ob_space *space, uint64_t version, const char *prefix, size_t *count);
