#include "store/service/writeback.h"

#include <stdlib.h>

#include "base/log.h"
#include "store/service/batch.h"
#include "store/service/service.h"

#define TICK (50 * OB_MILLISECOND)
#define RETRY_INTERVAL OB_SECOND
#define COMPACTION_RETRY_INTERVAL (30 * OB_SECOND)
#define FLAG_LINGERS OB_SECOND /* so that a loop of writes does not pay for flagging after every pass */

/* Parts of `save_within`. A pass is timed to end at the first; a write that would be saved after the second waits. The
 * rest is for a disk that turns out slower than it was. */
#define PLANNED 0.5
#define TOLERATED 0.6

/* Of the files' size to the space's. */
#define COMPACTED_FROM 1.5
#define REFUSED_FROM 3.0

enum { WHOLE_UP_TO = 1 << 20, TIMED_FROM = 4 << 20 };

/* Until it has been timed, the disk counts as slow: 32 MiB a second. */
#define ASSUMED_BYTES (double)(2 << 20)
#define ASSUMED_TIME (OB_SECOND / 16.0)

typedef struct ob_save {
    LIST_ENTRY(ob_save) entry;
    ob_space *space;
    uint64_t number, version, bytes;
    int64_t began_at;
} ob_save;

/* Unless it says otherwise, a static function's caller holds the disk's lock. */

static bool is_best_saved_whole(uint64_t changed, uint64_t size)
{
    return size <= WHOLE_UP_TO || changed >= size - size / 4;
}

static uint64_t bytes_to_save(const ob_space *space, uint64_t changed)
{
    uint64_t size = space->size;
    return changed > 0 && is_best_saved_whole(changed, size) ? size : changed;
}

/* With an equal share of the disk for each stream. */
static int64_t time_to_write(const ob_disk *disk, uint64_t bytes)
{
    double ahead = (double)ob_min(ob_max(disk->backlog, bytes), bytes * ob_max(disk->streams, 1));
    double time = ahead * (disk->time + ASSUMED_TIME) / (disk->bytes + ASSUMED_BYTES);
    return time < (double)(INT64_MAX / 4) ? (int64_t)time : INT64_MAX / 4;
}

static void begin_save(ob_disk *disk, ob_save *save, ob_space *space, uint64_t bytes)
{
    *save = (ob_save){
        .space = space, .number = ++disk->saves_begun, .version = space->version, .bytes = bytes, .began_at = ob_now()};
    LIST_INSERT_HEAD(&disk->saves, save, entry);
    disk->backlog += bytes;
}

static void end_save(ob_disk *disk, ob_save *save, uint64_t written)
{
    LIST_REMOVE(save, entry);
    disk->backlog -= save->bytes;
    if (written >= TIMED_FROM) {
        disk->bytes = disk->bytes / 2 + (double)written;
        disk->time = disk->time / 2 + (double)(ob_now() - save->began_at);
    }
    pthread_cond_broadcast(&disk->save_ended);
}

static void set_waiting_bytes(ob_disk *disk, ob_writeback *writeback, uint64_t bytes)
{
    disk->backlog += bytes - writeback->waiting_bytes;
    writeback->waiting_bytes = bytes;
}

static void note_saved(ob_space *space, uint64_t version)
{
    ob_writeback *writeback = &space->writeback;
    writeback->saved_version = ob_max(writeback->saved_version, version);
    if (writeback->saved_version >= space->version)
        writeback->waiting_since = 0;
    pthread_cond_broadcast(&writeback->changed);
}

static bool is_ending(const ob_store_service *service, const ob_space *space)
{
    return service->is_shut_down || !space->account.key->is_listed;
}

/* ---- Whole files ---- */

/* Without the disk's lock. `pin` null: the newest version. */
static bool save_whole(ob_store_service *service, ob_space *space, const ob_pin *pin, ob_failure *failure)
{
    ob_disk *disk = &service->disk;
    ob_save save;
    ob_pin own;
    pthread_mutex_lock(&space->files.whole_lock);
    pthread_mutex_lock(&disk->lock);
    begin_save(disk, &save, space, space->size);
    disk->streams++;
    pthread_mutex_unlock(&disk->lock);
    if (pin == NULL) {
        pthread_rwlock_rdlock(&space->lock);
        ob_space_pin(space, &own, OB_PIN_WRITEBACK);
        pthread_rwlock_unlock(&space->lock);
    }
    uint64_t version = pin != NULL ? pin->version : own.version;
    bool succeeds = ob_files_write_whole(service, space, pin != NULL ? pin : &own, true, failure);
    if (pin == NULL)
        ob_space_unpin(space, &own);
    pthread_mutex_lock(&disk->lock);
    disk->streams--;
    end_save(disk, &save, 0);
    if (succeeds) {
        space->writeback.compaction_failed_at = 0;
        note_saved(space, version);
    }
    pthread_mutex_unlock(&disk->lock);
    pthread_mutex_unlock(&space->files.whole_lock);
    return succeeds;
}

