#include "job/standby.h"

#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "job/dial.h"
#include "job/environment.h"

static ob_status read_addresses(const char *origin, const char *list, ob_servers *standbys, ob_error *error)
{
    standbys->count = list != NULL ? ob_max(ob_list_length(list), 1) : 0;
    if (standbys->count > OB_MAX_SERVERS)
        return ob_error_set(error, OB_INVALID, "%s names %zu servers; a job can have at most %d standbys", origin,
                            standbys->count, OB_MAX_SERVERS);
    return ob_servers_parse_entries(origin, list, standbys, error);
}

static ob_status read_digits(const char *list, ob_servers *standbys, ob_error *error)
{
    size_t count = ob_list_length(list);
    for (size_t i = 0; i < standbys->count; i++) {
        char entry[PATH_MAX];
        const char *rest = ob_servers_take_entry(list, entry);
        list = count > 1 ? rest : list;
        standbys->keys[i] = (ob_key){0};
        bool is_key = ob_key_parse(entry, strlen(entry), &standbys->keys[i].secret);
        explicit_bzero(entry, sizeof entry);
        if (!is_key || (count != 1 && count != standbys->count))
            return ob_error_set(error, OB_INVALID,
                                OB_ENV_STANDBY_KEY " must be a key (%d hexadecimal digits), or one for each standby",
                                OB_KEY_DIGITS);
    }
    return OB_OK;
}

ob_status ob_standbys_read(const char *flag, const char *key_files, ob_servers *standbys, bool *have_keys,
                           ob_error *error)
{
    const char *digits = key_files == NULL ? ob_environment_get(OB_ENV_STANDBY_KEY) : NULL;
    if (key_files == NULL)
        key_files = ob_environment_get(OB_ENV_STANDBY_KEY_FILE);
    *have_keys = digits != NULL || key_files != NULL;
    ob_status status = flag != NULL
                           ? read_addresses("--standby", flag, standbys, error)
                           : read_addresses(OB_ENV_STANDBY, ob_environment_get(OB_ENV_STANDBY), standbys, error);
    if (status != OB_OK || standbys->count == 0 || !*have_keys)
        return status;
    return digits != NULL ? read_digits(digits, standbys, error) : ob_servers_load_keys(key_files, standbys, error);
}

ob_status ob_standbys_export(const char *flag, const char *key_files, ob_error *error)
{
    ob_servers standbys = {0};
    bool have_keys;
    ob_status status = ob_standbys_read(flag, key_files, &standbys, &have_keys, error);
    if (status == OB_OK && standbys.count == 0 && key_files != NULL)
        return ob_error_set(error, OB_INVALID, "--standby-key-file needs --standby");
    if (status == OB_OK && standbys.count > 0 &&
        !ob_servers_export_as(&standbys, OB_ENV_STANDBY, have_keys ? OB_ENV_STANDBY_KEY : NULL,
                              OB_ENV_STANDBY_KEY_FILE))
        status = ob_error_no_memory(error);
    explicit_bzero(&standbys, sizeof standbys);
    return status;
}

ob_status ob_standbys_keep_usual_keys(const char *key_files, bool *are_any, ob_error *error)
{
    ob_servers standbys = {0};
    bool have_keys;
    ob_status status = ob_standbys_read(NULL, NULL, &standbys, &have_keys, error);
    *are_any = standbys.count > 0;
    if (status == OB_OK && *are_any && !have_keys &&
        (status = ob_servers_load_keys(key_files, &standbys, error)) == OB_OK &&
        !ob_servers_export_as(&standbys, OB_ENV_STANDBY, OB_ENV_STANDBY_KEY, OB_ENV_STANDBY_KEY_FILE))
        status = ob_error_no_memory(error);
    explicit_bzero(&standbys, sizeof standbys);
    return status;
}

bool ob_standbys_stand_in(ob_request request, ob_link **link, ob_pass *pass)
{
    ob_servers *lists = calloc(2, sizeof *lists); /* too large for the stack of someone else's thread */
    if (lists == NULL)
        return false;
    ob_servers *own = &lists[0], *standbys = &lists[1];
    ob_error error;
    bool have_keys, has_answered = false;
    bool may_try = ob_standbys_read(NULL, NULL, standbys, &have_keys, &error) == OB_OK && standbys->count > 0 &&
                   ob_servers_of_process(own, &error) == OB_OK && own->count == 1 &&
                   ob_servers_load_keys(NULL, own, &error) == OB_OK;
    for (size_t i = 0; may_try && !has_answered && i < standbys->count; i++)
        has_answered = ob_dial_standby(request, &standbys->addresses[i], have_keys ? &standbys->keys[i] : own->keys,
                                       link, pass, &error) == OB_OK;
    explicit_bzero(lists, 2 * sizeof *lists);
    free(lists);
    return has_answered;
}
