/* Resource accounting for one key: how much GPU and host memory its sessions hold, their traffic, and the key's limits.
 * It lies in memory that the supervisor shares with all of that key's workers. Each worker writes its own `ob_account`,
 * and the supervisor wipes that when the worker has died. */
#pragma once

#include <stdatomic.h>
#include <stdbool.h>
#include <stdint.h>

#include "base/compiler.h"

enum {
    OB_MAX_SESSIONS = 1024,
    OB_MAX_GPUS = 64,
    OB_GPU_NAME_SIZE = sizeof "GPU-01234567-0123-0123-0123-0123456789ab",
};

enum { OB_STORING_GRACE_MS = 5000 };

typedef enum ob_rest { OB_AWAKE, OB_PARKED, OB_WAITING_FOR_ROOM } ob_rest;

typedef enum ob_mobility { OB_NO_STANDBY, OB_HAS_STANDBY, OB_MOVING, OB_MOVED, OB_ARRIVING } ob_mobility;

/* After a restart, workers of several releases may share an accounting. So a new member goes last before `spare`, has a
 * line in supervisor/shared_layouts.c, and is zero for an older worker. */
typedef struct __attribute__((aligned(4096))) ob_account {
    _Atomic uint64_t received; /* bytes, written by the receiving thread */
    _Atomic bool has_no_slot;  /* from the supervisor: while it was cut, another took its place among the key's */
    OB_CACHE_ALIGNED _Atomic uint64_t sent;
    OB_CACHE_ALIGNED _Atomic uint64_t memory; /* bytes on GPUs, or parked */
    _Atomic bool is_set_aside;                /* parked for a cut: until it wakes, `memory` leaves the limit alone */
    _Atomic uint64_t host_memory;             /* bytes that the worker has counted */
    _Atomic uint64_t host_overhead;           /* from the supervisor: what else the process holds */
    _Atomic int64_t wanted_at;                /* from the supervisor: when another session last lacked its memory */
    _Atomic int64_t stayed_at;                /* when it last could not park during a cut; 0 while it tries */
    _Atomic int64_t stops_at;                 /* from the supervisor: when its drain ends, or 0 */
    _Atomic uint32_t room_answer;             /* from the supervisor: see room.h */
    _Atomic int64_t active_at, cut_at;        /* on `ob_now`'s clock; `cut_at` is 0 while connected */
    _Atomic uint32_t rest;
    _Atomic bool is_storing;  /* it has pieces for the cache, and so may outlast its session by OB_STORING_GRACE_MS */
    _Atomic uint64_t devices; /* a bit for each of `device_names` that holds something */
    char device_names[OB_MAX_GPUS][OB_GPU_NAME_SIZE];
    _Atomic uint64_t device_memory[OB_MAX_GPUS];
    _Atomic uint64_t headroom[OB_MAX_GPUS]; /* the part of that which is only held ahead */
    _Atomic uint64_t spares;                /* at most this much more is, in spare blocks on any device */
    _Atomic uint64_t spare_chunks;          /* the same, of its pools' arenas */
    _Atomic int64_t
        recalled_at; /* from the supervisor: when another session first lacked those; 0 once they are gone */
    _Atomic uint32_t worker_pid, client_pid; /* of a CUDA session; `worker_pid` is written last */
    _Atomic uint64_t client_pid_space;       /* where `client_pid` means something */
    char end_reason[160];                    /* from the supervisor: why it is ending the session */
    _Atomic uint32_t mobility;               /* an ob_mobility */
    _Atomic uint32_t moves_asked;            /* from the supervisor */
    _Atomic uint32_t moves_failed;           /* each after `move_failure` was written */
    char move_obstacle[120], move_failure[256];
    char spare[64]; /* with the padding after it, which keeps the size the same */
} ob_account;

typedef struct ob_accounting {
    _Atomic uint64_t memory_limit, host_limit; /* 0: none */
    _Atomic uint32_t account_count;            /* no later account has been used */
    ob_account accounts[OB_MAX_SESSIONS];
} ob_accounting;

/* For the supervisor. Null, with errno set, on failure. */
ob_accounting *ob_accounting_create(int *fd);
ob_accounting *ob_accounting_map(int fd);
void ob_accounting_destroy(ob_accounting *accounting, int fd);

/* What counts against the key's two limits. */
static inline uint64_t ob_account_counted_memory(const ob_account *account)
{
    return account->is_set_aside ? 0 : account->memory;
}

static inline uint64_t ob_account_host_memory(const ob_account *account)
{
    return account->host_memory + account->host_overhead;
}

static inline uint64_t ob_account_headroom(const ob_account *account)
{
    uint64_t bytes = 0;
    for (size_t i = 0; i < OB_MAX_GPUS; i++)
        bytes += account->headroom[i];
    return bytes;
}

/* The GPU memory that counts, in all accounts. */
uint64_t ob_accounting_total(const ob_accounting *accounting);

/* For a worker: takes over `fd`, and makes account `index` its own. */
bool ob_accounting_join(int fd, unsigned index);

extern ob_account *ob_own_account;
const ob_accounting *ob_accounting_own(void);

/* The key's limit, as it is now, and what its sessions hold. */
uint64_t ob_accounting_limit(void);
uint64_t ob_accounting_used(void);

/* The same without their headroom, which programs are to see as free. */
uint64_t ob_accounting_allocated(void);

/* Adds to this worker's account, unless that would take the key over its limit. */
bool ob_accounting_charge(uint64_t bytes);

/* By how much the key would pass its limit with `bytes` more. */
uint64_t ob_accounting_lack(uint64_t bytes);

/* Makes an account that was set aside count again. Returns by how much that would pass the limit instead, or 0. */
uint64_t ob_accounting_take_back(void);

/* The same for host memory. */
uint64_t ob_accounting_host_limit(void);
bool ob_accounting_charge_host(uint64_t bytes);
uint64_t ob_accounting_host_lack(uint64_t bytes);

/* For a counter that one thread writes at a time. */
static inline void ob_account_add(_Atomic uint64_t *counter, uint64_t bytes)
{
    atomic_store_explicit(counter, atomic_load_explicit(counter, memory_order_relaxed) + bytes, memory_order_relaxed);
}