static void leave(ob_store_service *service, ob_space *space)
{
    pthread_mutex_unlock(&service->disk.lock);
    ob_service_release_space(service, space);
    ob_service_note_thread_left(service);
}

static void *compact(void *argument)
{
    ob_space *space = argument;
    ob_store_service *service = space->service;
    ob_writeback *writeback = &space->writeback;
    ob_failure failure = {0};
    bool succeeds = save_whole(service, space, NULL, &failure);
    pthread_mutex_lock(&service->disk.lock);
    if (!succeeds && !is_ending(service, space)) {
        if (writeback->compaction_failed_at == 0)
            ob_log_with((ob_log_fields){.event = "store_unsaved"},
                        "warning: the changes to the space \"%s\" are saved, but no new snapshot of it: %s",
                        space->name, failure.message);
        writeback->compaction_failed_at = ob_now();
        writeback->compaction_failure = failure;
    }
    writeback->is_compacting = false;
    pthread_cond_broadcast(&service->disk.save_ended);
    leave(service, space);
    return NULL;
}

static void compact_if_due(ob_store_service *service, ob_space *space)
{
    ob_writeback *writeback = &space->writeback;
    if (!writeback->is_compacting && writeback->room_waiters == 0 && !is_ending(service, space) &&
        (writeback->compaction_failed_at == 0 ||
         ob_now() - writeback->compaction_failed_at > COMPACTION_RETRY_INTERVAL) &&
        (ob_files_exceed(space, COMPACTED_FROM) || ob_files_are_many(space)))
        writeback->is_compacting = ob_service_start_space_thread(service, space, "ob-store-merge", compact);
}

/* ---- Passes ---- */

/* Without the disk's lock. Returns how many bytes it wrote. */
static uint64_t write_newest(ob_store_service *service, ob_space *space, uint64_t *version, ob_failure *failure)
{
    ob_pin pin;
    uint64_t bytes;
    ob_changes changes = {space, &pin, .earlier = space->writeback.passed_version};
    pthread_rwlock_wrlock(&space->lock);
    ob_stored_tensor **taken = ob_unsaved_take(space, &changes.count, &bytes);
    ob_space_pin(space, &pin, OB_PIN_WRITEBACK);
    pthread_rwlock_unlock(&space->lock);
    changes.tensors = taken;
    *version = pin.version;
    if (taken == NULL) {
        ob_fail_exhausted(failure);
    } else if (pin.version <= space->files.whole_version) {
        bytes = 0;
    } else if (is_best_saved_whole(bytes, pin.size) && ob_snapshot_can_hold(&pin) &&
               pthread_mutex_trylock(&space->files.whole_lock) == 0) {
        ob_files_write_whole(service, space, &pin, false, failure);
        pthread_mutex_unlock(&space->files.whole_lock);
        bytes = pin.size;
    } else {
        ob_files_write_changes(service, &changes, failure);
    }
    ob_space_unpin(space, &pin);
    if (failure->result == OB_STORE_OK) {
        pthread_rwlock_wrlock(&space->lock);
        ob_unsaved_drop(space, taken, changes.count);
        pthread_rwlock_unlock(&space->lock);
    }
    free((void *)taken);
    return failure->result == OB_STORE_OK ? bytes : 0;
}

static void save_changes(ob_store_service *service, ob_space *space, ob_failure *failure)
{
    ob_disk *disk = &service->disk;
    ob_writeback *writeback = &space->writeback;
    ob_save save;
    uint64_t version, bytes = writeback->waiting_bytes;
    writeback->passing_since = writeback->passing_since != 0 ? writeback->passing_since : writeback->waiting_since;
    writeback->waiting_since = 0;
    writeback->pass_should_take = time_to_write(disk, bytes);
    writeback->pass_began_at = ob_now();
    set_waiting_bytes(disk, writeback, 0);
    begin_save(disk, &save, space, bytes);
    pthread_mutex_unlock(&disk->lock);
    uint64_t written = write_newest(service, space, &version, failure);
    pthread_mutex_lock(&disk->lock);
    end_save(disk, &save, written);
    writeback->pass_began_at = 0;
    if (failure->result != OB_STORE_OK)
        return;
    writeback->passing_since = 0;
    writeback->passed_version = version;
    note_saved(space, version);
    if (version >= space->version)
        set_waiting_bytes(disk, writeback, 0);
}

