#include "job/servers.h"

#include <ctype.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/stat.h>
#include <unistd.h>

#include "job/environment.h"
#include "job/fallback.h"

#define UNIX_SCHEME "unix://"

static size_t chosen = SIZE_MAX;

const char *ob_servers_take_entry(const char *list, char entry[PATH_MAX])
{
    while (isspace((unsigned char)*list))
        list++;
    size_t span = strcspn(list, ","), length = span;
    while (length > 0 && isspace((unsigned char)list[length - 1]))
        length--;
    snprintf(entry, PATH_MAX, "%.*s", (int)ob_min(length, PATH_MAX), list);
    return list + span + (list[span] == ',');
}

ob_status ob_servers_parse_entries(const char *origin, const char *list, ob_servers *servers, ob_error *error)
{
    ob_status status = OB_OK;
    for (size_t i = 0; status == OB_OK && i < servers->count; i++) {
        char entry[PATH_MAX], place[64];
        list = ob_servers_take_entry(list, entry);
        snprintf(place, sizeof place, "entry %zu of %s", i + 1, origin);
        status = ob_environment_parse_server(servers->count > 1 ? place : origin, entry, &servers->addresses[i], error);
    }
    return status;
}

ob_status ob_servers_read(const char *flag, ob_servers *servers, ob_error *error)
{
    const char *origin, *list = ob_environment_server_text(flag, &origin);
    bool is_one_path = list != NULL && strncmp(list, UNIX_SCHEME, strlen(UNIX_SCHEME)) == 0 &&
                       access(list + strlen(UNIX_SCHEME), F_OK) == 0;
    servers->count = list == NULL || is_one_path ? 1 : ob_max(ob_list_length(list), 1);
    if (servers->count == 1)
        return ob_environment_server(flag, &servers->addresses[0], error);
    if (servers->count > OB_MAX_SERVERS)
        return ob_error_set(error, OB_INVALID, "%s names %zu servers; a job can use at most %d", origin, servers->count,
                            OB_MAX_SERVERS);
    if (ob_environment_get(OB_ENV_PATHS) != NULL)
        return ob_error_set(error, OB_INVALID, "--paths gives further addresses of one server, but %s names several",
                            origin);
    return ob_servers_parse_entries(origin, list, servers, error);
}

ob_status ob_servers_of_process(ob_servers *servers, ob_error *error)
{
    servers->count = 0;
    ob_status status = ob_fallback_load(error);
    return status == OB_OK ? ob_servers_read(NULL, servers, error) : status;
}

static ob_status read_digits(const char *entry, size_t index, ob_key *key, ob_error *error)
{
    *key = (ob_key){0};
    if (ob_key_parse(entry, strlen(entry), &key->secret))
        return OB_OK;
    return ob_error_set(error, OB_INVALID,
                        "entry %zu of " OB_ENV_KEY
                        " is not a key (%d hexadecimal digits); copy the one that `outboard serve` made",
                        index + 1, OB_KEY_DIGITS);
}

/* A shell expands only the first tilde of a list. */
static ob_status read_file(const char *entry, ob_key *key, ob_error *error)
{
    char path[2 * PATH_MAX] = "";
    bool has_home = strncmp(entry, "~/", 2) == 0 && ob_environment_home(path, PATH_MAX);
    snprintf(path + strlen(path), PATH_MAX, "%s", entry + has_home);
    return ob_key_load(path, key, error);
}

ob_status ob_servers_load_keys(const char *path, ob_servers *servers, ob_error *error)
{
    const char *digits = path == NULL ? ob_environment_get(OB_ENV_KEY) : NULL;
    const char *list = path != NULL ? path : digits != NULL ? digits : ob_environment_get(OB_ENV_KEY_FILE);
    size_t count = servers->count == 1 || list == NULL || access(list, F_OK) == 0 ? 1 : ob_max(ob_list_length(list), 1);
    if (count != 1 && count != servers->count)
        return ob_error_set(error, OB_INVALID, "there are %zu keys for %zu servers; give one for all, or one for each",
                            count, servers->count);
    ob_status status = count == 1 ? ob_key_load(path, &servers->keys[0], error) : OB_OK;
    for (size_t i = 0; status == OB_OK && i < servers->count; i++) {
        if (count == 1) {
            servers->keys[i] = servers->keys[0];
            continue;
        }
        char entry[PATH_MAX];
        list = ob_servers_take_entry(list, entry);
        status = digits != NULL ? read_digits(entry, i, &servers->keys[i], error)
                                : read_file(entry, &servers->keys[i], error);
        explicit_bzero(entry, sizeof entry);
    }
    return status;
}

