/* Writeback saves spaces to the disk in the background. A space with unsaved writes has a thread, which now and then
 * makes a pass: it pins the newest version, and writes what has changed, or all of it if that is hardly more. Once
 * the files of changes have piled up, a second thread compacts them into a new snapshot, while the passes go on.
 *
 * A write is acknowledged at once if, at the speed that the disk has shown, it will be saved well within the
 * service's `save_within`. Else its reply waits. */
#pragma once

#include <pthread.h>
#include <stdatomic.h>
#include <sys/queue.h>

#include "base/clock.h"
#include "store/tensor.h"

#define OB_USUAL_SAVE_WITHIN (5 * OB_SECOND)

typedef struct ob_space ob_space;
typedef struct ob_batch ob_batch;
typedef struct ob_pin ob_pin;

/* What the writeback threads of a service share. */
typedef struct ob_disk {
    _Atomic int64_t save_within; /* nanoseconds */
    atomic_bool has_lost;        /* a writeback thread has ended with writes unsaved */

    pthread_mutex_t lock; /* guards the rest, and every ob_writeback. Taken before the service's */
    pthread_cond_t save_ended;
    LIST_HEAD(, ob_save) saves; /* those under way */
    uint64_t saves_begun;
    uint64_t backlog;   /* the bytes that wait to be written, or are being written */
    unsigned streams;   /* among how many threads */
    double bytes, time; /* of recent large saves */
    bool has_said_slow;
} ob_disk;

/* Of one space. A time of 0 is none. */
typedef struct ob_writeback {
    pthread_cond_t changed;
    bool is_running, is_compacting, is_flagged; /* the last: see `ob_files_flag_unsaved` */
    unsigned writers;                           /* that are committing, or about to */
    unsigned room_waiters, pauses;              /* see `ob_writeback_pause` */
    bool is_urgent, is_awaited;                 /* the second: a client waits to hear that all is saved */
    uint64_t passes_begun, passes_ended;
    uint64_t saved_version, passed_version; /* a snapshot moves only the first */
    uint64_t waiting_bytes;                 /* for the next pass */
    int64_t written_at;
    int64_t waiting_since, passing_since; /* the oldest write that is for the next pass, and for this one */
    int64_t pass_began_at, pass_should_take, failed_at, compaction_failed_at;
    ob_failure failure, compaction_failure; /* of the last try */
} ob_writeback;

/* As `ob_batch_commit`, and sees to its saving. Refuses what could not be saved, unless it only removes. */
bool ob_writeback_commit(ob_store_service *service, ob_space *space, ob_batch *batch, ob_shard shard, uint64_t *version,
                         ob_failure *failure);

/* Waits until a write may be acknowledged; with `is_strict`, until it is saved. Fails with UNSAVED. */
bool ob_writeback_await(ob_store_service *service, ob_space *space, uint64_t version, bool is_strict,
                        ob_failure *failure);

/* Waits until that version is saved, and the folder no longer says that it may not be. */
bool ob_writeback_sync(ob_store_service *service, ob_space *space, uint64_t version, ob_failure *failure);

/* Writes the snapshot that a client has asked for. */
bool ob_writeback_snapshot(ob_store_service *service, ob_space *space, const ob_pin *pin, ob_failure *failure);

/* What a save pins may take the memory that a write needs. If `failure` says FULL, this evicts stale clients that hold
 * some, waits for such saves, and keeps the space from starting another until `ob_writeback_resume`. It then clears the
 * failure, and returns true. */
bool ob_writeback_pause(ob_store_service *service, ob_space *space, ob_failure *failure);
void ob_writeback_resume(ob_store_service *service, ob_space *space);
