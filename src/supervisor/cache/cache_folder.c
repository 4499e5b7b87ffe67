#include "supervisor/cache/cache_folder.h"

#include <errno.h>
#include <fcntl.h>
#include <pwd.h>
#include <stdio.h>
#include <stdlib.h>
#include <sys/stat.h>
#include <time.h>
#include <unistd.h>

#include "base/log.h"
#include "content/sealed.h"
#include "job/environment.h"
#include "job/key.h"
#include "supervisor/cache/jit_cache.h"

#define PLAIN_FORMAT "v1" /* of release 0.1 */

enum { SECONDS_KEPT_UNUSED = 30 * 24 * 3600, LONGEST = PATH_MAX - OB_KEY_ID_DIGITS - 2 };

ob_status ob_cache_folder_locate(const char *chosen, char path[PATH_MAX], ob_error *error)
{
    const char *base = ob_environment_get("XDG_CACHE_HOME"), *rest = "/outboard";
    if (chosen != NULL) {
        base = chosen;
        rest = "";
    } else if (base == NULL || base[0] != '/') {
        const struct passwd *user = (base = ob_environment_get("HOME")) == NULL ? getpwuid(geteuid()) : NULL;
        base = user != NULL ? user->pw_dir : base;
        rest = "/.cache/outboard";
    }
    if (base == NULL || base[0] == '\0' || snprintf(path, PATH_MAX, "%s%s/content", base, rest) >= LONGEST)
        return ob_error_set(error, OB_INVALID, "the cache's path is empty or too long; give another with --cache-dir");
    return OB_OK;
}

const char *ob_cache_folder_next_key(DIR *listing)
{
    for (const struct dirent *each; (each = readdir(listing)) != NULL;)
        if (strlen(each->d_name) == OB_KEY_ID_DIGITS && strspn(each->d_name, "0123456789abcdef") == OB_KEY_ID_DIGITS)
            return each->d_name;
    return NULL;
}

void ob_cache_folder_clear_rest(const char *path, const char *key)
{
    ob_path folder = ob_path_join(path, key);
    ob_jit_cache_remove(folder.text);
    ob_remove_tree(ob_path_join(folder.text, OB_ANSWERS_FOLDER).text);
}

/* While a worker of the key lives, its notes stay, so that the server can remove what it may yet compile. */
static bool remove_once(const char *folder)
{
    if (!ob_jit_cache_remove(folder))
        return false;
    if (!ob_jit_cache_exists(folder))
        return ob_remove_tree(folder);
    return ob_remove_tree(ob_path_join(folder, OB_SEALED_FORMAT).text) &&
           ob_remove_tree(ob_path_join(folder, OB_ANSWERS_FOLDER).text);
}

bool ob_cache_folder_remove_key(const char *path, const char *key)
{
    enum { TRIES = 5 }; /* a worker that is being ended may still add a file */
    ob_path folder = ob_path_join(path, key);
    for (int i = 0; i < TRIES; i++) {
        if (remove_once(folder.text))
            return true;
    }
    return false;
}

static void remove_plain(const char *key_folder)
{
    ob_path plain = ob_path_join(key_folder, PLAIN_FORMAT);
    if (lstat(plain.text, &(struct stat){0}) != 0)
        return;
    if (ob_remove_tree(plain.text))
        ob_log("removed %s, where an earlier release kept uploads unencrypted", plain.text);
    else
        ob_log("warning: cannot remove %s, where an earlier release kept uploads unencrypted (%s); remove it yourself",
               plain.text, strerror(errno));
}

/* Nobody else would: only a key's own workers evict from its folder. */
void ob_cache_folder_tidy(const char *path)
{
    DIR *listing = opendir(path);
    if (listing == NULL)
        return;
    for (const char *key; (key = ob_cache_folder_next_key(listing)) != NULL;) {
        struct stat folder;
        if (fstatat(dirfd(listing), key, &folder, AT_SYMLINK_NOFOLLOW) != 0)
            continue;
        remove_plain(ob_path_join(path, key).text);
        if (S_ISDIR(folder.st_mode) && time(NULL) - folder.st_mtime > SECONDS_KEPT_UNUSED)
            ob_cache_folder_remove_key(path, key);
    }
    closedir(listing);
}

ob_status ob_cache_folder_prepare(char path[PATH_MAX], ob_error *error)
{
    char real[PATH_MAX];
    struct stat folder;
    if (!ob_key_make_parent_folders(path) || (mkdir(path, S_IRWXU) != 0 && errno != EEXIST) ||
        realpath(path, real) == NULL || stat(real, &folder) != 0 || access(real, W_OK) != 0)
        return ob_error_set(error, OB_SYSTEM, "cannot keep a cache in %.300s (%s); choose a place with --cache-dir",
                            path, strerror(errno));
    if (!S_ISDIR(folder.st_mode) || folder.st_uid != geteuid() || strlen(real) >= LONGEST)
        return ob_error_set(error, OB_SYSTEM, "%.300s is not a folder of this user's; choose a place with --cache-dir",
                            path);
    memcpy(path, real, strlen(real) + 1);
    return OB_OK;
}

static bool is_on_same_disk(int a, int b)
{
    struct stat first, second;
    return fstat(a, &first) == 0 && fstat(b, &second) == 0 && first.st_dev == second.st_dev;
}

uint64_t ob_cache_folder_give_way(const ob_cache_config *cache, int needy, uint64_t bytes)
{
    DIR *listing = opendir(cache->folder);
    if (listing == NULL)
        return 0;
    ob_buffer opened = {0};
    for (const char *key; (key = ob_cache_folder_next_key(listing)) != NULL;) {
        ob_disk_cache disk_cache;
        uint8_t *to;
        if (ob_disk_cache_open(dirfd(listing), key, OB_SEALED_FORMAT, false, &disk_cache) &&
            is_on_same_disk(disk_cache.folder, needy) && (to = ob_buffer_extend(&opened, sizeof disk_cache)) != NULL)
            memcpy(to, &disk_cache, sizeof disk_cache);
        else
            ob_disk_cache_close(&disk_cache);
    }
    closedir(listing);
    ob_disk_cache *disk_caches = (ob_disk_cache *)opened.bytes;
    size_t count = opened.size / sizeof *disk_caches;
    uint64_t freed = ob_disk_caches_give_way(disk_caches, count, bytes);
    for (size_t i = 0; i < count; i++)
        ob_disk_cache_close(&disk_caches[i]);
    ob_buffer_free(&opened);
    return freed;
}
