/* The files of one space. STEM stands for its name.
 *
 *     STEM.safetensors                  the snapshot: the whole space at one version
 *     STEM.changes/VERSION              what changed up to that version, applied in order
 *     STEM.changes/whole.safetensors    is loaded in the snapshot's place; see `goes_aside`
 *     STEM.shares                       who else may use it
 *     STEM.unsaved                      empty. Exists while an acknowledged write may be in memory alone
 *     STEM.lost                         what that becomes if it is found at the next start */
#include <dirent.h>
#include <errno.h>
#include <fcntl.h>
#include <inttypes.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/stat.h>
#include <unistd.h>

#include "base/fd.h"
#include "base/log.h"
#include "store/service/service.h"

#define ASIDE_SUFFIX OB_CHANGES_SUFFIX "/whole" OB_SNAPSHOT_SUFFIX

enum { MOST_CHANGES = 1000, DISK_BLOCK = 4096 };

typedef struct change_file {
    uint64_t version, size;
} change_file;

typedef struct file_name {
    char text[64];
} file_name;

static file_name name_change(uint64_t version)
{
    file_name suffix;
    snprintf(suffix.text, sizeof suffix.text, OB_CHANGES_SUFFIX "/%" PRIu64, version);
    return suffix;
}

static bool find(const ob_store_service *service, const ob_space *space, const char *suffix, struct stat *file)
{
    return fstatat(service->folder, ob_folder_path(space, suffix).text, file, 0) == 0;
}

static bool discard(const ob_store_service *service, const ob_space *space, const char *suffix)
{
    return unlinkat(service->folder, ob_folder_path(space, suffix).text, 0) == 0 || errno == ENOENT;
}

/* Without memory the file is only kept until the next start. */
static void list_change(ob_files *files, uint64_t version, uint64_t size)
{
    pthread_mutex_lock(&files->lock);
    change_file *added = (change_file *)ob_buffer_extend(&files->changes, sizeof *added);
    if (added != NULL) {
        *added = (change_file){version, ob_align_up(size, DISK_BLOCK)};
        files->changes_size += added->size;
    }
    pthread_mutex_unlock(&files->lock);
}

/* One at a time, since deleting a large file is slow. */
static void discard_changes_through(const ob_store_service *service, ob_space *space, uint64_t version)
{
    ob_files *files = &space->files;
    for (;;) {
        pthread_mutex_lock(&files->lock);
        change_file *all = (change_file *)files->changes.bytes;
        change_file oldest = files->changes.size > 0 ? *all : (change_file){.version = UINT64_MAX};
        if (oldest.version <= version) {
            memmove(all, all + 1, files->changes.size -= sizeof oldest);
            files->changes_size -= oldest.size;
        }
        pthread_mutex_unlock(&files->lock);
        if (oldest.version > version)
            return;
        discard(service, space, name_change(oldest.version).text);
    }
}

bool ob_files_write_changes(ob_store_service *service, const ob_changes *changes, ob_failure *failure)
{
    uint64_t version = changes->pin->version, size = ob_changes_measure(changes);
    file_name suffix = name_change(version);
    ob_folder_file file = {service, changes->space, suffix.text, .size = size};
    if (!ob_folder_write(&file, ob_changes_write, changes, failure))
        return false;
    list_change(&changes->space->files, version, size);
    return true;
}

/* Several servers each save by their own clock, so only the snapshot that a client asked for is sure to fit the other
 * servers'. It is kept, unless the space has shrunk so much that it would hold more of the disk than the key may. */
static bool goes_aside(const ob_files *files, const ob_pin *pin)
{
    return pin->purpose == OB_PIN_WRITEBACK && pin->shard.count > 1 && files->snapshot_size <= 2 * pin->size;
}

