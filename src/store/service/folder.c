/* The store's directory: a folder for each key, with two files for each space. No name from a client is a path there.
 */
#include <dirent.h>
#include <errno.h>
#include <fcntl.h>
#include <fts.h>
#include <inttypes.h>
#include <stdio.h>
#include <string.h>
#include <sys/file.h>
#include <sys/stat.h>
#include <unistd.h>

#include "protocol/key.h"
#include "store/service/service.h"
#include "store/waiting.h"

#define DRAFT_SUFFIX ".draft"
#define LOCK_PATIENCE (3 * OB_SECOND) /* a server that was killed takes a moment to let go */

enum { READABLE_PART = 24, HASH_DIGITS = 32 };

bool ob_folder_make_stem(const char *name, char stem[OB_MAX_STEM])
{
    static const ob_secret label = {"outboard store space"};
    ob_secret hash;
    if (!ob_secret_derive(&label, name, strlen(name), &hash))
        return false;
    int length =
        (int)ob_min(strspn(name, "abcdefghijklmnopqrstuvwxyzABCDEFGHIJKLMNOPQRSTUVWXYZ0123456789_"), READABLE_PART);
    snprintf(stem, OB_MAX_STEM, "%.*s%s%.*s", length, name, length > 0 ? "-" : "", HASH_DIGITS,
             ob_key_format(&hash).text);
    return true;
}

static int open_folder(int parent, const char *name)
{
    return ob_fd_above_stdio(openat(parent, name, O_RDONLY | O_DIRECTORY | O_CLOEXEC));
}

/* Makes it, and the folders above it, so that they outlast a power cut. */
static int make_folder(int start, const char *path)
{
    char name[NAME_MAX + 1];
    int folder = open_folder(start, path);
    if (folder >= 0 || errno != ENOENT || path[0] == '\0')
        return folder;
    folder = open_folder(start, path[0] == '/' ? "/" : ".");
    for (size_t length; folder >= 0 && *(path += strspn(path, "/")) != '\0'; path += length) {
        length = strcspn(path, "/");
        snprintf(name, sizeof name, "%.*s", (int)ob_min(length, NAME_MAX), path);
        bool exists = mkdirat(folder, name, S_IRWXU) == 0 ? fsync(folder) == 0 : errno == EEXIST;
        int inner = exists ? open_folder(folder, name) : -1, cause = errno;
        close(folder);
        folder = inner;
        errno = cause;
    }
    return folder;
}

int ob_folder_take(const char *directory, ob_failure *failure)
{
    int folder = make_folder(AT_FDCWD, directory);
    if (folder < 0 || faccessat(folder, ".", W_OK, AT_EACCESS) != 0) {
        ob_fail(failure, OB_STORE_DISK, "cannot use %.300s for the store's snapshots (%s); choose another directory",
                directory, strerror(errno));
    } else {
        /* A file system without locks goes without. */
        int64_t deadline = ob_now() + LOCK_PATIENCE;
        while (failure->result == OB_STORE_OK && flock(folder, LOCK_EX | LOCK_NB) != 0 && errno == EWOULDBLOCK) {
            if (ob_now() > deadline)
                ob_fail(failure, OB_STORE_DISK, "another store keeps its snapshots in %.300s; choose another directory",
                        directory);
            ob_fd_poll(NULL, 0, ob_now() + 10 * OB_MILLISECOND);
        }
    }
    if (failure->result == OB_STORE_OK)
        return folder;
    if (folder >= 0)
        close(folder);
    return -1;
}

bool ob_folder_write(ob_store_service *service, const ob_space *space, const char *suffix, ob_file_writer *write,
                     void *context, ob_failure *failure)
{
    char name[NAME_MAX - sizeof DRAFT_SUFFIX], draft[NAME_MAX];
    snprintf(name, sizeof name, "%s%s", space->stem, suffix);
    snprintf(draft, sizeof draft, "%s" DRAFT_SUFFIX, name);
    int folder = make_folder(service->folder, space->owner_id);
    int fd = folder < 0 ? -1 : ob_fd_above_stdio(openat(folder, draft, O_WRONLY | O_CREAT | O_TRUNC | O_CLOEXEC, 0600));
    bool succeeds = fd >= 0 && write(fd, context, failure) && fsync(fd) == 0 &&
                    renameat(folder, draft, folder, name) == 0 && fsync(folder) == 0;
    if (!succeeds)
        ob_fail(failure, OB_STORE_DISK, "the server cannot write in %.300s (%s); what was saved before is kept",
                service->directory, strerror(errno));
    if (!succeeds && fd >= 0)
        unlinkat(folder, draft, 0);
    if (fd >= 0)
        close(fd);
    if (folder >= 0)
        close(folder);
    return succeeds;
}

/* The length of what precedes `suffix`, if `name` is one that we could have made; else 0. */
static size_t stem_length(const char *name, const char *suffix)
{
    size_t length = strcspn(name, ".");
    bool is_ours = length >= HASH_DIGITS && length < OB_MAX_STEM && strcmp(name + length, suffix) == 0 &&
                   strspn(name + length - HASH_DIGITS, "0123456789abcdef") == HASH_DIGITS;
    return is_ours ? length : 0;
}

static int compare_names(const FTSENT **a, const FTSENT **b)
{
    return strcmp((*a)->fts_name, (*b)->fts_name);
}