static bool has_work(const ob_space *space)
{
    return space->version > space->writeback.passed_version;
}

static bool needs_flag(const ob_store_service *service, const ob_writeback *writeback)
{
    return writeback->writers > 0 && !writeback->is_flagged && service->disk.save_within > 0;
}

static void unflag(ob_store_service *service, ob_space *space)
{
    space->writeback.is_flagged = false;
    pthread_mutex_unlock(&service->disk.lock);
    ob_files_unflag_unsaved(service, space);
    pthread_mutex_lock(&service->disk.lock);
}

static void note_outcome(ob_space *space, const ob_failure *failure)
{
    ob_writeback *writeback = &space->writeback;
    bool has_failed = failure->result != OB_STORE_OK;
    if (has_failed && writeback->failed_at == 0)
        ob_log_with((ob_log_fields){.event = "store_unsaved"},
                    "warning: the space \"%s\" cannot be saved, and takes no writes until it can: %s", space->name,
                    failure->message);
    writeback->failed_at = has_failed ? ob_now() : 0;
    writeback->failure = *failure;
}

static void make_pass(ob_store_service *service, ob_space *space)
{
    ob_writeback *writeback = &space->writeback;
    ob_failure failure = {0};
    bool is_awaited = writeback->is_awaited;
    writeback->is_urgent = writeback->is_awaited = false;
    writeback->passes_begun++;
    if (has_work(space))
        save_changes(service, space, &failure);
    if (failure.result == OB_STORE_OK && needs_flag(service, writeback)) {
        pthread_mutex_unlock(&service->disk.lock);
        bool is_flagged = ob_files_flag_unsaved(service, space, &failure);
        pthread_mutex_lock(&service->disk.lock);
        writeback->is_flagged = is_flagged;
    }
    if (is_awaited && writeback->is_flagged && writeback->writers == 0 && !has_work(space))
        unflag(service, space);
    note_outcome(space, &failure);
    writeback->passes_ended++;
    pthread_cond_broadcast(&writeback->changed);
    if (failure.result == OB_STORE_OK)
        compact_if_due(service, space);
}

static bool is_pass_due(const ob_store_service *service, const ob_space *space)
{
    const ob_writeback *writeback = &space->writeback;
    if (writeback->pauses > 0 && has_work(space))
        return false;
    if (writeback->is_urgent || !has_work(space))
        return writeback->is_urgent;
    if (writeback->failed_at != 0)
        return service->is_shut_down || ob_now() - writeback->failed_at > RETRY_INTERVAL;
    return is_ending(service, space) || (writeback->waiting_since == 0 && writeback->writers == 0) ||
           (writeback->waiting_since != 0 &&
            (double)(ob_now() - writeback->waiting_since + time_to_write(&service->disk, writeback->waiting_bytes)) >=
                PLANNED * (double)service->disk.save_within);
}

static void *run_writeback(void *argument)
{
    ob_space *space = argument;
    ob_store_service *service = space->service;
    ob_disk *disk = &service->disk;
    ob_writeback *writeback = &space->writeback;
    pthread_mutex_lock(&disk->lock);
    disk->streams++;
    for (bool was_last_try = false;;) {
        bool is_alone = writeback->writers == 0 && !writeback->is_urgent;
        bool is_idle = is_alone && !has_work(space);
        if ((is_idle && !writeback->is_flagged) || (is_alone && was_last_try && writeback->failed_at != 0))
            break;
        if (is_pass_due(service, space)) {
            was_last_try = service->is_shut_down;
            make_pass(service, space);
        } else if (is_idle && (is_ending(service, space) || ob_now() - writeback->written_at > FLAG_LINGERS)) {
            unflag(service, space);
        } else {
            ob_cond_wait_until(&writeback->changed, &disk->lock, ob_now() + TICK);
        }
    }
    if (space->version > writeback->saved_version) {
        disk->has_lost = true;
        ob_log_with((ob_log_fields){.event = "store_unsaved"},
                    "warning: the last writes to the space \"%s\" are lost: %s", space->name,
                    writeback->failure.message);
    }
    disk->streams--;
    writeback->is_running = false;
    leave(service, space);
    return NULL;
}

static void hurry(ob_writeback *writeback)
{
    writeback->is_urgent = true;
    pthread_cond_broadcast(&writeback->changed);
}

