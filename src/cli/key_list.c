#include "cli/key_list.h"

#include <errno.h>
#include <fcntl.h>
#include <libgen.h>
#include <stdlib.h>
#include <string.h>
#include <sys/file.h>
#include <sys/stat.h>
#include <unistd.h>

#include "cli/key_terms.h"
#include "cli/settings_file.h"
#include "link/fd.h"
#include "protocol/environment.h"

#define HEADING                                                                                                        \
    "# The keys that `outboard serve` takes beside its owner's. It notices changes by itself.\nversion = 1\n"

typedef struct document {
    size_t size;
    char bytes[OB_MAX_SETTINGS_FILE + 1];
    ob_settings_file parsed;
    ob_key_list list;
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

static ob_key_terms *find(ob_key_list *list, const char *name)
{
    for (ob_key_terms *each = list->keys; each < list->keys + list->count; each++) {
        if (strcmp(each->name, name) == 0)
            return each;
    }
    return NULL;
}

static ob_status take_setting(ob_key_list *list, const ob_setting *setting, ob_error *error)
{
    if (setting->section[0] == '\0')
        return ob_error_set(error, OB_INVALID, "put a key's [NAME] above this line");
    ob_key_terms *key = find(list, setting->section);
    if (key == NULL && list->count == OB_MAX_KEYS)
        return ob_error_set(error, OB_INVALID, "there are more than %d keys; revoke some", OB_MAX_KEYS);
    if (key == NULL && ob_key_terms_set_name(key = &list->keys[list->count++], setting->section, error) != OB_OK)
        return OB_INVALID;
    return ob_key_terms_set(key, setting->name, setting->value != NULL ? setting->value : "", error);
}

static ob_status interpret(const char *path, document *read, ob_error *error)
{
    ob_key_list *list = &read->list;
    memset(list, 0, sizeof *list);
    if (ob_settings_file_parse(read->bytes, read->size, path, &read->parsed, error) != OB_OK)
        return OB_INVALID;
    ob_error cause;
    for (const ob_setting *each = read->parsed.settings; each < read->parsed.settings + read->parsed.count; each++) {
        if (take_setting(list, each, &cause) != OB_OK)
            return ob_error_set(error, OB_INVALID, "%.250s, line %u: %.200s", path, each->line, cause.message);
    }
    for (const ob_key_terms *key = list->keys; key < list->keys + list->count; key++) {
        if (ob_secret_equal(&key->secret, &(ob_secret){0}))
            return ob_error_set(error, OB_INVALID, "%.300s: [%s] has no key; remove it, and use `outboard key add`",
                                path, key->name);
        for (const ob_key_terms *other = list->keys; other < key; other++) {
            if (ob_secret_equal(&key->secret, &other->secret))
                return ob_error_set(error, OB_INVALID, "%.250s: [%s] and [%s] have the same key; keep one", path,
                                    other->name, key->name);
        }
    }
    return OB_OK;
}

static ob_status load(const char *path, document *read, ob_error *error)
{
    int fd = open(path, O_RDONLY | O_CLOEXEC | O_NOCTTY | O_NONBLOCK);
    ptrdiff_t size = fd >= 0 ? ob_fd_read(fd, read->bytes, sizeof read->bytes) : errno == ENOENT ? 0 : -1;
    int cause = errno;
    if (fd >= 0)
        close(fd);
    if (size < 0)
        return ob_error_set(error, OB_SYSTEM, "cannot read the list of keys %.300s (%s); name another with --key-list",
                            path, strerror(cause));
    read->size = (size_t)size;
    return interpret(path, read, error);
}

ob_status ob_key_list_read(const char *path, ob_key_list *list, ob_error *error)
{
    static document read;
    ob_status status = load(path, &read, error);
    if (status == OB_OK)
        *list = read.list;
    explicit_bzero(&read, sizeof read);
    return status;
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

/* Writes the decoded `text` without the section `name`. Comments that follow its last setting are the next one's. */
static void copy_without(char *text, const ob_settings_file *parsed, const char *name, FILE *to)
{
    const ob_setting *next = parsed->settings, *end = next + parsed->count;
    bool is_inside = false;
    for (unsigned number = 1; *text != '\0'; number++) {
        size_t length = strcspn(text, "\n");
        while (next < end && next->line < number)
            next++;
        bool leads_to_it = next < end && strcmp(next->section, name) == 0;
        is_inside = leads_to_it && (is_inside || text[strspn(text, " ")] == '[');
        if (!is_inside)
            fprintf(to, "%.*s\n", (int)length, text);
        text += length + (text[length] == '\n');
    }
}

static ob_status rewrite(const char *path, document *edited, const char *name, const ob_key_terms *added,
                         ob_error *error)
{
    static ob_settings_file plain;
    bool exists = find(&edited->list, name) != NULL;
    if (exists && added != NULL)
        return ob_error_set(error, OB_INVALID, "there is a key named %s already; revoke it, or edit %.300s", name,
                            path);
    if (!exists && added == NULL)
        return ob_error_set(error, OB_INVALID, "%.300s has no key named %s; see `outboard key list`", path, name);
    if (added != NULL && edited->list.count == OB_MAX_KEYS)
        return ob_error_set(error, OB_INVALID, "%.300s is full with %d keys; revoke some", path, OB_MAX_KEYS);
    ob_settings_file_decode(edited->bytes, edited->size, path, &plain, NULL);
    FILE *to = fmemopen(edited->bytes, sizeof edited->bytes, "w");
    if (to == NULL)
        return ob_error_set(error, OB_NO_MEMORY, "out of memory; raise this process's limit");
    if (edited->size == 0)
        fputs(HEADING, to);
    copy_without(plain.text, &edited->parsed, name, to);
    if (added != NULL) {
        fputc('\n', to);
        ob_key_terms_write(added, to);
    }
    edited->size = (size_t)ftell(to);
    if (fclose(to) != 0 || edited->size >= OB_MAX_SETTINGS_FILE)
        return ob_error_set(error, OB_INVALID, "%.300s is full; remove some of its comments", path);
    return interpret(path, edited, error);
}

static ob_status change(const char *named, const char *name, const ob_key_terms *added, ob_error *error)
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
    ob_status status = load(path, &edited, error);
    if (status == OB_OK)
        status = rewrite(path, &edited, name, added, error);
    if (status == OB_OK)
        status = store(path, folder, &edited, error);
    if (lock >= 0)
        close(lock);
    return status;
}

ob_status ob_key_list_add(const char *path, const ob_key_terms *key, ob_error *error)
{
    return change(path, key->name, key, error);
}

ob_status ob_key_list_remove(const char *path, const char *name, ob_error *error)
{
    return change(path, name, NULL, error);
}
