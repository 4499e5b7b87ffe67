/* The store's directory: a folder for each key, with the files of each space. No name from a client is a path there. */
#include <dirent.h>
#include <errno.h>
#include <fcntl.h>
#include <fts.h>
#include <inttypes.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/file.h>
#include <sys/stat.h>
#include <sys/statvfs.h>
#include <unistd.h>

#include "base/log.h"
#include "job/key.h"
#include "store/service/service.h"

#define LOCK_PATIENCE (10 * OB_SECOND) /* the store of a server that was killed saves before it lets go */

enum { READABLE_PART = 24, HASH_DIGITS = 32, WRITTEN_BACK_EVERY = 8 << 20, SPARE_ROOM = 64 << 20 };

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

ob_folder_name ob_folder_path(const ob_space *space, const char *suffix)
{
    ob_folder_name path;
    snprintf(path.text, sizeof path.text, "%s/%s%s", space->owner_id, space->stem, suffix);
    return path;
}

/* Opens the folder that holds `path`, and points `name` at the rest. */
static int make_parent(const ob_store_service *service, ob_folder_name *path, const char **name)
{
    char *slash = strrchr(path->text, '/');
    *slash = '\0';
    *name = slash + 1;
    return make_folder(service->folder, path->text);
}

static void close_quietly(int fd)
{
    int cause = errno;
    if (fd >= 0)
        close(fd);
    errno = cause;
}

static bool fail_to_write(const ob_store_service *service, ob_failure *failure)
{
    return ob_fail(failure, OB_STORE_DISK, "the server cannot write in %.300s (%s); what was saved before is kept",
                   service->directory, strerror(errno));
}

bool ob_folder_file_write(ob_folder_file *file, const void *bytes, size_t size)
{
    errno = ECANCELED;
    if ((file->may_give_up && (file->service->is_shut_down || !file->space->account.key->is_listed)) ||
        !ob_fd_write(file->fd, bytes, size))
        return false;
    /* Gigabytes of dirty pages would hold up every other space's next sync. */
    if ((file->unflushed += size) >= WRITTEN_BACK_EVERY) {
        sync_file_range(file->fd, 0, 0, SYNC_FILE_RANGE_WRITE);
        file->unflushed = 0;
    }
    return true;
}

static bool is_disk_full(void)
{
    return errno == ENOSPC || errno == EDQUOT;
}

/* Whether the last failure was for lack of room, and some has been made. Keeps errno. */
static bool make_room(const ob_store_service *service, uint64_t size)
{
    int cause = errno;
    struct statvfs disk;
    if (!is_disk_full() || service->host.make_room == NULL)
        return false;
    uint64_t available = cause == ENOSPC && fstatvfs(service->folder, &disk) == 0 ? disk.f_bavail * disk.f_frsize : 0;
    bool has_made = service->host.make_room(size - ob_min(size, available) + SPARE_ROOM);
    errno = cause;
    return has_made;
}

static bool write_once(ob_folder_file *file, ob_file_writer *write, const void *context)
{
    ob_folder_name path = ob_folder_path(file->space, file->suffix);
    const char *name;
    int folder = make_parent(file->service, &path, &name);
    char draft[NAME_MAX];
    snprintf(draft, sizeof draft, "%s" OB_DRAFT_SUFFIX, name);
    int fd = folder < 0 ? -1 : ob_fd_above_stdio(openat(folder, draft, O_WRONLY | O_CREAT | O_TRUNC | O_CLOEXEC, 0600));
    file->fd = fd;
    /* Claiming the room first makes a full disk fail at once, where the file system can. */
    bool succeeds = fd >= 0 && (file->size == 0 || fallocate(fd, 0, 0, (off_t)file->size) == 0 || !is_disk_full()) &&
                    write(file, context) && fsync(fd) == 0 && renameat(folder, draft, folder, name) == 0 &&
                    fsync(folder) == 0;
    int cause = errno;
    if (!succeeds && fd >= 0)
        unlinkat(folder, draft, 0);
    errno = cause;
    close_quietly(fd);
    close_quietly(folder);
    return succeeds;
}

bool ob_folder_write(ob_folder_file *file, ob_file_writer *write, const void *context, ob_failure *failure)
{
    while (!write_once(file, write, context)) {
        if (!make_room(file->service, file->size))
            return fail_to_write(file->service, failure);
    }
    return true;
}