bool ob_files_write_whole(ob_store_service *service, ob_space *space, const ob_pin *pin, bool may_give_up,
                          ob_failure *failure)
{
    ob_files *files = &space->files;
    bool is_aside = goes_aside(files, pin), is_newest = pin->version >= files->whole_version;
    bool is_needed = pin->purpose == OB_PIN_WRITEBACK
                         ? pin->version > files->whole_version
                         : pin->version > files->snapshot_version || files->snapshot_size == 0;
    ob_folder_file file = {service, space, is_aside ? ASIDE_SUFFIX : OB_SNAPSHOT_SUFFIX, .may_give_up = may_give_up};
    if (is_needed && !ob_snapshot_save(&file, pin, failure))
        return false;
    if (is_needed && !is_aside) {
        files->snapshot_version = pin->version;
        files->snapshot_size = file.size;
    }
    if (!is_newest || (!is_needed && is_aside))
        return true;
    if (!is_aside && files->has_aside && files->snapshot_version == pin->version) {
        if (!ob_folder_remove(service, space, ASIDE_SUFFIX, failure))
            return false;
        files->has_aside = false;
    }
    files->has_aside |= is_aside;
    files->whole_version = pin->version;
    files->whole_size = is_aside ? file.size : files->snapshot_size;
    discard_changes_through(service, space, pin->version);
    return true;
}

bool ob_files_exceed(ob_space *space, double ratio)
{
    ob_files *files = &space->files;
    pthread_mutex_lock(&files->lock);
    bool exceeds =
        files->changes.size > 0 && (double)(files->whole_size + files->changes_size) > ratio * (double)space->size;
    pthread_mutex_unlock(&files->lock);
    return exceeds;
}

bool ob_files_are_many(ob_space *space)
{
    pthread_mutex_lock(&space->files.lock);
    bool are_many = space->files.changes.size / sizeof(change_file) >= MOST_CHANGES;
    pthread_mutex_unlock(&space->files.lock);
    return are_many;
}

bool ob_files_flag_unsaved(ob_store_service *service, ob_space *space, ob_failure *failure)
{
    return ob_folder_touch(service, space, OB_UNSAVED_SUFFIX, failure);
}

void ob_files_unflag_unsaved(const ob_store_service *service, const ob_space *space)
{
    discard(service, space, OB_UNSAVED_SUFFIX);
}

void ob_files_forget_loss(const ob_store_service *service, ob_space *space)
{
    if (space->lost_at != 0 && discard(service, space, OB_LOST_SUFFIX))
        space->lost_at = 0;
}

/* ---- Loading ---- */

typedef bool file_reader(ob_space *space, int fd, ob_failure *failure);

static bool name_the_missing(const ob_store_service *service, const ob_space *space, const char *suffix,
                             const ob_failure *cause, ob_failure *damage)
{
    return ob_fail(damage, cause->result == OB_STORE_FULL ? OB_STORE_FULL : OB_STORE_DISK,
                   "the server cannot load %.120s/%.150s: %.200s. Mend that or move the file away, and try again",
                   service->directory, ob_folder_path(space, suffix).text, cause->message);
}

/* One that is not there counts as read, and has no size. */
static bool read_file(const ob_store_service *service, ob_space *space, const char *suffix, file_reader *read,
                      uint64_t *size, ob_failure *damage)
{
    ob_failure failure = {0};
    struct stat file = {0};
    int fd = ob_fd_above_stdio(
        openat(service->folder, ob_folder_path(space, suffix).text, O_RDONLY | O_CLOEXEC | O_NONBLOCK));
    if (fd >= 0 && fstat(fd, &file) == 0)
        read(space, fd, &failure);
    else if (errno != ENOENT && errno != ENOTDIR)
        ob_fail(&failure, OB_STORE_DISK, "%s", strerror(errno));
    if (fd >= 0)
        close(fd);
    *size = (uint64_t)file.st_size;
    return failure.result == OB_STORE_OK || name_the_missing(service, space, suffix, &failure, damage);
}

static bool read_whole(const ob_store_service *service, ob_space *space, ob_failure *failure)
{
    ob_files *files = &space->files;
    uint64_t size;
    struct stat snapshot;
    if (!read_file(service, space, ASIDE_SUFFIX, ob_snapshot_load, &size, failure))
        return false;
    files->has_aside = size > 0;
    if (!files->has_aside && !read_file(service, space, OB_SNAPSHOT_SUFFIX, ob_snapshot_load, &size, failure))
        return false;
    files->whole_version = space->version;
    files->whole_size = size;
    files->snapshot_version = files->has_aside ? 0 : space->version;
    files->snapshot_size = find(service, space, OB_SNAPSHOT_SUFFIX, &snapshot) ? (uint64_t)snapshot.st_size : 0;
    return true;
}