/* A whole one, which begins after this call. The writeback thread is running. */
static void await_pass(ob_disk *disk, ob_writeback *writeback)
{
    hurry(writeback);
    for (uint64_t next = writeback->passes_begun + 1; writeback->passes_ended < next;)
        pthread_cond_wait(&writeback->changed, &disk->lock);
}

/* ---- Writers ---- */

static bool refuse(const ob_space *space, const ob_failure *cause, ob_failure *failure)
{
    return ob_fail(failure, OB_STORE_DISK, "the space \"%s\" takes no writes until it can be saved: %s", space->name,
                   cause->message);
}

static bool admit(ob_store_service *service, ob_space *space, bool only_removes, ob_failure *failure)
{
    ob_writeback *writeback = &space->writeback;
    if (!writeback->is_running &&
        !(writeback->is_running = ob_service_start_space_thread(service, space, "ob-store-save", run_writeback)))
        return service->is_shut_down ? ob_fail(failure, OB_STORE_CLOSED, "the store is stopping")
                                     : ob_fail_exhausted(failure);
    if (needs_flag(service, writeback) || (writeback->failed_at != 0 && !only_removes))
        await_pass(&service->disk, writeback);
    if (needs_flag(service, writeback) || (writeback->failed_at != 0 && !only_removes))
        return refuse(space, &writeback->failure, failure);
    if (only_removes || writeback->compaction_failed_at == 0 || !ob_files_exceed(space, REFUSED_FROM))
        return true;
    compact_if_due(service, space);
    return refuse(space, &writeback->compaction_failure, failure);
}

static void note_write(ob_disk *disk, ob_space *space, uint64_t version)
{
    ob_writeback *writeback = &space->writeback;
    writeback->written_at = ob_now();
    if (version <= writeback->passed_version)
        return;
    writeback->waiting_since = writeback->waiting_since != 0 ? writeback->waiting_since : writeback->written_at;
    set_waiting_bytes(disk, writeback, bytes_to_save(space, space->unsaved_bytes));
    /* A pass that began during the commit has taken this write along, without having reckoned with it. */
    int64_t needed = time_to_write(disk, bytes_to_save(space, space->being_saved_bytes));
    writeback->pass_should_take = needed > writeback->pass_should_take ? needed : writeback->pass_should_take;
}

/* Without the disk's lock. */
static bool commit_making_room(ob_store_service *service, ob_space *space, ob_batch *batch, ob_shard shard,
                               uint64_t *version, ob_failure *failure)
{
    bool succeeds = ob_batch_commit(space, batch, shard, version, failure);
    if (!succeeds && ob_writeback_pause(service, space, failure)) {
        succeeds = ob_batch_commit(space, batch, shard, version, failure);
        ob_writeback_resume(service, space);
    }
    return succeeds;
}

bool ob_writeback_commit(ob_store_service *service, ob_space *space, ob_batch *batch, ob_shard shard, uint64_t *version,
                         ob_failure *failure)
{
    ob_disk *disk = &service->disk;
    if (!space->is_persistent) {
        bool is_first = space->version == 0,
             succeeds = commit_making_room(service, space, batch, shard, version, failure);
        if (succeeds && is_first)
            ob_keys_note_written(service, space);
        return succeeds;
    }
    pthread_mutex_lock(&disk->lock);
    space->writeback.writers++;
    bool succeeds = admit(service, space, batch->first != NULL && batch->first->kind == OB_WRITE_REMOVE, failure);
    pthread_mutex_unlock(&disk->lock);
    succeeds = succeeds && commit_making_room(service, space, batch, shard, version, failure);
    pthread_mutex_lock(&disk->lock);
    space->writeback.writers--;
    if (succeeds)
        note_write(disk, space, *version);
    pthread_mutex_unlock(&disk->lock);
    return succeeds;
}

/* The error of an estimate grows with it, so a long pass, or one that is overdue, is not counted on to end soon. */
static int64_t rest_of_pass(const ob_disk *disk, const ob_writeback *writeback)
{
    int64_t taken = ob_now() - writeback->pass_began_at, expected = writeback->pass_should_take;
    if (writeback->pass_began_at == 0)
        return 0;
    return taken < expected && expected <= disk->save_within ? expected - taken : taken > expected ? taken : expected;
}

static bool will_be_saved_in_time(const ob_disk *disk, const ob_writeback *writeback)
{
    int64_t oldest = writeback->passing_since != 0 ? writeback->passing_since : writeback->waiting_since;
    return writeback->failed_at == 0 && (oldest == 0 || ob_now() - oldest < disk->save_within) &&
           (double)(rest_of_pass(disk, writeback) + time_to_write(disk, writeback->waiting_bytes)) <
               TOLERATED * (double)disk->save_within;
}

