/* Every worker must be able to write in /dev/shm, and Landlock cannot take a right back further down. So what keeps one
 * key from another's folder there is its random name: confined workers cannot list /dev/shm, or read that key's note.
 */
#include "supervisor/cache/jit_cache.h"

#include <errno.h>
#include <fcntl.h>
#include <glob.h>
#include <inttypes.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/file.h>
#include <sys/stat.h>
#include <sys/statvfs.h>
#include <time.h>
#include <unistd.h>

#include "base/compiler.h"
#include "job/environment.h"
#include "supervisor/cache/cache_folder.h"

#define MEMORY "/dev/shm"
#define PREFIX MEMORY "/outboard-jit-"
#define NOTE "jit"
#define DRIVERS_LIMIT ((uint64_t)1 << 30)

enum { DIGITS = 32, SECONDS_KEPT_EMPTY = 60, SECONDS_KEPT_UNUSED = 30 * 24 * 3600, SHARE_OF_MEMORY = 8 };

static bool is_well_named(const char *path)
{
    return strlen(path) == strlen(PREFIX) + DIGITS && strncmp(path, PREFIX, strlen(PREFIX)) == 0 &&
           strspn(path + strlen(PREFIX), "0123456789abcdef") == DIGITS;
}

static bool is_own_folder(const char *path, struct stat *facts)
{
    return is_well_named(path) && lstat(path, facts) == 0 && S_ISDIR(facts->st_mode) && facts->st_uid == geteuid();
}

static bool claim(const char *path)
{
    return is_well_named(path) && (mkdir(path, S_IRWXU) == 0 || errno == EEXIST) &&
           is_own_folder(path, &(struct stat){0}) && utimensat(AT_FDCWD, path, NULL, AT_SYMLINK_NOFOLLOW) == 0;
}

/* The name is kept when the folder has gone, unless another user has taken it: machines may share the note. */
ob_path ob_jit_cache_open(const char *key_folder)
{
    ob_path path = ob_note_read(key_folder, NOTE);
    uint64_t random[2];
    if (claim(path.text))
        return path;
    if (getentropy(random, sizeof random) != 0)
        return (ob_path){""};
    snprintf(path.text, sizeof path.text, PREFIX "%016" PRIx64 "%016" PRIx64, random[0], random[1]);
    return ob_note_write(key_folder, NOTE, path.text) && claim(path.text) ? path : (ob_path){""};
}

/* A worker holds a shared lock on its folder. One that it uses is only emptied, or another user could make it again. */
static bool remove_unless_used(const char *path, bool with_files)
{
    int folder = open(path, O_RDONLY | O_DIRECTORY | O_NOFOLLOW | O_CLOEXEC);
    if (folder < 0)
        return errno == ENOENT;
    bool is_used = flock(folder, LOCK_EX | LOCK_NB) != 0;
    bool removed = (!with_files || ob_empty_tree(path)) && (is_used || rmdir(path) == 0);
    int cause = errno;
    close(folder);
    errno = cause;
    return removed;
}

bool ob_jit_cache_remove(const char *key_folder)
{
    ob_path path = ob_note_read(key_folder, NOTE);
    return !is_well_named(path.text) || remove_unless_used(path.text, true);
}

bool ob_jit_cache_exists(const char *key_folder)
{
    ob_path path = ob_note_read(key_folder, NOTE);
    return is_well_named(path.text) && access(path.text, F_OK) == 0;
}

static void remove_abandoned(void)
{
    glob_t found;
    if (glob(PREFIX "*", GLOB_NOSORT, NULL, &found) != 0)
        return;
    for (char **path = found.gl_pathv; *path != NULL; path++) {
        struct stat facts;
        time_t unused = is_own_folder(*path, &facts) ? time(NULL) - facts.st_mtime : 0;
        if (unused > SECONDS_KEPT_EMPTY)
            remove_unless_used(*path, unused > SECONDS_KEPT_UNUSED);
    }
    globfree(&found);
}

/* Where release 0.1 had the driver write them: a folder for the owner, and one for each other key's id. */
static void remove_from_disk(const char *drivers_folder)
{
    ob_path all = ob_path_join(drivers_folder, "outboard");
    DIR *listing = opendir(all.text);
    if (listing == NULL)
        return;
    for (const char *key; (key = ob_cache_folder_next_key(listing)) != NULL;)
        ob_remove_tree(ob_path_join(all.text, key).text);
    closedir(listing);
    ob_remove_tree(ob_path_join(all.text, OB_OWNER_NAME).text);
    rmdir(all.text);
}

void ob_jit_caches_set_up(void)
{
    const char *chosen = ob_environment_get("CUDA_CACHE_PATH"), *home = ob_environment_get("HOME");
    if (chosen != NULL)
        remove_from_disk(chosen);
    if (home != NULL)
        remove_from_disk(ob_path_join(home, ".nv").text);
    remove_abandoned();

    /* A container's /dev/shm may be small, and the driver shares events through it. */
    struct statvfs memory;
    if (statvfs(MEMORY, &memory) == 0 && memory.f_blocks != 0) {
        char limit[24];
        snprintf(limit, sizeof limit, "%zu",
                 ob_min(DRIVERS_LIMIT, memory.f_blocks * memory.f_frsize / SHARE_OF_MEMORY));
        setenv("CUDA_CACHE_MAXSIZE", limit, 0);
    }
}