bool ob_folder_find_key(const char *directory, const char *key_id, char path[PATH_MAX], size_t *spaces, uint64_t *bytes)
{
    *spaces = *bytes = 0;
    snprintf(path, PATH_MAX, "%s/%s", directory, key_id);
    FTS *walk = fts_open((char *[]){path, NULL}, FTS_PHYSICAL | FTS_COMFOLLOW | FTS_NOCHDIR, compare_names);
    if (walk == NULL)
        return false;
    char last[OB_MAX_STEM] = "";
    for (const FTSENT *each; (each = fts_read(walk)) != NULL;) {
        *bytes += each->fts_info == FTS_F ? (uint64_t)each->fts_statp->st_size : 0;
        size_t length = each->fts_level == 1 ? stem_length(each->fts_name, strchrnul(each->fts_name, '.')) : 0;
        if (length > 0 && (strlen(last) != length || strncmp(last, each->fts_name, length) != 0)) {
            snprintf(last, sizeof last, "%.*s", (int)length, each->fts_name);
            ++*spaces;
        }
    }
    fts_close(walk);
    return *spaces > 0;
}

bool ob_folder_refuse_later(uint64_t format, ob_failure *failure)
{
    return ob_fail(failure, OB_STORE_DISK,
                   "a later Outboard wrote it, in format %" PRIu64 ", so this one needs an upgrade", format);
}

typedef bool file_reader(ob_space *space, int fd, ob_failure *failure);

/* One that is not there counts as read. */
static bool read_file(const ob_store_service *service, ob_space *space, const char *suffix, file_reader *read,
                      ob_failure *damage)
{
    char path[PATH_MAX];
    snprintf(path, sizeof path, "%s/%s%s", space->owner_id, space->stem, suffix);
    ob_failure failure = {0};
    int fd = ob_fd_above_stdio(openat(service->folder, path, O_RDONLY | O_CLOEXEC | O_NONBLOCK));
    if (fd >= 0) {
        read(space, fd, &failure);
        close(fd);
    } else if (errno != ENOENT && errno != ENOTDIR) {
        ob_fail(&failure, OB_STORE_DISK, "%s", strerror(errno));
    }
    return failure.result == OB_STORE_OK ||
           ob_fail(damage, failure.result == OB_STORE_FULL ? OB_STORE_FULL : OB_STORE_DISK,
                   "the server cannot load %.120s/%.150s: %.200s. Mend that or move the file away, and try again",
                   service->directory, path, failure.message);
}

bool ob_folder_read_space(ob_store_service *service, ob_space *space, ob_failure *failure)
{
    if (space->is_read || service->folder < 0)
        return true;
    space->is_being_read = true;
    space->share_count = 0;
    pthread_mutex_unlock(&service->lock);
    bool succeeds = read_file(service, space, OB_SHARES_SUFFIX, ob_shares_load, failure) &&
                    read_file(service, space, OB_SNAPSHOT_SUFFIX, ob_snapshot_load, failure);
    pthread_mutex_lock(&service->lock);
    space->is_being_read = false;
    pthread_cond_broadcast(&service->changed);
    return space->is_read = succeeds;
}

static void load_file(ob_store_service *service, int folder, const char *owner_id, const char *name)
{
    if (stem_length(name, OB_SNAPSHOT_SUFFIX DRAFT_SUFFIX) + stem_length(name, OB_SHARES_SUFFIX DRAFT_SUFFIX) > 0)
        unlinkat(folder, name, 0);
    size_t length = stem_length(name, OB_SNAPSHOT_SUFFIX) + stem_length(name, OB_SHARES_SUFFIX);
    if (length == 0)
        return;
    char stem[OB_MAX_STEM];
    snprintf(stem, sizeof stem, "%.*s", (int)length, name);
    pthread_mutex_lock(&service->lock);
    ob_space *space = ob_service_find_space(service, owner_id, stem, &service->damage);
    ob_failure failure = {0};
    if (space != NULL && !ob_folder_read_space(service, space, &failure) && service->damage.result == OB_STORE_OK)
        service->damage = failure;
    pthread_mutex_unlock(&service->lock);
}

static DIR *list_folder(int parent, const char *name)
{
    int fd = open_folder(parent, name);
    DIR *listing = fd >= 0 ? fdopendir(fd) : NULL;
    if (listing == NULL && fd >= 0)
        close(fd);
    return listing;
}

static bool is_owner_id(const char *name)
{
    return strcmp(name, OB_STORE_OWNER) == 0 ||
           (strlen(name) <= OB_MAX_OWNER_ID && name[strspn(name, "0123456789abcdef")] == '\0');
}

static void note_unreadable(ob_store_service *service, const char *name)
{
    int cause = errno;
    pthread_mutex_lock(&service->lock);
    ob_fail(&service->damage, OB_STORE_DISK,
            "the server cannot read %.300s/%s (%s), so the spaces there are loaded only when their owner opens them",
            service->directory, name, strerror(cause));
    pthread_mutex_unlock(&service->lock);
}

void ob_folder_load(ob_store_service *service)
{
    DIR *owners = list_folder(service->folder, ".");
    if (owners == NULL) {
        note_unreadable(service, "");
        return;
    }
    for (const struct dirent *owner; (owner = readdir(owners)) != NULL;) {
        if (!is_owner_id(owner->d_name))
            continue;
        DIR *files = list_folder(service->folder, owner->d_name);
        if (files == NULL && errno != ENOTDIR)
            note_unreadable(service, owner->d_name);
        for (const struct dirent *file; files != NULL && !service->is_shut_down && (file = readdir(files)) != NULL;)
            load_file(service, dirfd(files), owner->d_name, file->d_name);
        if (files != NULL)
            closedir(files);
    }
    closedir(owners);
}
