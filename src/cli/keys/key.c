/* `outboard key add`, `list` and `revoke`. They change a file, which a running server follows. */
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#include "base/clock.h"
#include "base/json.h"
#include "base/log.h"
#include "base/quantity.h"
#include "cli/admin/cache.h"
#include "cli/keys/key_list.h"
#include "cli/keys/key_terms.h"
#include "cli/options/commands.h"
#include "cli/options/options.h"
#include "supervisor/orphaned_snapshots.h"

static ob_status locate(char *path, ob_error *error)
{
    ob_key owner;
    ob_status status = ob_key_locate(ob_flags.key_file, &owner, error);
    return status == OB_OK ? ob_key_list_locate(ob_flags.key_list, &owner, path, error) : status;
}

/* On the command line, an expiry may also be a time from now. */
static ob_status take_term(ob_key_terms *key, const ob_option *option, ob_error *error)
{
    const char *term = option->name + strlen("--"), *value = *option->value;
    bool is_expiry = strcmp(term, "expires") == 0;
    int64_t from_now;
    ob_error cause;
    if (is_expiry && !ob_parse_count(value, UINT64_MAX / 2, &(uint64_t){0}) && ob_parse_duration(value, &from_now))
        key->expires = time(NULL) + (time_t)((from_now + OB_SECOND - 1) / OB_SECOND);
    else if (ob_key_terms_set(key, term, value, &cause) != OB_OK)
        return ob_error_set(error, OB_INVALID, "--%s%s", cause.message,
                            is_expiry ? "; or say how long, as in 30d" : "");
    else if (ob_key_has_expired(key) && is_expiry)
        return ob_error_set(error, OB_INVALID, "--expires is in the past; give a later time");
    return OB_OK;
}

static ob_status add(char **arguments, ob_error *error)
{
    const char *name = ob_options_parse_with_operand(
        &(ob_usage){"key add", "NAME", "Makes a key for this machine's server, and prints it."}, arguments);
    ob_key_terms key = {0};
    ob_status status = ob_key_terms_set_name(&key, name, error);
    for (const ob_option *each = NULL; status == OB_OK && (each = ob_option_next("key add", each)) != NULL;) {
        if (*each->value != NULL && strcmp(each->commands, "key add") == 0) /* its own flags are the key's terms */
            status = take_term(&key, each, error);
    }
    if (status == OB_OK && getentropy(&key.secret, sizeof key.secret) != 0)
        status = ob_error_set(error, OB_SYSTEM, "this system has no random bytes to give");
    char path[PATH_MAX];
    if (status != OB_OK || locate(path, error) != OB_OK || ob_key_list_add(path, &key, error) != OB_OK)
        return error->status;
    ob_log("added %s to %s; its holder sets OUTBOARD_KEY to it, or saves it as ~/.config/outboard/key", key.name, path);
    if (puts(ob_key_format(&key.secret).text) < 0 || fflush(stdout) != 0)
        return ob_error_set(error, OB_SYSTEM, "cannot print the key; copy it from %.300s", path);
    return OB_OK;
}

static ob_status clear_away(const ob_key_terms *key, ob_error *error)
{
    char id[OB_KEY_ID_DIGITS + 1];
    if (!ob_principal_make_id(&(ob_principal){.terms = *key}, id))
        return ob_error_no_memory(error);
    const char *store_dir = ob_flags.store_dir;
    if (store_dir == NULL)
        ob_log("if the server has a --store-dir, the snapshots of %s remain in it; to remove them: rm -r STORE_DIR/%s",
               key->name, id);
    else if (!ob_orphaned_snapshots_report(store_dir, id, key->name))
        ob_log("%s leaves no snapshots in %s", key->name, store_dir);
    return ob_cache_forget_key(id, error);
}

static ob_status revoke_key(char **arguments, ob_error *error)
{
    const char *name = ob_options_parse_with_operand(
        &(ob_usage){"key revoke", "NAME",
                    "Removes a key and deletes its caches. A running server ends its sessions and frees its tensors."},
        arguments);
    ob_key_terms key = {0};
    ob_key_revocation done;
    char path[PATH_MAX];
    if (ob_key_terms_set_name(&key, name, error) != OB_OK || locate(path, error) != OB_OK ||
        ob_key_list_remove(path, key.name, &done, error) != OB_OK)
        return error->status;
    if (done.trace <= OB_KEY_BESIDE_MISTAKE)
        return ob_error_set(
            error, OB_INVALID,
            "removed %s, but another entry of %.300s has the same key, which still works; revoke that too", key.name,
            path);
    ob_log("revoked %s", key.name);
    if (done.mistake.status != OB_OK)
        ob_log("warning: the list still has a mistake: %s", done.mistake.message);
    if (done.removal.has_left_other_keys)
        ob_log("warning: its entry had more than one key; the others are now comments in %s", path);
    if (done.trace != OB_KEY_ABSENT)
        ob_log("warning: a running server keeps its tensors until the other copy of its key is removed from %s", path);
    key.secret = done.removal.secret;
    return done.removal.has_secret ? clear_away(&key, error) : OB_OK;
}

