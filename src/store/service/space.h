/* A space is a set of named tensors with one sequence of versions: each write makes the next version of the whole
 * space. A pin keeps one version readable while later writes go on. Each lock below says what it guards. */
#pragma once

#include <pthread.h>
#include <sys/queue.h>

#include "base/table.h"
#include "store/message.h"
#include "store/service/history.h"
#include "store/service/unsaved.h"
#include "store/service/writeback.h"

#define OB_STATE_PREFIX "__adagrad__/" /* of the optimiser's tensors in a snapshot */
#define OB_LAST_VERSION ((uint64_t)INT64_MAX)

enum { OB_MAX_OWNER_ID = 64, OB_MAX_STEM = 64 };

typedef struct ob_client ob_client;

typedef struct ob_stored_tensor {
    struct ob_stored_tensor *same_hash;
    LIST_ENTRY(ob_stored_tensor) entry, layered_entry, unsaved_entry;
    bool is_layered;
    ob_layer *value, *state; /* their newest layers; the state is Adagrad's */
    ob_unsaved unsaved, being_saved;
    char name[];
} ob_stored_tensor;

static inline bool ob_stored_tensor_is_unsaved(const ob_stored_tensor *stored)
{
    return stored->unsaved.bytes > 0 || stored->being_saved.bytes > 0;
}

/* All but the first keep Adagrad's sums too. */
typedef enum ob_pin_purpose { OB_PIN_READ, OB_PIN_SNAPSHOT, OB_PIN_WRITEBACK } ob_pin_purpose;

typedef struct ob_pin {
    LIST_ENTRY(ob_pin) entry;
    uint64_t version, put_id, size, tensor_count;
    ob_shard shard;
    ob_pin_purpose purpose;
} ob_pin;

typedef struct ob_share {
    char key_name[OB_STORE_MAX_LABEL + 1];
    char key_id[OB_MAX_OWNER_ID + 1]; /* empty until a key has had that name */
    ob_store_access access;
} ob_share;

/* What files.c knows of a space's files. The whole one is the snapshot, unless another has been put aside. */
typedef struct ob_files {
    pthread_mutex_t whole_lock; /* held while a whole one is written. Guards what follows */
    _Atomic uint64_t whole_version, whole_size;
    uint64_t snapshot_version, snapshot_size;
    bool has_aside;

    pthread_mutex_t lock; /* guards what follows. No other is taken under it */
    ob_buffer changes;
    uint64_t changes_size;
} ob_files;

typedef struct ob_space {
    LIST_ENTRY(ob_space) entry; /* this and the next three are guarded by the service's lock */
    size_t references;
    bool is_read, is_being_read; /* from its files */
    char owner_name[OB_STORE_MAX_LABEL + 1];
    char owner_id[OB_MAX_OWNER_ID + 1];
    char stem[OB_MAX_STEM];            /* stands for its name, in the names of its files too */
    char name[OB_STORE_MAX_LABEL + 1]; /* empty until a client has come */
    ob_store_service *service;
    ob_memory_account account;
    bool is_persistent;     /* in a folder */
    _Atomic time_t lost_at; /* when it was found to have lost writes; or 0 */

    pthread_rwlock_t lock; /* guards what follows */
    _Atomic uint64_t version;
    uint64_t least_version; /* for the next write */
    int64_t committed_at;
    uint64_t put_id, seed, tensor_count;
    _Atomic uint64_t size, unsaved_bytes, being_saved_bytes; /* as `ob_stored_tensor_file_size` counts */
    LIST_HEAD(, ob_stored_tensor) unsaved;
    ob_shard shard; /* binding while it has tensors */
    ob_table index;
    LIST_HEAD(, ob_stored_tensor) tensors, layered; /* the second: those with more than one layer */
    pthread_mutex_t pin_lock;                       /* lets those who only hold `lock` to read add or remove a pin */
    LIST_HEAD(, ob_pin) pins;

    pthread_mutex_t clients_lock; /* guards what follows. Taken before any other lock */
    LIST_HEAD(, ob_client) clients;
    struct ob_group *group;
    TAILQ_HEAD(, ob_client) committers; /* the first holds OB_OPCODE_LOCK */

    pthread_mutex_t share_lock;
    ob_share *shares;
    size_t share_count;

    ob_writeback writeback;
    ob_files files;
} ob_space;

ob_space *ob_space_new(ob_store_quota *quota, ob_key_quota *key, const char *owner_id, const char *stem);
void ob_space_clear(ob_space *space);
void ob_space_free(ob_space *space);

/* Whether snapshots need a tensor's name for themselves. */
bool ob_name_is_reserved(const char *name);

/* The caller holds the lock, from here to `ob_space_pin`. */

uint64_t ob_space_next_version(const ob_space *space);
ob_stored_tensor *ob_space_find(const ob_space *space, const char *name);

/* Fails with NOT_FOUND. */
ob_layer *ob_space_find_at(const ob_space *space, const char *name, uint64_t version, ob_stored_tensor **stored,
                           ob_failure *failure);

/* With no layers: `ob_space_prune` removes it again unless it has got one. */
ob_stored_tensor *ob_space_add(ob_space *space, const char *name, ob_failure *failure);

/* Drops the layers that no pin sees, and then the tensor itself if it has none and that is saved. */
void ob_space_prune(ob_space *space, ob_stored_tensor *stored);

bool ob_space_is_pinned(const ob_space *space, bool for_state, uint64_t first, uint64_t end);
bool ob_space_check_shard(ob_space *space, ob_shard shard, ob_failure *failure);

void ob_space_pin(ob_space *space, ob_pin *pin, ob_pin_purpose purpose);
void ob_space_unpin(ob_space *space, ob_pin *pin);

/* The tensors that a version has and whose names start with `prefix`, sorted. The caller holds the lock, and frees the
 * array, whose tensors last while the version is pinned. */
ob_stored_tensor **ob_space_list(const ob_space *space, uint64_t version, const char *prefix, size_t *count);
