#include "content/disk_cache.h"

#include <dirent.h>
#include <errno.h>
#include <fcntl.h>
#include <inttypes.h>
#include <stdio.h>
#include <stdlib.h>
#include <sys/file.h>
#include <sys/stat.h>
#include <sys/statvfs.h>
#include <unistd.h>

#include "base/clock.h"
#include "base/compiler.h"

#define LABEL "label"
#define USAGE "usage" /* the entries' bytes, so that adding one need not look at the rest; its lock guards adding */
#define DRAFT "draft" /* the entry that the holder of that lock is writing */
#define PAUSE "pause" /* its time is when the disk cache last gave way */
#define UNKNOWN UINT64_MAX
#define MOST_LEFT_FREE ((uint64_t)1 << 30)

enum { BLOCK = 4096, USAGE_DIGITS = 20, PAUSE_SECONDS = 60, SAFELY = O_CLOEXEC | O_NOFOLLOW | O_NONBLOCK };

typedef struct entry {
    ob_digest digest;
    uint64_t bytes;
    int64_t used;
    const ob_disk_cache *cache;
} entry;

static bool close_after(int fd, bool result)
{
    int cause = errno;
    if (fd >= 0)
        close(fd);
    errno = cause;
    return result;
}

bool ob_disk_cache_open(int at, const char *path, const char *format, bool create, ob_disk_cache *cache)
{
    int key = openat(at, path, O_RDONLY | O_DIRECTORY | O_CLOEXEC);
    if (key >= 0 && create)
        mkdirat(key, format, S_IRWXU);
    cache->folder = key >= 0 ? openat(key, format, O_RDONLY | O_DIRECTORY | SAFELY) : -1;
    return close_after(key, cache->folder >= 0);
}

void ob_disk_cache_close(ob_disk_cache *cache)
{
    close_after(cache->folder, true);
    cache->folder = -1;
}

static bool write_file(const ob_disk_cache *cache, const char *name, const uint8_t *bytes, size_t size)
{
    int fd = openat(cache->folder, name, O_WRONLY | O_CREAT | O_TRUNC | SAFELY, S_IRUSR | S_IWUSR);
    for (ssize_t written; fd >= 0 && size > 0; bytes += written, size -= (size_t)written)
        if ((written = write(fd, bytes, size)) <= 0)
            return close_after(fd, false);
    return fd >= 0 && close(fd) == 0;
}

void ob_disk_cache_write_label(const ob_disk_cache *cache, const char *label)
{
    write_file(cache, LABEL, (const uint8_t *)label, strlen(label));
}

void ob_disk_cache_read_label(const ob_disk_cache *cache, char label[OB_DISK_CACHE_MAX_LABEL + 1])
{
    int fd = openat(cache->folder, LABEL, O_RDONLY | SAFELY);
    ssize_t size = fd >= 0 ? read(fd, label, OB_DISK_CACHE_MAX_LABEL) : 0;
    close_after(fd, true);
    label[size > 0 ? size : 0] = '\0';
    for (char *c = label; *c != '\0'; c++)
        if (*c < ' ' || *c > '~' || *c == '"' || *c == '\\')
            *c = '?';
}

static void set_used(const ob_disk_cache *cache, const char *name, int64_t used)
{
    struct timespec time = {used / OB_SECOND, used % OB_SECOND};
    utimensat(cache->folder, name, (struct timespec[]){time, time}, AT_SYMLINK_NOFOLLOW);
}

static bool read_whole(int fd, uint8_t *to, size_t size)
{
    for (ssize_t got; size > 0 && (got = read(fd, to, size)) > 0; size -= (size_t)got)
        to += got;
    return size == 0;
}

bool ob_disk_cache_read(const ob_disk_cache *cache, const ob_digest *name, size_t most, ob_buffer *to, int64_t used)
{
    char text[OB_DIGEST_TEXT];
    ob_digest_format(name, text);
    int fd = openat(cache->folder, text, O_RDONLY | SAFELY);
    struct stat file;
    if (fd < 0 || fstat(fd, &file) != 0 || (size_t)file.st_size > most)
        return close_after(fd, false);
    set_used(cache, text, used);
    uint8_t *room = ob_buffer_extend(to, (size_t)file.st_size);
    return close_after(fd, room != NULL && read_whole(fd, room, (size_t)file.st_size));
}

ob_disk_cache_result ob_disk_cache_get(const ob_disk_cache *cache, const ob_digest *name, void *to, size_t size,
                                       int64_t used)
{
    char text[OB_DIGEST_TEXT];
    ob_digest_format(name, text);
    int fd = openat(cache->folder, text, O_RDONLY | SAFELY);
    if (fd < 0)
        return OB_DISK_CACHE_MISS;
    set_used(cache, text, used);
    return close_after(fd, read_whole(fd, to, size)) ? OB_DISK_CACHE_HIT : OB_DISK_CACHE_DAMAGED;
}

bool ob_disk_cache_discard(const ob_disk_cache *cache, const ob_digest *name)
{
    char text[OB_DIGEST_TEXT];
    ob_digest_format(name, text);
    return unlinkat(cache->folder, text, 0) == 0 || errno == ENOENT;
}

