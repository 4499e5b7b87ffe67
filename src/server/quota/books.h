/* The inside of the quota. Functions expect `ob_books_lock` held, unless they say otherwise. It is never held across a
 * call that waits for the GPU. */
#pragma once

#include <pthread.h>

#include "base/table.h"
#include "server/core/accounting.h"
#include "server/core/room.h"
#include "server/quota/quota.h"

#define OB_MIB (UINT64_C(1) << 20)

extern pthread_mutex_t ob_books_lock;
extern ob_driver_functions ob_unmetered;

static inline void ob_books_unlock(const int *guard)
{
    (void)guard;
    pthread_mutex_unlock(&ob_books_lock);
}

/* Holds the lock until the enclosing block ends. */
#define OB_BOOKS_LOCKED()                                                                                              \
    int books_guard __attribute__((cleanup(ob_books_unlock), unused)) = pthread_mutex_lock(&ob_books_lock)

static inline bool ob_books_has_device(int device)
{
    return device >= 0 && device < OB_MAX_GPUS;
}

/* ---- books.c ---- */

/* In the place of a device, for the next four functions. */
enum { OB_HOST = -1 };

/* Where memory with that location lies. False if nowhere that the driver would accept. */
static inline bool ob_books_locate(CUmemLocation location, CUdevice *device)
{
    *device = location.type == CU_MEM_LOCATION_TYPE_DEVICE ? location.id : OB_HOST;
    return location.type != CU_MEM_LOCATION_TYPE_DEVICE || ob_books_has_device(location.id);
}

/* Counts `bytes` more, unless the key has no room even after all that can be given back has been. */
bool ob_books_take(CUdevice device, uint64_t bytes);

/* Whether the key is over its limit by `tolerated` at most. */
bool ob_books_is_within(CUdevice device, uint64_t tolerated);

/* Counts what has already happened. */
void ob_books_add(CUdevice device, uint64_t bytes);
void ob_books_subtract(CUdevice device, uint64_t bytes);

/* Whether `ob_books_take` would succeed for a GPU. */
bool ob_books_has_room(uint64_t bytes);

/* With `after_change`, always; else only for a key with a limit, and if the last time is a while ago. */
void ob_books_survey(bool after_change);

/* ---- contexts.c ---- */

/* A context that owns memory. A green context's is its device's primary one. */
typedef struct ob_place {
    struct ob_place *next;
    CUcontext context;
    CUdevice device;
    bool is_primary;
    uint64_t estimate; /* of what the driver takes for it */
} ob_place;

extern ob_place *ob_places;

/* Null if the thread has no context. */
ob_place *ob_place_current(void);

/* Reads the current context's limits again: a launch may have raised the size of the stack. */
void ob_place_estimate_current(void);

void ob_quota_install_contexts(void);

/* ---- blocks.c ---- */

typedef struct ob_pool ob_pool;

/* Remembers an allocation by its address or handle. It belongs to `place` or to `pool`. */
void ob_blocks_remember(uint64_t name, uint64_t size, ob_place *place, ob_pool *pool);
void ob_blocks_drop_all(const ob_place *place);
void ob_quota_install_blocks(void);

/* ---- pools.c, graphs.c ---- */

/* Count what the driver has in reserve; with `trim`, after having it give back what it can. */
void ob_pools_survey(bool trim);
void ob_graphs_survey(bool trim);

void ob_pool_note_free(ob_pool *pool, uint64_t size);

/* Whether a graph may have an allocation of this size. It counts from the graph's instantiation. */
bool ob_graphs_admit(uint64_t size);

void ob_quota_install_pools(void);
void ob_quota_install_graphs(void);

/* ---- headroom.c ---- */

/* The thread's allocation was promised: no limit refuses it, and it waits for nobody. */
extern _Thread_local bool ob_is_drawing;

/* What the driver would call free if there were no headroom, less what it does call free. Needs no lock. */
uint64_t ob_headroom_held(CUdevice device);

/* ---- mappings.c ---- */

void ob_quota_install_mappings(void);

/* ---- retries.c ---- */

enum { OB_CURRENT_DEVICE = -2 };

/* What the thread's call would lack if it failed now. `bytes` is what it asks of a device, or lacks of a limit. */
typedef struct ob_attempt {
    ob_resource lacks;
    CUdevice device;
    uint64_t bytes;
} ob_attempt;

extern _Thread_local ob_attempt ob_last_attempt;

void ob_quota_install_retries(void);