static void append(char *list, const char *entry)
{
    stpcpy(stpcpy(list + strlen(list), list[0] != '\0' ? "," : ""), entry);
}

/* Files are passed on by their full names, which keeps the keys out of the environment; a pipe cannot be read twice. */
bool ob_servers_export_as(const ob_servers *servers, const char *server, const char *key, const char *key_file)
{
    char addresses[OB_MAX_SERVERS * sizeof(ob_address_text)] = "", keys[OB_MAX_SERVERS * sizeof(ob_key_text)] = "";
    char paths[OB_MAX_SERVERS * PATH_MAX] = "";
    bool are_files = true;
    for (size_t i = 0; i < servers->count; i++) {
        char path[PATH_MAX];
        struct stat file;
        are_files = are_files && key != NULL && realpath(servers->keys[i].path, path) != NULL &&
                    stat(path, &file) == 0 && S_ISREG(file.st_mode) &&
                    (servers->count == 1 || strchr(path, ',') == NULL);
        append(paths, are_files ? path : "");
        append(keys, ob_key_format(&servers->keys[i].secret).text);
        append(addresses, ob_address_format(&servers->addresses[i]).text);
    }
    return setenv(server, addresses, 1) == 0 &&
           (key == NULL ||
            (are_files ? setenv(key_file, paths, 1) == 0 && unsetenv(key) == 0 : setenv(key, keys, 1) == 0));
}

bool ob_servers_export(const ob_servers *servers)
{
    return ob_servers_export_as(servers, OB_ENV_SERVER, OB_ENV_KEY, OB_ENV_KEY_FILE);
}

void ob_servers_choose(size_t index)
{
    chosen = index;
}

ob_status ob_servers_chosen(ob_address *server, ob_key *key, ob_error *error)
{
    ob_servers *servers = malloc(sizeof *servers); /* too large for the stack of someone else's thread */
    if (servers == NULL)
        return ob_error_set(error, OB_NO_MEMORY, "this process is out of memory; raise its limit");
    ob_status status = ob_servers_of_process(servers, error);
    size_t index = chosen == SIZE_MAX && servers->count == 1 ? 0 : chosen;
    if (status == OB_OK && index >= servers->count)
        status = ob_error_set(error, OB_INVALID,
                              OB_ENV_SERVER " names other servers than this libcuda.so.1 was loaded for; start a "
                                            "program that uses several with `outboard run`");
    if (status == OB_OK && (status = ob_servers_load_keys(NULL, servers, error)) == OB_OK) {
        *server = servers->addresses[index];
        *key = servers->keys[index];
    }
    explicit_bzero(servers, sizeof *servers);
    free(servers);
    return status;
}

void ob_servers_move_pci_id(char *to, size_t capacity, const char *id, size_t server)
{
    enum { DOMAIN_DIGITS = 4 };
    char moved[64];
    const char *colon = strchr(id, ':');
    bool has_domain = colon != strrchr(id, ':');
    if (server == 0)
        snprintf(moved, sizeof moved, "%s", id);
    else
        snprintf(moved, sizeof moved, "%0*X:%s", (int)ob_max(has_domain ? (size_t)(colon - id) : 0, DOMAIN_DIGITS),
                 ob_servers_move_pci_domain(has_domain ? (unsigned)strtoul(id, NULL, 16) : 0, server),
                 has_domain ? colon + 1 : id);
    snprintf(to, capacity, "%s", moved);
}