/* Appends an `entry` for each file with an entry's name; with its size and time if `in_full`. */
static bool scan(const ob_disk_cache *cache, bool in_full, ob_buffer *entries)
{
    int fd = openat(cache->folder, ".", O_RDONLY | O_DIRECTORY | O_CLOEXEC);
    DIR *folder = fd >= 0 ? fdopendir(fd) : NULL;
    if (folder == NULL)
        return close_after(fd, false);
    bool complete = true;
    for (struct dirent *each; complete && (each = readdir(folder)) != NULL;) {
        entry found = {.cache = cache};
        struct stat file = {0};
        if (!ob_digest_parse(each->d_name, &found.digest) ||
            (in_full && (fstatat(fd, each->d_name, &file, AT_SYMLINK_NOFOLLOW) != 0 || S_ISDIR(file.st_mode))))
            continue;
        found.bytes = ob_align_up((size_t)file.st_size, BLOCK);
        found.used = file.st_mtim.tv_sec * OB_SECOND + file.st_mtim.tv_nsec;
        uint8_t *to = ob_buffer_extend(entries, sizeof found);
        if ((complete = to != NULL))
            memcpy(to, &found, sizeof found);
    }
    closedir(folder);
    return complete;
}

bool ob_disk_cache_list(const ob_disk_cache *cache, size_t most, ob_buffer *keys)
{
    ob_buffer entries = {0};
    bool listed = scan(cache, false, &entries);
    for (size_t i = 0; listed && i < ob_min(entries.size / sizeof(entry), most); i++) {
        uint64_t key = ob_digest_key(&((entry *)entries.bytes)[i].digest);
        uint8_t *to = ob_buffer_extend(keys, sizeof key);
        if ((listed = to != NULL))
            memcpy(to, &key, sizeof key);
    }
    ob_buffer_free(&entries);
    return listed;
}

static ob_disk_cache_summary sum_up(const ob_buffer *entries)
{
    ob_disk_cache_summary sum = {.entries = entries->size / sizeof(entry)};
    for (size_t i = 0; i < sum.entries; i++) {
        const entry *each = (const entry *)entries->bytes + i;
        sum.bytes += each->bytes;
        if (each->used / OB_SECOND > sum.last_used)
            sum.last_used = each->used / OB_SECOND;
    }
    return sum;
}

bool ob_disk_cache_summarize(const ob_disk_cache *cache, ob_disk_cache_summary *summary)
{
    ob_buffer entries = {0};
    bool scanned = scan(cache, true, &entries);
    *summary = sum_up(&entries);
    ob_buffer_free(&entries);
    return scanned;
}

/* Closing the result unlocks. */
static int lock_usage(const ob_disk_cache *cache, uint64_t *usage)
{
    int fd = openat(cache->folder, USAGE, O_RDWR | O_CREAT | SAFELY, S_IRUSR | S_IWUSR);
    if (fd < 0 || flock(fd, LOCK_EX) != 0) {
        close_after(fd, false);
        return -1;
    }
    char text[USAGE_DIGITS + 1] = "";
    bool readable = pread(fd, text, USAGE_DIGITS, 0) == USAGE_DIGITS && strspn(text, "0123456789") == USAGE_DIGITS;
    *usage = readable ? strtoull(text, NULL, 10) : UNKNOWN;
    return fd;
}

static bool write_usage(int fd, uint64_t usage)
{
    char text[USAGE_DIGITS + 2];
    int length = snprintf(text, sizeof text, "%0*" PRIu64 "\n", USAGE_DIGITS, usage);
    return pwrite(fd, text, (size_t)length, 0) == length;
}

static int least_recent_first(const void *a, const void *b)
{
    int64_t left = ((const entry *)a)->used, right = ((const entry *)b)->used;
    return (left > right) - (left < right);
}

/* Returns the bytes that went. */
static uint64_t remove_oldest(ob_buffer *entries, uint64_t wanted, int64_t kept_since)
{
    entry *all = (entry *)entries->bytes;
    size_t count = entries->size / sizeof *all;
    uint64_t removed = 0;
    if (count > 0)
        qsort(all, count, sizeof *all, least_recent_first);
    for (size_t i = 0; i < count && removed < wanted && all[i].used < kept_since; i++) {
        if (ob_disk_cache_discard(all[i].cache, &all[i].digest))
            removed += all[i].bytes;
    }
    return removed;
}

/* Counts afresh. If more than `limit` bytes are there, evicts down to nine tenths of that, so that it need not look
 * again soon. Returns what is left. The caller holds the lock. */
static uint64_t evict(const ob_disk_cache *cache, uint64_t limit, int64_t kept_since)
{
    ob_buffer entries = {0};
    uint64_t usage = UNKNOWN;
    if (scan(cache, true, &entries))
        usage = sum_up(&entries).bytes;
    if (usage != UNKNOWN && usage > limit)
        usage -= remove_oldest(&entries, usage - (limit - limit / 10), kept_since);
    ob_buffer_free(&entries);
    return usage;
}

