#include "cli/keys/key_list.h"

#include <errno.h>
#include <fcntl.h>
#include <libgen.h>
#include <stdlib.h>
#include <string.h>
#include <sys/file.h>
#include <sys/stat.h>
#include <unistd.h>

#include "base/fd.h"
#include "cli/keys/key_terms.h"
#include "job/environment.h"
#include "job/settings_file.h"

#define HEADING                                                                                                        \
    "# The keys that `outboard serve` takes beside its owner's. It notices changes by itself.\nversion = 1\n"

typedef struct document {
    size_t size;
    char bytes[OB_MAX_SETTINGS_FILE + 1];
    ob_settings_file decoded;
} document;

ob_status ob_key_list_locate(const char *flag, const ob_key *owner, char *path, ob_error *error)
{
    if (flag == NULL && owner->path[0] == '\0')
        return ob_error_set(error, OB_INVALID,
                            OB_ENV_KEY " is set, so there is no key file for the list to lie beside; give --key-list");
    if (snprintf(path, PATH_MAX, "%s%s", flag != NULL ? flag : owner->path, flag != NULL ? "" : ".list") >= PATH_MAX)
        return ob_error_set(error, OB_INVALID, "the path of the list of keys is too long; give another");
    return OB_OK;
}

static ob_status interpret(const char *path, document *read, ob_key_list *list, ob_error *error)
{
    list->is_text = false;
    if (ob_settings_file_decode(read->bytes, read->size, path, &read->decoded, error) != OB_OK)
        return OB_INVALID;
    return ob_key_list_parse(read->decoded.text, path, list, error);
}

static ob_status load(const char *path, document *read, ob_key_list *list, ob_error *error)
{
    int fd = open(path, O_RDONLY | O_CLOEXEC | O_NOCTTY | O_NONBLOCK);
    ptrdiff_t size = fd >= 0 ? ob_fd_read(fd, read->bytes, sizeof read->bytes) : errno == ENOENT ? 0 : -1;
    int cause = errno;
    if (fd >= 0)
        close(fd);
    list->is_text = false;
    if (size < 0)
        return ob_error_set(error, OB_SYSTEM, "cannot read the list of keys %.300s (%s); name another with --key-list",
                            path, strerror(cause));
    read->size = (size_t)size;
    return interpret(path, read, list, error);
}

/* A list of a later version is bad input like any other. */
static ob_status as_mistake(ob_status status, ob_error *error)
{
    return status == OB_VERSION ? error->status = OB_INVALID : status;
}

ob_status ob_key_list_read(const char *path, ob_key_list *list, ob_error *error)
{
    static document read;
    ob_status status = load(path, &read, list, error);
    explicit_bzero(&read, sizeof read);
    return as_mistake(status, error);
}

/* The owner is kept, for root's changes to the list of a service's user. */
static ob_status store(const char *path, const char *folder, const document *changed, ob_error *error)
{
    char draft[PATH_MAX + sizeof ".XXXXXX"];
    snprintf(draft, sizeof draft, "%s.XXXXXX", path);
    struct stat old;
    bool takes_owner = geteuid() == 0 && (stat(path, &old) == 0 || stat(folder, &old) == 0);
    int fd = mkostemp(draft, O_CLOEXEC);
    bool stored = fd >= 0 && (!takes_owner || fchown(fd, old.st_uid, old.st_gid) == 0) &&
                  ob_fd_write(fd, changed->bytes, changed->size) && fsync(fd) == 0 && rename(draft, path) == 0;
    int cause = errno;
    if (fd >= 0)
        close(fd);
    if (fd >= 0 && !stored)
        unlink(draft);
    return stored
               ? OB_OK
               : ob_error_set(error, OB_SYSTEM, "cannot write %.300s (%s); %s", path, strerror(cause),
                              cause == ENOSPC || cause == EDQUOT ? "make room there" : "run this as the server's user");
}

/* Leaves `removal` with what there was of `name`. */
static ob_status rewrite(const char *path, document *edited, const char *name, const ob_key_terms *added,
                         ob_key_removal *removal, ob_error *error)
{
    FILE *to = fmemopen(edited->bytes, sizeof edited->bytes, "w");
    if (to == NULL)
        return ob_error_no_memory(error);
    if (edited->size == 0)
        fputs(HEADING, to);
    *removal = ob_key_list_copy_without(edited->decoded.text, name, to);
    if (added != NULL) {
        fputc('\n', to);
        ob_key_terms_write(added, to);
    }
    edited->size = (size_t)ftell(to);
    if (fclose(to) != 0 || edited->size >= OB_MAX_SETTINGS_FILE)
        return ob_error_set(error, OB_INVALID, "%.300s is full; remove some of its comments", path);
    return OB_OK;
}

static ob_status add_entry(const char *path, document *edited, const ob_key_terms *key, ob_error *error)
{
    static ob_key_list list;
    ob_key_removal removal = {0};
    if (load(path, edited, &list, error) != OB_OK || rewrite(path, edited, key->name, key, &removal, error) != OB_OK)
        return error->status;
    if (removal.has_secret)
        return ob_error_set(error, OB_INVALID, "there is a key named %s already; revoke it, or edit %.300s", key->name,
                            path);
    if (list.count == OB_MAX_KEYS)
        return ob_error_set(error, OB_INVALID, "%.300s is full with %d keys; revoke some", path, OB_MAX_KEYS);
    return interpret(path, edited, &list, error);
}

static ob_status remove_entry(const char *path, document *edited, const char *name, ob_key_revocation *done,
                              ob_error *error)
{
    static ob_key_list list;
    if (load(path, edited, &list, error) == OB_VERSION || !list.is_text ||
        rewrite(path, edited, name, NULL, &done->removal, error) != OB_OK)
        return error->status;
    if (!done->removal.was_found)
        return ob_error_set(error, OB_INVALID, "%.300s has no key named %s; see `outboard key list`", path, name);
    interpret(path, edited, &list, &done->mistake);
    done->trace = done->removal.has_secret ? ob_key_list_trace(&list, &done->removal.secret) : OB_KEY_ABSENT;
    return OB_OK;
}

/* Adds `added` or, if that is null, removes `name`. */
static ob_status change(const char *named, const ob_key_terms *added, const char *name, ob_key_revocation *done,
                        ob_error *error)
{
    static document edited;
    char path[PATH_MAX], copy[PATH_MAX];
    if (realpath(named, path) == NULL)
        snprintf(path, sizeof path, "%s", named);
    if (added != NULL)
        ob_key_make_parent_folders(path);
    const char *folder = dirname(memcpy(copy, path, sizeof copy));
    int lock = open(folder, O_RDONLY | O_DIRECTORY | O_CLOEXEC);
    flock(lock, LOCK_EX);
    ob_status status =
        added != NULL ? add_entry(path, &edited, added, error) : remove_entry(path, &edited, name, done, error);
    if (status == OB_OK)
        status = store(path, folder, &edited, error);
    if (lock >= 0)
        close(lock);
    return as_mistake(status, error);
}

ob_status ob_key_list_add(const char *path, const ob_key_terms *key, ob_error *error)
{
    return change(path, key, key->name, &(ob_key_revocation){0}, error);
}

ob_status ob_key_list_remove(const char *path, const char *name, ob_key_revocation *done, ob_error *error)
{
    *done = (ob_key_revocation){0};
    return change(path, NULL, name, done, error);
}