static void say_slow(ob_store_service *service, const ob_space *space)
{
    if (!service->disk.has_said_slow && service->host.key_records != NULL)
        ob_log_with(
            (ob_log_fields){.event = "store_slow"},
            "writes to the space \"%s\" wait for the disk; a longer --store-save-within lets them run further ahead",
            space->name);
    service->disk.has_said_slow = true;
}

bool ob_writeback_await(ob_store_service *service, ob_space *space, uint64_t version, bool is_strict,
                        ob_failure *failure)
{
    ob_disk *disk = &service->disk;
    ob_writeback *writeback = &space->writeback;
    if (!space->is_persistent)
        return true;
    pthread_mutex_lock(&disk->lock);
    int64_t began_at = ob_now();
    uint64_t pass = writeback->passes_begun + 1;
    while (writeback->saved_version < version && (is_strict || !will_be_saved_in_time(disk, writeback))) {
        if (writeback->passes_ended >= pass || !writeback->is_running) {
            ob_fail(failure, OB_STORE_UNSAVED, "the write is in the server's memory, but not yet on its disk: %s",
                    writeback->failure.message);
            break;
        }
        if (writeback->passes_begun < pass && !writeback->is_urgent)
            hurry(writeback);
        if (ob_now() - began_at > OB_SECOND && !is_strict && disk->save_within > 0)
            say_slow(service, space);
        ob_cond_wait_until(&writeback->changed, &disk->lock, ob_now() + TICK);
    }
    pthread_mutex_unlock(&disk->lock);
    return failure->result == OB_STORE_OK;
}

bool ob_writeback_sync(ob_store_service *service, ob_space *space, uint64_t version, ob_failure *failure)
{
    ob_writeback *writeback = &space->writeback;
    pthread_mutex_lock(&service->disk.lock);
    if (writeback->is_running && (writeback->saved_version < version || writeback->saved_version >= space->version)) {
        writeback->is_awaited = true;
        await_pass(&service->disk, writeback);
    }
    if (writeback->saved_version < version)
        ob_fail(failure, OB_STORE_DISK, "%s", writeback->failure.message);
    pthread_mutex_unlock(&service->disk.lock);
    return failure->result == OB_STORE_OK;
}

bool ob_writeback_snapshot(ob_store_service *service, ob_space *space, const ob_pin *pin, ob_failure *failure)
{
    if (!save_whole(service, space, pin, failure))
        return false;
    ob_files_forget_loss(service, space);
    return ob_writeback_sync(service, space, pin->version, failure);
}

/* Among the saves up to number `last`. That of another space takes memory only once that has been written to. */
static bool is_room_taken(const ob_disk *disk, const ob_space *space, uint64_t last)
{
    bool is_key_short = ob_memory_is_bound_by_key(&space->account);
    for (const ob_save *each = LIST_FIRST(&disk->saves); each != NULL; each = LIST_NEXT(each, entry)) {
        bool takes_room =
            each->version < each->space->version && (!is_key_short || each->space->account.key == space->account.key);
        if (each->number <= last && (each->space == space || takes_room))
            return true;
    }
    return space->writeback.is_compacting;
}

bool ob_writeback_pause(ob_store_service *service, ob_space *space, ob_failure *failure)
{
    ob_disk *disk = &service->disk;
    if (failure->result != OB_STORE_FULL || (!ob_evict_for_memory(service, space) && !space->is_persistent))
        return false;
    pthread_mutex_lock(&disk->lock);
    space->writeback.room_waiters++;
    /* Passes go on while the long saves are waited for, and then only the last pass is. */
    for (uint64_t last = disk->saves_begun; is_room_taken(disk, space, last);)
        pthread_cond_wait(&disk->save_ended, &disk->lock);
    space->writeback.pauses++;
    while (space->writeback.pass_began_at != 0)
        pthread_cond_wait(&disk->save_ended, &disk->lock);
    pthread_mutex_unlock(&disk->lock);
    failure->result = OB_STORE_OK;
    return true;
}

void ob_writeback_resume(ob_store_service *service, ob_space *space)
{
    pthread_mutex_lock(&service->disk.lock);
    space->writeback.room_waiters--;
    space->writeback.pauses--;
    pthread_cond_broadcast(&space->writeback.changed);
    pthread_mutex_unlock(&service->disk.lock);
}
