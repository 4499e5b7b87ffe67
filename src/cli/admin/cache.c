/* `outboard cache`: what the content cache on this machine holds, and clearing it. No server need be running. */
#include "cli/admin/cache.h"

#include <ctype.h>
#include <errno.h>
#include <inttypes.h>
#include <stdio.h>
#include <stdlib.h>
#include <time.h>

#include "base/json.h"
#include "base/log.h"
#include "base/quantity.h"
#include "cli/options/commands.h"
#include "cli/options/options.h"
#include "content/sealed.h"
#include "supervisor/cache/cache_folder.h"
#include "supervisor/cache/jit_cache.h"

#define DEFAULT_LIMIT ((uint64_t)32 << 30)
#define NAME_CHARACTERS "abcdefghijklmnopqrstuvwxyzABCDEFGHIJKLMNOPQRSTUVWXYZ0123456789-_.@"

static void tidy(const char *chosen)
{
    char path[PATH_MAX];
    if (ob_cache_folder_locate(chosen, path, NULL) == OB_OK)
        ob_cache_folder_tidy(path);
}

ob_status ob_cache_set_up(ob_cache_config *terms, ob_error *error)
{
    const char *limit = ob_flags.cache_limit, *name = ob_flags.cache_as != NULL ? ob_flags.cache_as : "";
    *terms = (ob_cache_config){.limit = DEFAULT_LIMIT};
    if (limit != NULL &&
        (!ob_parse_size(limit, &terms->limit) || (terms->limit > 0 && terms->limit < OB_CONTENT_PIECE)))
        return ob_error_set(error, OB_INVALID, "--cache-limit takes a size from 1M up, such as 100G, not \"%.100s\"",
                            limit);
    if (strlen(name) > OB_MAX_KEY_NAME || name[strspn(name, NAME_CHARACTERS)] != '\0')
        return ob_error_set(error, OB_INVALID,
                            "--cache-as takes up to %d ASCII letters, digits and -_.@, not \"%.100s\"", OB_MAX_KEY_NAME,
                            name);
    for (size_t i = 0; name[i] != '\0'; i++)
        terms->name[i] = (char)tolower(name[i]);
    tidy(NULL); /* whatever the options, since `--via` fills this one */
    if (ob_flags.cache_dir != NULL)
        tidy(ob_flags.cache_dir);
    ob_jit_caches_set_up();
    if (ob_flags.no_cache != NULL || terms->limit == 0 ||
        (ob_cache_folder_locate(ob_flags.cache_dir, terms->folder, error) == OB_OK &&
         ob_cache_folder_prepare(terms->folder, error) == OB_OK))
        return OB_OK;
    if (ob_flags.cache_dir != NULL)
        return error->status;
    ob_log("warning: serving without a content cache: %s", error->message);
    terms->folder[0] = '\0';
    return OB_OK;
}

ob_status ob_cache_forget_key(const char *key_id, ob_error *error)
{
    char path[PATH_MAX];
    ob_status status = ob_cache_folder_locate(ob_flags.cache_dir, path, error);
    if (status != OB_OK || ob_cache_folder_remove_key(path, key_id) || errno == ENOTDIR)
        return status;
    return ob_error_set(error, OB_SYSTEM,
                        "cannot remove the key's cache, %.300s/%s (%s); remove it as the server's user", path, key_id,
                        strerror(errno));
}

typedef struct key_cache {
    char id[OB_KEY_ID_DIGITS + 1], name[OB_DISK_CACHE_MAX_LABEL + 1];
    ob_disk_cache_summary summary;
} key_cache;

typedef struct request {
    char folder[PATH_MAX];
    const char *key; /* null for all */
    bool clears;
    ob_buffer caches;
} request;

static ob_status visit(request *asked, int folder, const char *id, ob_error *error)
{
    ob_disk_cache disk_cache;
    key_cache found = {0};
    bool done = ob_disk_cache_open(folder, id, OB_SEALED_FORMAT, false, &disk_cache);
    if (!done && errno == ENOENT)
        return OB_OK;
    if (done) {
        memcpy(found.id, id, sizeof found.id);
        ob_disk_cache_read_label(&disk_cache, found.name);
    }
    if (done && (asked->key == NULL || strcasecmp(asked->key, found.name) == 0 || strcasecmp(asked->key, id) == 0)) {
        uint8_t *to = ob_buffer_extend(&asked->caches, sizeof found);
        done = to != NULL && ob_disk_cache_summarize(&disk_cache, &found.summary) &&
               (!asked->clears || ob_disk_cache_clear(&disk_cache));
        if (done)
            memcpy(to, &found, sizeof found);
        if (done && asked->clears)
            ob_cache_folder_clear_rest(asked->folder, id);
    }
    ob_disk_cache_close(&disk_cache);
    return done ? OB_OK
                : ob_error_set(error, OB_SYSTEM, "cannot %s %.300s/%s (%s); run this as the server's user",
                               asked->clears ? "clear" : "read", asked->folder, id, strerror(errno));
}