static bool change_entry(const ob_store_service *service, const ob_space *space, const char *suffix, bool is_wanted)
{
    ob_folder_name path = ob_folder_path(space, suffix);
    const char *name;
    int folder = make_parent(service, &path, &name);
    int fd =
        folder >= 0 && is_wanted ? ob_fd_above_stdio(openat(folder, name, O_WRONLY | O_CREAT | O_CLOEXEC, 0600)) : -1;
    bool succeeds =
        folder >= 0 && (is_wanted ? fd >= 0 : unlinkat(folder, name, 0) == 0 || errno == ENOENT) && fsync(folder) == 0;
    close_quietly(fd);
    close_quietly(folder);
    return succeeds;
}

bool ob_folder_touch(const ob_store_service *service, const ob_space *space, const char *suffix, ob_failure *failure)
{
    while (!change_entry(service, space, suffix, true)) {
        if (!make_room(service, 0))
            return fail_to_write(service, failure);
    }
    return true;
}

bool ob_folder_remove(const ob_store_service *service, const ob_space *space, const char *suffix, ob_failure *failure)
{
    return change_entry(service, space, suffix, false) || fail_to_write(service, failure);
}

/* The length of what precedes the suffix, if `name` is one that we could have made; else 0. */
static size_t stem_length(const char *name)
{
    size_t length = strcspn(name, ".");
    bool is_ours = length >= HASH_DIGITS && length < OB_MAX_STEM && name[length] == '.' &&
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
        size_t length = each->fts_level == 1 ? stem_length(each->fts_name) : 0;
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

bool ob_folder_read_space(ob_store_service *service, ob_space *space, ob_failure *failure)
{
    while (space->is_being_read)
        pthread_cond_wait(&service->changed, &service->lock);
    if (space->is_read || service->folder < 0)
        return true;
    space->is_being_read = true;
    space->share_count = 0;
    pthread_mutex_unlock(&service->lock);
    bool succeeds = ob_files_read(service, space, failure);
    pthread_mutex_lock(&service->lock);
    space->is_being_read = false;
    pthread_cond_broadcast(&service->changed);
    return space->is_read = succeeds;
}

/* The caller holds the service's lock. */
static void note_damage(ob_store_service *service, const ob_failure *failure)
{
    if (service->host.key_records != NULL)
        ob_log_with((ob_log_fields){.event = "store_damaged"}, "warning: %s", failure->message);
    if (service->damage.result == OB_STORE_OK)
        service->damage = *failure;
}

static void load_space(ob_store_service *service, ob_key_record *key_record, const char *stem)
{
    ob_failure failure = {0};
    pthread_mutex_lock(&service->lock);
    ob_space *space = ob_service_find_space(service, key_record, stem, &failure);
    if (space != NULL) {
        space->references++;
        ob_folder_read_space(service, space, &failure);
    }
    if (failure.result != OB_STORE_OK && !service->is_shut_down)
        note_damage(service, &failure);
    pthread_mutex_unlock(&service->lock);
    if (space != NULL && failure.result == OB_STORE_OK)
        ob_shares_bind(service, space);
    if (space != NULL)
        ob_service_release_space(service, space);
}

void ob_folder_load(ob_store_service *service, ob_key_record *key_record)
{
    struct dirent **names = NULL;
    int count = scandirat(service->folder, key_record->id, &names, NULL, alphasort);
    if (count < 0 && errno != ENOENT && errno != ENOTDIR) {
        ob_failure failure = {0};
        ob_fail(
            &failure, OB_STORE_DISK,
            "the server cannot read %.300s/%s (%s), so the spaces there are loaded only when their owner opens them",
            service->directory, key_record->id, strerror(errno));
        pthread_mutex_lock(&service->lock);
        note_damage(service, &failure);
        pthread_mutex_unlock(&service->lock);
    }
    char last[OB_MAX_STEM] = "", stem[OB_MAX_STEM];
    for (int i = 0; i < count; free(names[i++])) {
        const char *name = names[i]->d_name;
        snprintf(stem, sizeof stem, "%.*s", (int)stem_length(name), name);
        if (stem[0] != '\0' && strcmp(stem, last) != 0 && !service->is_shut_down)
            load_space(service, key_record, stem);
        memcpy(last, stem, sizeof last);
    }
    free((void *)names);
}
