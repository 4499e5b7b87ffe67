#include "supervisor/key_caches.h"

#include <errno.h>
#include <fcntl.h>
#include <stdio.h>
#include <stdlib.h>

#include "base/log.h"
#include "content/digest.h"
#include "job/key.h"
#include "supervisor/cache/cache_folder.h"
#include "supervisor/cache/jit_cache.h"
#include "supervisor/state.h"

#define ORIGIN "origin"

/* The same from any working folder, and whether or not the list exists. Empty for a server without one. */
static ob_path name_origin(const ob_supervisor *supervisor)
{
    ob_path_list real = {0};
    ob_path origin = {""};
    if (supervisor->options.key_list != NULL && ob_path_list_add(&real, supervisor->options.key_list, NULL) == OB_OK)
        memcpy(origin.text, real.paths, sizeof origin.text);
    return origin;
}

static void note_origin(const ob_supervisor *supervisor, const char *key_folder)
{
    ob_path origin = name_origin(supervisor);
    if (origin.text[0] != '\0' && strcmp(ob_note_read(key_folder, ORIGIN).text, origin.text) != 0)
        ob_note_write(key_folder, ORIGIN, origin.text);
}

bool ob_key_caches_config(const ob_supervisor *supervisor, ob_worker_config *config, ob_error *error)
{
    const char *all = supervisor->common.cache.folder;
    char *path = config->cache.folder, id[OB_DIGEST_TEXT];
    if (all[0] == '\0')
        return true;
    bool outlasts_key = config->is_owner && config->cache.name[0] != '\0';
    if (outlasts_key) {
        ob_digest digest;
        ob_digest_piece(config->cache.name, strlen(config->cache.name), &digest);
        ob_digest_format(&digest, id);
    } else {
        memcpy(id, config->key_id, sizeof config->key_id);
        memcpy(config->cache.name, config->key_name, sizeof config->key_name);
    }
    id[OB_KEY_ID_DIGITS] = '\0';
    memcpy(path, ob_path_join(all, id).text, PATH_MAX);
    ob_key_make_parent_folders(path); /* someone may have removed it all */
    if ((mkdir(path, S_IRWXU) == 0 || errno == EEXIST) && ob_path_list_add(&config->own, path, NULL) == OB_OK) {
        if (!outlasts_key)
            note_origin(supervisor, path);
        ob_path jit_cache = ob_jit_cache_open(path);
        if (jit_cache.text[0] != '\0' && ob_path_list_add(&config->own, jit_cache.text, NULL) == OB_OK)
            memcpy(config->jit_cache, jit_cache.text, PATH_MAX);
        utimensat(AT_FDCWD, path, NULL, 0);
    } else {
        ob_log("cannot make a folder in %s (%s); this session goes without a cache", all, strerror(errno));
        path[0] = '\0';
    }
    return ob_worker_config_hide(config, all, error);
}

static bool may_be_held(const ob_supervisor *supervisor, const char *key)
{
    const ob_principal *each;
    TAILQ_FOREACH (each, &supervisor->principals, entry) {
        char id[OB_KEY_ID_DIGITS + 1];
        if (!ob_principal_make_id(each, id) || strcmp(id, key) == 0)
            return true;
    }
    return false;
}

void ob_key_caches_review(const ob_supervisor *supervisor)
{
    const char *all = supervisor->common.cache.folder;
    ob_path origin = name_origin(supervisor);
    DIR *listing = origin.text[0] != '\0' ? opendir(all) : NULL;
    if (listing == NULL)
        return;
    for (const char *key; (key = ob_cache_folder_next_key(listing)) != NULL;) {
        if (strcmp(ob_note_read(ob_path_join(all, key).text, ORIGIN).text, origin.text) == 0 &&
            !may_be_held(supervisor, key) && !ob_cache_folder_remove_key(all, key))
            ob_log("warning: cannot remove %s/%s, the cache of a key that is gone (%s); remove it yourself", all, key,
                   strerror(errno));
    }
    closedir(listing);
}
