#include "server/transfer/cache.h"

#include <errno.h>
#include <fcntl.h>
#include <pthread.h>
#include <stdlib.h>

#include "base/clock.h"
#include "base/doorbell.h"
#include "base/log.h"
#include "base/table.h"
#include "base/thread.h"
#include "content/sealed.h"
#include "protocol/cuda/parcel.h"
#include "server/core/accounting.h"
#include "server/core/outbox.h"
#include "server/core/worker_config.h"

#define SPELL (3600 * OB_SECOND)
#define PAUSE_WHEN_FULL (10 * OB_SECOND)
#define TIME_TO_FINISH (OB_STORING_GRACE_MS * OB_MILLISECOND)
#define LOOK_FOR_NEED (10 * OB_MILLISECOND)

enum { FILE_TIME_STEP = 100 /* nanoseconds, which most file systems can tell apart */ };
enum { MAX_UNWRITTEN = 256, MAX_SPARES = OB_PARCEL_WINDOW };
enum { UNCHECKED, GENUINE, FALSE_CLAIM };

static ob_disk_cache disk_cache;
static _Atomic bool is_open;
static _Atomic int64_t full_until;

static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;
static ob_table unwritten; /* by ob_digest_key; each holds a reference */
static ob_task *to_write, **to_write_end = &to_write, *spares;
static size_t spare_count;
static ob_doorbell changed;

ob_piece *ob_piece_new(size_t size)
{
    pthread_mutex_lock(&lock);
    ob_piece *piece = (ob_piece *)spares;
    if (piece != NULL) {
        spares = spares->next;
        spare_count--;
    }
    pthread_mutex_unlock(&lock);
    if (piece == NULL && (piece = aligned_alloc(_Alignof(ob_piece), sizeof *piece)) == NULL)
        ob_outbox_give_up("the server is out of memory");
    piece->references = 1;
    piece->verdict = UNCHECKED;
    piece->size = size;
    return piece;
}

void ob_piece_release(ob_piece *piece)
{
    if (--piece->references > 0)
        return;
    pthread_mutex_lock(&lock);
    bool is_spare = spare_count < MAX_SPARES;
    if (is_spare) {
        piece->task.next = spares;
        spares = &piece->task;
        spare_count++;
    }
    pthread_mutex_unlock(&lock);
    if (!is_spare)
        free(piece);
}

/* Evicting strictly by last use would be at its worst for a model larger than the cache: each piece would push out the
 * next one needed. So all that a session uses in one spell is spared by it, and is dated from the spell's start
 * backwards, so that others evict the end of a model before its beginning. */
static ob_disk_cache_policy next_policy(void)
{
    static int64_t spell_began, last_given;
    int64_t now = ob_read_clock(CLOCK_REALTIME);
    pthread_mutex_lock(&lock);
    if (now - spell_began > SPELL)
        spell_began = last_given = now;
    last_given -= FILE_TIME_STEP;
    ob_disk_cache_policy policy = {ob_worker_config_get()->cache.limit, last_given - OB_MILLISECOND, last_given};
    pthread_mutex_unlock(&lock);
    return policy;
}

bool ob_cache_takes_more(void)
{
    return is_open && ob_now() >= full_until;
}

static void store(const ob_piece *piece)
{
    static bool has_warned;
    static uint8_t scratch[OB_CONTENT_PIECE];
    const ob_worker_config *config = ob_worker_config_get();
    ob_disk_cache_policy policy = next_policy();
    if (!ob_cache_takes_more() ||
        ob_sealed_put(&disk_cache, &policy, &piece->digest, piece->bytes, piece->size, scratch))
        return;
    full_until = ob_now() + PAUSE_WHEN_FULL;
    if (!has_warned && errno == EDQUOT)
        ob_log("a session has more to keep than the cache in %s may hold; raise --cache-limit", config->cache.folder);
    else if (!has_warned)
        ob_log("cannot add to the cache in %s (%s); its bytes will be sent again", config->cache.folder,
               strerror(errno));
    has_warned = true;
}

static void forget(ob_piece *piece)
{
    ob_disk_cache_withdraw(&disk_cache, piece->admitted_at);
    pthread_mutex_lock(&lock);
    ob_table_remove(&unwritten, ob_digest_key(&piece->digest));
    ob_own_account->is_storing = unwritten.count > 0;
    pthread_mutex_unlock(&lock);
    ob_piece_release(piece);
    ob_doorbell_ring(&changed);
}

static bool take_next(void *next)
{
    pthread_mutex_lock(&lock);
    ob_task *task = to_write;
    if (task != NULL && (to_write = task->next) == NULL)
        to_write_end = &to_write;
    pthread_mutex_unlock(&lock);
    *(ob_piece **)next = (ob_piece *)task;
    return task != NULL;
}