static ob_quantity_text format_limit(uint64_t bytes)
{
    return bytes == 0              ? (ob_quantity_text){"default"}
           : bytes == OB_UNLIMITED ? (ob_quantity_text){"unlimited"}
                                   : ob_format_size(bytes);
}

static void print_table(const ob_key_list *keys)
{
    int width = (int)strlen("NAME");
    for (size_t i = 0; i < keys->count; i++)
        width = (int)ob_max((size_t)width, strlen(keys->keys[i].name));
    printf("%-*s  %-20s  %-9s  %-9s  %-11s  %-12s  %s\n", width, "NAME", "EXPIRES", "MEMORY", "SESSIONS", "HOST MEMORY",
           "STORE MEMORY", "GPUS");
    for (const ob_key_terms *key = keys->keys; key < keys->keys + keys->count; key++) {
        char sessions[16];
        snprintf(sessions, sizeof sessions, "%u", key->sessions);
        ob_time_text expiry = ob_time_format(key->expires);
        ob_quantity_text memory = ob_format_size(key->memory);
        printf("%-*s  %-20s  %-9s  %-9s  %-11s  %-12s  %s\n", width, key->name,
               ob_key_has_expired(key) ? "expired"
               : key->expires != 0     ? expiry.text
                                       : "never",
               key->memory != 0 ? memory.text : "unlimited", key->sessions != 0 ? sessions : "unlimited",
               format_limit(key->host_memory).text, format_limit(key->store).text,
               key->gpus[0] != '\0' ? key->gpus : "all");
    }
}

/* Only the server knows what a default comes to. */
static void put_limit(ob_json *json, yyjson_mut_val *to, const char *bytes_name, const char *default_name,
                      uint64_t bytes)
{
    ob_json_add_nonzero(json, to, bytes_name, bytes != OB_UNLIMITED ? bytes : 0);
    yyjson_mut_obj_add_bool(json->doc, to, default_name, bytes == 0);
}

static void print_json(const ob_key_list *keys)
{
    ob_json json;
    ob_json_begin(&json);
    yyjson_mut_val *all = yyjson_mut_arr(json.doc);
    for (const ob_key_terms *key = keys->keys; key < keys->keys + keys->count; key++) {
        yyjson_mut_val *one = yyjson_mut_arr_add_obj(json.doc, all);
        ob_time_text expiry = ob_time_format(key->expires);
        ob_json_add_text(&json, one, "name", key->name);
        ob_json_add_text(&json, one, "expires", key->expires != 0 ? expiry.text : NULL);
        yyjson_mut_obj_add_bool(json.doc, one, "expired", ob_key_has_expired(key));
        ob_json_add_text(&json, one, "gpus", key->gpus[0] != '\0' ? key->gpus : NULL);
        ob_json_add_nonzero(&json, one, "memory_limit_bytes", key->memory);
        ob_json_add_nonzero(&json, one, "session_limit", key->sessions);
        put_limit(&json, one, "host_memory_limit_bytes", "host_memory_limit_is_default", key->host_memory);
        put_limit(&json, one, "store_limit_bytes", "store_limit_is_default", key->store);
    }
    ob_json_print(&json, all, 0);
}

static ob_status list(char **arguments, ob_error *error)
{
    ob_options_parse(&(ob_usage){"key list", NULL, "Lists the keys and their limits, without the secrets."}, arguments);
    static ob_key_list keys;
    char path[PATH_MAX];
    if (locate(path, error) != OB_OK || ob_key_list_read(path, &keys, error) != OB_OK)
        return error->status;
    (ob_flags.json != NULL ? print_json : print_table)(&keys);
    return OB_OK;
}

int ob_command_key(char **arguments)
{
    static const struct {
        const char *name;
        ob_status (*run)(char **arguments, ob_error *error);
    } verbs[] = {{"add", add}, {"list", list}, {"revoke", revoke_key}};
    const char *verb = arguments[0] != NULL ? arguments[0] : "";
    for (size_t i = 0; i < OB_COUNT(verbs); i++) {
        ob_error error;
        if (strcmp(verb, verbs[i].name) == 0)
            return verbs[i].run(arguments + 1, &error) == OB_OK ? EXIT_SUCCESS : ob_exit_status_for(&error);
    }
    if (strcmp(verb, "--help") != 0 && strcmp(verb, "-h") != 0) {
        ob_log("give add, list or revoke; see `outboard key --help`");
        return OB_EXIT_USAGE;
    }
    puts("usage: outboard key add NAME [OPTION]...\n       outboard key list [OPTION]...\n"
         "       outboard key revoke NAME [OPTION]...\n\n"
         "Shares this machine's server with others. Each of these has a --help of its own.");
    return EXIT_SUCCESS;
}