/* A cache must not be what fills a disk: it leaves a twentieth of it, or 1 GiB if that is less. */
static uint64_t room_on_disk(const ob_disk_cache *cache)
{
    struct statvfs disk;
    if (fstatvfs(cache->folder, &disk) != 0 || disk.f_blocks == 0)
        return UNKNOWN;
    uint64_t available = disk.f_bavail * disk.f_frsize;
    return available - ob_min(available, ob_min(disk.f_blocks * disk.f_frsize / 20, MOST_LEFT_FREE));
}

static bool is_paused(const ob_disk_cache *cache)
{
    struct stat file;
    return fstatat(cache->folder, PAUSE, &file, AT_SYMLINK_NOFOLLOW) == 0 &&
           llabs(time(NULL) - file.st_mtime) < PAUSE_SECONDS;
}

/* Sets errno if it fails. */
static bool make_room(const ob_disk_cache *cache, const ob_disk_cache_policy *policy, uint64_t needed, uint64_t *usage)
{
    if (is_paused(cache)) {
        errno = ENOSPC;
        return false;
    }
    errno = EDQUOT;
    if (needed > policy->limit)
        return false;
    if (*usage > policy->limit - needed)
        *usage = evict(cache, policy->limit - needed, policy->kept_since);
    errno = EDQUOT;
    if (*usage > policy->limit - needed)
        return false;
    if (room_on_disk(cache) >= needed)
        return true;
    *usage = evict(cache, *usage - ob_min(*usage, needed), policy->kept_since);
    bool fits = *usage != UNKNOWN && room_on_disk(cache) >= needed;
    errno = ENOSPC;
    return fits;
}

bool ob_disk_cache_put(const ob_disk_cache *cache, const ob_disk_cache_policy *policy, const ob_digest *name,
                       const void *bytes, size_t size)
{
    char text[OB_DIGEST_TEXT];
    ob_digest_format(name, text);
    uint64_t usage, needed = ob_align_up(size, BLOCK);
    int lock = lock_usage(cache, &usage);
    if (lock < 0)
        return false;
    if (!make_room(cache, policy, needed, &usage)) {
        int cause = errno;
        write_usage(lock, usage);
        errno = cause;
        return close_after(lock, false);
    }
    /* Counted first, since a count that is too high mends itself. No fsync: a torn entry fails its check. */
    bool stored = write_usage(lock, usage + needed) && write_file(cache, DRAFT, bytes, size) &&
                  renameat(cache->folder, DRAFT, cache->folder, text) == 0;
    int cause = errno;
    if (stored)
        set_used(cache, text, policy->used);
    else
        unlinkat(cache->folder, DRAFT, 0);
    errno = cause;
    return close_after(lock, stored);
}

/* A promise is a lock on the byte of the folder whose offset is its time. So it costs the disk nothing, and a session
 * that never stops adding does not keep others waiting. */
void ob_disk_cache_promise(const ob_disk_cache *cache, int64_t time)
{
    fcntl(cache->folder, F_OFD_SETLK, &(struct flock){.l_type = F_RDLCK, .l_start = time, .l_len = 1});
}

void ob_disk_cache_withdraw(const ob_disk_cache *cache, int64_t time)
{
    fcntl(cache->folder, F_OFD_SETLK, &(struct flock){.l_type = F_UNLCK, .l_start = time, .l_len = 1});
}

void ob_disk_cache_await_promises(const ob_disk_cache *cache, int64_t patience)
{
    for (int64_t began = ob_now(), since = began > patience ? began - patience : 0; ob_now() - began < patience;) {
        struct flock found = {.l_type = F_WRLCK, .l_start = since, .l_len = began - since};
        if (fcntl(cache->folder, F_OFD_GETLK, &found) != 0 || found.l_type == F_UNLCK)
            return;
        nanosleep(&(struct timespec){.tv_nsec = OB_MILLISECOND}, NULL);
    }
}

void ob_disk_cache_trim(const ob_disk_cache *cache, uint64_t limit)
{
    uint64_t usage;
    int lock = lock_usage(cache, &usage);
    if (lock >= 0 && usage > limit)
        write_usage(lock, evict(cache, limit, INT64_MAX));
    close_after(lock, true);
}

bool ob_disk_cache_clear(const ob_disk_cache *cache)
{
    uint64_t usage;
    int lock = lock_usage(cache, &usage); /* which a full disk may refuse */
    unlinkat(cache->folder, DRAFT, 0);
    usage = evict(cache, 0, INT64_MAX);
    int cause = errno;
    if (lock >= 0)
        write_usage(lock, usage);
    errno = cause;
    return close_after(lock, usage == 0);
}

/* The counts of usage are left too high, which mends itself. */
uint64_t ob_disk_caches_give_way(const ob_disk_cache *caches, size_t count, uint64_t bytes)
{
    ob_buffer entries = {0};
    for (size_t i = 0; i < count; i++)
        scan(&caches[i], true, &entries);
    uint64_t freed = remove_oldest(&entries, bytes, INT64_MAX);
    ob_buffer_free(&entries);
    for (size_t i = 0; freed > 0 && i < count; i++)
        write_file(&caches[i], PAUSE, NULL, 0);
    return freed;
}
