#include "supervisor/process/own_shims.h"

#include <libgen.h>
#include <limits.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#include "job/environment.h"
#include "job/shim_folder.h"

static bool ends_with(const char *text, const char *end)
{
    return strlen(text) >= strlen(end) && strcmp(text + strlen(text) - strlen(end), end) == 0;
}

static bool is_shim_folder(const char *folder)
{
    char real[PATH_MAX];
    return realpath(*folder != '\0' ? folder : ".", real) != NULL &&
           (ends_with(real, OB_SHIM_FOLDER) || ends_with(real, OB_SHIM_PROGRAM_FOLDER) ||
            ends_with(real, OB_SHIM_PYTHON_FOLDER));
}

bool ob_own_shims_include(const char *path)
{
    char real[PATH_MAX];
    return realpath(path, real) != NULL && is_shim_folder(dirname(real));
}

static bool is_our_cupti(const char *library)
{
    return strcmp(library, OB_SHIM_CUPTI) == 0 || ends_with(library, "/" OB_SHIM_CUPTI);
}

static bool filter_list(const char *variable, const char *separators, bool (*is_ours)(const char *))
{
    const char *value = getenv(variable);
    if (value == NULL)
        return true;
    char *copy = strdup(value), *kept = calloc(1, strlen(value) + 2);
    bool done = copy != NULL && kept != NULL;
    if (done) {
        char *end = kept;
        for (char *rest = copy, *entry; (entry = strsep(&rest, separators)) != NULL;) {
            if (!is_ours(entry))
                end = stpcpy(stpcpy(end, ":"), entry);
        }
        done = (end == kept ? unsetenv(variable) : setenv(variable, kept + 1, 1)) == 0;
    }
    free(copy);
    free(kept);
    return done;
}

static bool filter_search_path(const char *variable)
{
    return filter_list(variable, ":", is_shim_folder);
}

bool ob_own_shims_leave_environment(void)
{
    char **kept = environ;
    for (char **entry = environ; *entry != NULL; entry++) {
        if (!ob_environment_is_for_clients(*entry))
            *kept++ = *entry;
    }
    *kept = NULL;
    /* A shim that is found all the same must not fall back on settings that name this very server. */
    return setenv(OB_ENV_SETTINGS, "/dev/null", 1) == 0 && filter_search_path("LD_LIBRARY_PATH") &&
           filter_search_path("PATH") && filter_search_path("PYTHONPATH") &&
           filter_list("LD_PRELOAD", ": ", is_our_cupti);
}