static ob_status visit_all(request *asked, ob_error *error)
{
    if (asked->clears)
        ob_cache_folder_tidy(asked->folder);
    DIR *listing = opendir(asked->folder);
    if (listing == NULL && errno != ENOENT)
        return ob_error_set(error, OB_SYSTEM, "cannot read %.300s (%s); give the server's --cache-dir, as its user",
                            asked->folder, strerror(errno));
    ob_status status = OB_OK;
    for (const char *id; listing != NULL && status == OB_OK && (id = ob_cache_folder_next_key(listing)) != NULL;)
        status = visit(asked, dirfd(listing), id, error);
    if (listing != NULL)
        closedir(listing);
    if (status == OB_OK && asked->key != NULL && asked->caches.size == 0)
        return ob_error_set(error, OB_INVALID, "the cache has nothing of a key \"%.100s\"; `outboard cache` lists them",
                            asked->key);
    return status;
}

static int largest_first(const void *a, const void *b)
{
    const key_cache *left = a, *right = b;
    if (left->summary.bytes != right->summary.bytes)
        return left->summary.bytes > right->summary.bytes ? -1 : 1;
    return strcmp(left->id, right->id);
}

static void add_summary(ob_json *json, yyjson_mut_val *to, const ob_disk_cache_summary *summary)
{
    yyjson_mut_obj_add_uint(json->doc, to, "entries", summary->entries);
    yyjson_mut_obj_add_uint(json->doc, to, "bytes", summary->bytes);
}

static void print_json(const request *asked, const key_cache *caches, size_t count, const ob_disk_cache_summary *total)
{
    ob_json json;
    ob_json_begin(&json);
    yyjson_mut_val *all = yyjson_mut_obj(json.doc);
    yyjson_mut_obj_add_int(json.doc, all, "version", 1);
    ob_json_add_text(&json, all, "folder", asked->folder);
    yyjson_mut_obj_add_bool(json.doc, all, "cleared", asked->clears);
    add_summary(&json, all, total);
    yyjson_mut_val *keys = yyjson_mut_obj_add_arr(json.doc, all, "keys");
    for (size_t i = 0; i < count; i++) {
        yyjson_mut_val *key = yyjson_mut_arr_add_obj(json.doc, keys);
        ob_json_add_text(&json, key, "name", caches[i].name);
        ob_json_add_text(&json, key, "id", caches[i].id);
        add_summary(&json, key, &caches[i].summary);
        ob_json_add_nonzero(&json, key, "last_used", (uint64_t)caches[i].summary.last_used);
    }
    ob_json_print(&json, all, YYJSON_WRITE_PRETTY_TWO_SPACES);
}

static void print_table(const key_cache *caches, size_t count)
{
    printf("%-16s %-32s %9s %10s  %s\n", "KEY", "ID", "ENTRIES", "SIZE", "LAST USED");
    for (const key_cache *each = caches; each < caches + count; each++) {
        char used[32] = "-";
        struct tm local;
        if (each->summary.last_used != 0 && localtime_r(&(time_t){each->summary.last_used}, &local) != NULL)
            strftime(used, sizeof used, "%Y-%m-%d %H:%M", &local);
        printf("%-16s %-32s %9" PRIu64 " %10s  %s\n", each->name, each->id, each->summary.entries,
               ob_format_size(each->summary.bytes).text, used);
    }
}

static void print(const request *asked, bool as_json)
{
    key_cache *caches = (key_cache *)asked->caches.bytes;
    size_t count = asked->caches.size / sizeof *caches;
    ob_disk_cache_summary total = {0};
    if (count > 0)
        qsort(caches, count, sizeof *caches, largest_first);
    for (size_t i = 0; i < count; i++) {
        total.entries += caches[i].summary.entries;
        total.bytes += caches[i].summary.bytes;
    }
    if (as_json) {
        print_json(asked, caches, count, &total);
        return;
    }
    if (count > 0 && !asked->clears)
        print_table(caches, count);
    printf("%s%" PRIu64 " %s, %s, %s %s\n", asked->clears ? "removed " : "", total.entries,
           total.entries == 1 ? "entry" : "entries", ob_format_size(total.bytes).text, asked->clears ? "from" : "in",
           asked->folder);
}

int ob_command_cache(char **arguments)
{
    ob_usage usage = {"cache", "[list|clear] [KEY]",
                      "Shows or clears this machine's cache of modules and uploads: all of it, or one key's part."};
    char **operands = ob_options_parse_mixed(&usage, arguments);
    const char *words[3] = {0};
    for (size_t i = 0; i < OB_COUNT(words) && operands[i] != NULL; i++)
        words[i] = operands[i];
    request asked = {.key = words[1], .clears = words[0] != NULL && strcmp(words[0], "clear") == 0};
    ob_error error;
    if (words[2] != NULL || (words[0] != NULL && !asked.clears && strcmp(words[0], "list") != 0)) {
        ob_log("unexpected \"%.100s\"; use `outboard cache [list|clear] [KEY]`", words[words[2] != NULL ? 2 : 0]);
        return OB_EXIT_USAGE;
    }
    ob_status status = ob_cache_folder_locate(ob_flags.cache_dir, asked.folder, &error);
    if (status == OB_OK && (status = visit_all(&asked, &error)) == OB_OK)
        print(&asked, ob_flags.json != NULL);
    ob_buffer_free(&asked.caches);
    if (status == OB_OK && fflush(stdout) != 0)
        status = ob_error_set(&error, OB_SYSTEM, "cannot write the output (%s)", strerror(errno));
    return status == OB_OK ? EXIT_SUCCESS : ob_exit_status_for(&error);
}
