#include "cli/run/search_paths.h"

#include <stdio.h>
#include <string.h>

#include "job/shim_folder.h"

static ob_search_path *add(ob_search_paths *paths, const char *variable, const char *prefix, const char *rest)
{
    ob_search_path *added = &paths->all[paths->count++];
    *added = (ob_search_path){.variable = variable};
    snprintf(added->entry, sizeof added->entry, "%s%s", prefix, rest);
    return added;
}

void ob_search_paths_list(const char *prefix, ob_search_paths *paths)
{
    paths->count = 0;
    add(paths, "LD_LIBRARY_PATH", prefix, OB_SHIM_FOLDER);
    add(paths, "PATH", prefix, OB_SHIM_PROGRAM_FOLDER)->when_unset = "/usr/local/bin:/usr/bin:/bin";
    add(paths, "PYTHONPATH", prefix, OB_SHIM_PYTHON_FOLDER);
    bool is_one_word = strchr(prefix, ' ') == NULL; /* else the loader would split it, but finds the bare name */
    add(paths, "LD_PRELOAD", is_one_word ? prefix : "", is_one_word ? OB_SHIM_FOLDER "/" OB_SHIM_CUPTI : OB_SHIM_CUPTI)
        ->goes_last = true;
}

static bool is_in_place(const ob_search_path *path, const char *list)
{
    size_t length = strlen(path->entry);
    for (const char *at = list; (at = strstr(at, path->entry)) != NULL; at++) {
        if ((at == list || (path->goes_last && at[-1] == ':')) && (at[length] == ':' || at[length] == '\0'))
            return true;
    }
    return false;
}

char *ob_search_path_join(const ob_search_path *path, const char *rest)
{
    rest = rest != NULL ? rest : path->when_unset;
    if (rest == NULL || is_in_place(path, rest))
        return strdup(rest != NULL ? rest : path->entry);
    char *joined;
    int size = asprintf(&joined, "%s:%s", path->goes_last ? rest : path->entry, path->goes_last ? path->entry : rest);
    return size >= 0 ? joined : NULL;
}