static void announce(const ob_buffer *keys)
{
    ob_outbox_send((ob_notice){OB_NOTICE_PARCEL, OB_PARCEL_HOLDINGS, is_open, ob_thread_pool_size(), keys->size},
                   keys->bytes);
}

/* A thread of its own, so that a slow disk never holds up the helpers that an upload waits for. */
static void *keep_writing(void *unused)
{
    (void)unused;
    const ob_worker_config *config = ob_worker_config_get();
    ob_buffer keys = {0};
    if (ob_disk_cache_open(AT_FDCWD, config->cache.folder, OB_SEALED_FORMAT, true, &disk_cache)) {
        ob_disk_cache_write_label(&disk_cache, config->cache.name);
        ob_disk_cache_trim(&disk_cache, config->cache.limit);
        ob_disk_cache_await_promises(&disk_cache, TIME_TO_FINISH); /* such as those of the program's last run */
        ob_disk_cache_list(&disk_cache, OB_MAX_HOLDINGS, &keys);
        is_open = true;
    } else {
        ob_log("cannot open the cache in %s (%s); this session goes without", config->cache.folder, strerror(errno));
    }
    announce(&keys);
    ob_buffer_free(&keys);
    for (ob_piece *piece; is_open && ob_doorbell_sleep(&changed, take_next, &piece, -1); forget(piece))
        store(piece);
    return NULL;
}

void ob_cache_start(bool wanted)
{
    if (!wanted || ob_worker_config_get()->cache.folder[0] == '\0' || !ob_thread_start("ob-cache", keep_writing, NULL))
        announce(&(ob_buffer){0});
}

bool ob_cache_admit(ob_piece *piece)
{
    uint64_t key = ob_digest_key(&piece->digest);
    pthread_mutex_lock(&lock);
    bool admitted = ob_cache_takes_more() && unwritten.count < MAX_UNWRITTEN && ob_table_get(&unwritten, key) == NULL &&
                    ob_table_put(&unwritten, key, piece);
    piece->references += admitted;
    ob_own_account->is_storing = unwritten.count > 0;
    pthread_mutex_unlock(&lock);
    if (admitted)
        ob_disk_cache_promise(&disk_cache, piece->admitted_at = ob_now());
    return admitted;
}

void ob_cache_check(ob_piece *piece)
{
    ob_digest actual;
    ob_digest_piece(piece->bytes, piece->size, &actual);
    if (!ob_digest_equal(&actual, &piece->digest)) {
        piece->verdict = FALSE_CLAIM;
        forget(piece);
        return;
    }
    piece->verdict = GENUINE;
    pthread_mutex_lock(&lock);
    piece->task.next = NULL;
    *to_write_end = &piece->task;
    to_write_end = &piece->task.next;
    pthread_mutex_unlock(&lock);
    ob_doorbell_ring(&changed);
}

ob_piece *ob_cache_find_unwritten(const ob_digest *digest)
{
    pthread_mutex_lock(&lock);
    ob_piece *piece = ob_table_get(&unwritten, ob_digest_key(digest));
    if (piece != NULL)
        piece->references++;
    pthread_mutex_unlock(&lock);
    return piece;
}

static bool is_checked(void *piece)
{
    return ((ob_piece *)piece)->verdict != UNCHECKED;
}

ob_piece *ob_cache_find(ob_piece *unwritten_piece, const ob_digest *digest, size_t size)
{
    static _Atomic bool has_warned;
    ob_piece *piece = unwritten_piece;
    if (piece != NULL) {
        ob_doorbell_sleep(&changed, is_checked, piece, -1);
        if (piece->verdict == GENUINE && piece->size == size && ob_digest_equal(&piece->digest, digest))
            return piece;
        ob_piece_release(piece);
    }
    if (!is_open)
        return NULL;
    piece = ob_piece_new(size);
    ob_disk_cache_result finding = ob_sealed_get(&disk_cache, digest, piece->bytes, size, next_policy().used);
    if (finding == OB_DISK_CACHE_HIT)
        return piece;
    if (finding == OB_DISK_CACHE_DAMAGED && !atomic_exchange(&has_warned, true))
        ob_log("an entry in %s was damaged; the client sends it again", ob_worker_config_get()->cache.folder);
    ob_piece_release(piece);
    return NULL;
}

static bool is_all_written(void *unused)
{
    (void)unused;
    return !ob_own_account->is_storing;
}

/* Meanwhile the session counts as cut, so that it keeps no other from starting, and hears if one lacks memory. */
void ob_cache_finish(void)
{
    if (is_all_written(NULL))
        return;
    int64_t began = ob_now();
    ob_own_account->cut_at = began;
    while (ob_now() - began < TIME_TO_FINISH && ob_own_account->wanted_at < began)
        if (ob_doorbell_sleep(&changed, is_all_written, NULL, LOOK_FOR_NEED))
            return;
}