static bool read_changes(const ob_store_service *service, ob_space *space, ob_failure *failure)
{
    struct dirent **names;
    int count = scandirat(service->folder, ob_folder_path(space, OB_CHANGES_SUFFIX).text, &names, NULL, versionsort);
    if (count < 0) {
        ob_failure cause = {0};
        return errno == ENOENT || errno == ENOTDIR || ob_fail(&cause, OB_STORE_DISK, "%s", strerror(errno)) ||
               name_the_missing(service, space, OB_CHANGES_SUFFIX, &cause, failure);
    }
    bool succeeds = true;
    for (int i = 0; i < count; free(names[i++])) {
        const char *name = names[i]->d_name;
        uint64_t version = strtoull(name, NULL, 10), size;
        file_name suffix;
        snprintf(suffix.text, sizeof suffix.text, OB_CHANGES_SUFFIX "/%.40s", name);
        if (strcmp(suffix.text, name_change(version).text) != 0) {
            if (strstr(name, OB_DRAFT_SUFFIX) != NULL)
                discard(service, space, suffix.text);
        } else if (succeeds && (succeeds = read_file(service, space, suffix.text, ob_changes_load, &size, failure))) {
            list_change(&space->files, version, size);
        }
    }
    free((void *)names);
    return succeeds;
}

/* The versions that were lost came from the clock, and must not come again even if that has since been set back. */
static void skip_lost_versions(ob_space *space, const struct stat *flag)
{
    const uint64_t more_than_are_lost = UINT64_C(1) << 32;
    uint64_t reached = ob_max(space->version, (uint64_t)flag->st_mtime * 1000000);
    if (space->least_version <= reached)
        space->least_version = reached + more_than_are_lost;
}

static bool look_for_loss(const ob_store_service *service, ob_space *space, ob_failure *damage)
{
    struct stat flag;
    ob_failure cause = {0};
    ob_folder_name unsaved = ob_folder_path(space, OB_UNSAVED_SUFFIX), lost = ob_folder_path(space, OB_LOST_SUFFIX);
    bool is_news = find(service, space, OB_UNSAVED_SUFFIX, &flag);
    if (is_news)
        renameat(service->folder, unsaved.text, service->folder, lost.text); /* else it is news the next time too */
    if (!is_news && (errno != ENOENT || !find(service, space, OB_LOST_SUFFIX, &flag)))
        return errno == ENOENT || errno == ENOTDIR || ob_fail(&cause, OB_STORE_DISK, "%s", strerror(errno)) ||
               name_the_missing(service, space, OB_LOST_SUFFIX, &cause, damage);
    space->lost_at = is_news ? time(NULL) : flag.st_ctime;
    skip_lost_versions(space, &flag);
    if (is_news && service->host.key_records != NULL)
        ob_log_with((ob_log_fields){.event = "store_lost"},
                    "warning: the store had not saved the last writes to %s/%s when it ended; its clients are told",
                    service->directory, ob_folder_path(space, "").text);
    return true;
}

static bool read_tensors(ob_store_service *service, ob_space *space, ob_failure *failure)
{
    ob_failure cause = {0};
    space->account.is_loading = true;
    bool succeeds = read_whole(service, space, failure) && read_changes(service, space, failure);
    space->account.is_loading = false;
    return succeeds && (space->account.used == 0 || ob_store_quota_check(&service->quota, &cause) ||
                        name_the_missing(service, space, OB_SNAPSHOT_SUFFIX, &cause, failure));
}

bool ob_files_read(ob_store_service *service, ob_space *space, ob_failure *failure)
{
    discard(service, space, OB_SHARES_SUFFIX OB_DRAFT_SUFFIX);
    discard(service, space, OB_SNAPSHOT_SUFFIX OB_DRAFT_SUFFIX);
    if (!read_file(service, space, OB_SHARES_SUFFIX, ob_shares_load, &(uint64_t){0}, failure) ||
        !read_tensors(service, space, failure) || !look_for_loss(service, space, failure)) {
        ob_space_clear(space);
        space->files.changes.size = space->files.changes_size = 0;
        return false;
    }
    for (const ob_stored_tensor *each = LIST_FIRST(&space->tensors); each != NULL; each = LIST_NEXT(each, entry))
        space->size += ob_stored_tensor_file_size(each);
    space->writeback.saved_version = space->writeback.passed_version = space->version;
    return true;
}
