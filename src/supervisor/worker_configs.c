/* Makes a new worker's configuration from the server's settings and the session's key. */
#include <errno.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <strings.h>

#include "job/environment.h"
#include "job/key.h"
#include "supervisor/key_caches.h"
#include "supervisor/state.h"

static bool is_listed(const ob_gpu *gpu, const char *list)
{
    char number[16], entry[OB_MAX_SETTING];
    snprintf(number, sizeof number, "%u", gpu->number);
    for (size_t i = 0; i < ob_list_length(list); i++) {
        ob_list_pick(list, i, entry);
        if (strcmp(entry, number) == 0 || strncasecmp(entry, gpu->name, strlen(entry)) == 0)
            return true;
    }
    return false;
}

static ob_status choose_gpus(const ob_gpu_list *served, const ob_key_terms *key, ob_gpu_list *chosen, ob_error *error)
{
    for (size_t i = 0; key->gpus[0] != '\0' && i < served->count; i++) {
        if (is_listed(&served->gpus[i], key->gpus))
            chosen->gpus[chosen->count++] = served->gpus[i];
    }
    if (key->gpus[0] != '\0' && chosen->count == 0)
        return ob_error_set(error, OB_NO_GPU,
                            "it serves none of the GPUs that the key %s may use (%.100s); ask its owner", key->name,
                            key->gpus);
    return OB_OK;
}

/* Afresh for each session, since either may be a link that has been pointed elsewhere. */
static bool hide_keys(const ob_serve_options *options, ob_worker_config *config, ob_error *error)
{
    const char *files[] = {options->key_file, options->key_list};
    for (size_t i = 0; i < OB_COUNT(files); i++) {
        if (files[i] != NULL && !ob_worker_config_hide(config, files[i], error))
            return false;
    }
    return true;
}

bool ob_principal_make_id(const ob_principal *principal, char id[OB_KEY_ID_DIGITS + 1])
{
    static const char label[] = "outboard key id";
    ob_secret derived;
    if (!ob_secret_derive(&principal->terms.secret, label, sizeof label - 1, &derived))
        return false;
    snprintf(id, OB_KEY_ID_DIGITS + 1, "%.*s", OB_KEY_ID_DIGITS, ob_key_format(&derived).text);
    return true;
}

ob_status ob_worker_config_make(const ob_supervisor *supervisor, const ob_principal *principal,
                                ob_worker_config *config, ob_error *error)
{
    *config = supervisor->common;
    if (!ob_principal_make_id(principal, config->key_id))
        return ob_error_set(error, OB_NO_MEMORY, "the server is out of memory");
    memcpy(config->key_name, principal->terms.name, sizeof config->key_name);
    snprintf(config->driver, sizeof config->driver, "%s", supervisor->driver_path);
    config->is_owner = principal->is_owner;
    config->memory_limit = principal->terms.memory;
    if (choose_gpus(&supervisor->gpu_check.served, &principal->terms, &config->gpus, error) != OB_OK ||
        !hide_keys(&supervisor->options, config, error) || !ob_key_caches_config(supervisor, config, error))
        return error->status;
    return OB_OK;
}
