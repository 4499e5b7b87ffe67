#include "server/supervisor/cache_folder.h"

#include <errno.h>
#include <fcntl.h>
#include <pwd.h>
#include <stdio.h>
#include <stdlib.h>
#include <sys/stat.h>
#include <time.h>
#include <unistd.h>

#include "base/log.h"
#include "content/shelf.h"
#include "protocol/environment.h"
#include "protocol/key.h"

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

void ob_cache_folder_remove_answers(int folder, const char *key)
{
    char path[OB_KEY_ID_DIGITS + sizeof "/" OB_ANSWERS_FOLDER];
    snprintf(path, sizeof path, "%s/" OB_ANSWERS_FOLDER, key);
    int answers = openat(folder, path, O_RDONLY | O_DIRECTORY | O_NOFOLLOW | O_CLOEXEC);
    DIR *listing = answers >= 0 ? fdopendir(answers) : NULL;
    for (const struct dirent *each; listing != NULL && (each = readdir(listing)) != NULL;)
        unlinkat(answers, each->d_name, 0);
    if (listing != NULL)
        closedir(listing);
    else if (answers >= 0)
        close(answers);
    unlinkat(folder, path, AT_REMOVEDIR);
}

/* Nobody else would: only a key's own workers evict from its folder. */
static void remove_unused(const char *path)
{
    DIR *listing = opendir(path);
    for (const char *key; listing != NULL && (key = ob_cache_folder_next_key(listing)) != NULL;) {
        struct stat folder;
        if (fstatat(dirfd(listing), key, &folder, AT_SYMLINK_NOFOLLOW) == 0 && S_ISDIR(folder.st_mode) &&
            time(NULL) - folder.st_mtime > SECONDS_KEPT_UNUSED) {
            ob_cache_folder_remove_answers(dirfd(listing), key);
            ob_shelf_remove(dirfd(listing), key);
        }
    }
    if (listing != NULL)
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
    remove_unused(path);
    return OB_OK;
}

bool ob_cache_folder_grant(ob_grant *grant, ob_error *error)
{
    char *path = grant->cache.folder;
    size_t length = strlen(path);
    if (length == 0)
        return true;
    char id[OB_DIGEST_TEXT];
    ob_digest digest;
    if (grant->is_owner && grant->cache.name[0] != '\0') {
        ob_digest_piece(grant->cache.name, strlen(grant->cache.name), &digest);
        ob_digest_format(&digest, id);
    } else {
        memcpy(id, grant->key_id, sizeof grant->key_id);
        memcpy(grant->cache.name, grant->key_name, sizeof grant->key_name);
    }
    snprintf(path + length, PATH_MAX - length, "/%.*s", OB_KEY_ID_DIGITS, id);
    ob_key_make_parent_folders(path); /* someone may have removed it all */
    bool granted = (mkdir(path, S_IRWXU) == 0 || errno == EEXIST) && ob_path_list_add(&grant->own, path, NULL) == OB_OK;
    int cause = errno;
    utimensat(AT_FDCWD, path, NULL, 0);
    path[length] = '\0';
    if (!ob_grant_hide(grant, path, error))
        return false;
    if (granted) {
        path[length] = '/';
    } else {
        ob_log("cannot make a folder in %s (%s); this session goes without a cache", path, strerror(cause));
        path[0] = '\0';
    }
    return true;
}
