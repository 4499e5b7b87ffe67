#include "job/settings_lookup.h"

#include <errno.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#include "base/fd.h"
#include "job/environment.h"

const char *const ob_shim_switches[] = {"track-all-host-memory", "strict-sync", "relaxed",     "no-cache",
                                        "no-compression",        "no-progress", "unencrypted", NULL};

ob_variable_name ob_setting_variable(const char *name)
{
    ob_variable_name variable;
    snprintf(variable.text, sizeof variable.text, OB_ENV_PREFIX "%s", name);
    for (char *c = variable.text; *c != '\0'; c++) /* not `toupper`, which follows the program's locale */
        *c = (char)(*c == '-' ? '_' : *c >= 'a' && *c <= 'z' ? *c - 'a' + 'A' : *c);
    return variable;
}

ob_status ob_settings_load(const char *flag, char path[PATH_MAX], ob_settings_file *file, ob_error *error)
{
    const char *named = flag != NULL ? flag : ob_environment_get(OB_ENV_SETTINGS);
    file->count = 0;
    if (named != NULL)
        snprintf(path, PATH_MAX, "%s", named);
    else if (ob_environment_config_path("settings", path, PATH_MAX) >= PATH_MAX || access(path, F_OK) != 0)
        return OB_OK;
    char *bytes = malloc(OB_MAX_SETTINGS_FILE + 1);
    if (bytes == NULL)
        return ob_error_no_memory(error);
    ptrdiff_t size = ob_fd_read_file(path, bytes, OB_MAX_SETTINGS_FILE + 1);
    ob_status status =
        size >= 0 ? ob_settings_file_parse(bytes, (size_t)size, path, file, error)
                  : ob_error_set(
                        error, OB_INVALID,
                        "cannot read the settings file %.300s (%s); name another with --settings or " OB_ENV_SETTINGS,
                        path, strerror(errno));
    free(bytes);
    return status;
}

/* The section [key] is for `key add` too. `doctor` and `env` are about what `run` would do. */
static bool is_for(const char *section, const char *command)
{
    size_t length = strlen(section);
    if (strcmp(section, "run") == 0 && (strcmp(command, "doctor") == 0 || strcmp(command, "env") == 0))
        return true;
    return length == 0 ||
           (strncmp(section, command, length) == 0 && (command[length] == '\0' || command[length] == ' '));
}

/* `key revoke` must know where the server keeps what a key has stored. */
static bool is_borrowed(const ob_setting *setting, const char *command)
{
    return strcmp(setting->section, "serve") == 0 && strcmp(command, "key revoke") == 0 &&
           (strcmp(setting->name, "cache-dir") == 0 || strcmp(setting->name, "store-dir") == 0);
}

static size_t narrowness(const ob_setting *setting, const char *command)
{
    return strcmp(setting->section, command) == 0 ? SIZE_MAX : strlen(setting->section);
}

const ob_setting *ob_settings_find(const ob_settings_file *file, const char *command, const char *name)
{
    const ob_setting *best = NULL;
    for (const ob_setting *each = file->settings; each < file->settings + file->count; each++) {
        if (strcmp(each->name, name) == 0 && (is_for(each->section, command) || is_borrowed(each, command)) &&
            (best == NULL || narrowness(each, command) > narrowness(best, command)))
            best = each;
    }
    return best;
}

ob_status ob_setting_read_switch(const ob_setting *line, const char *origin, bool *is_on, ob_error *error)
{
    static const char *const answers[] = {"0", "1", "no", "yes", "off", "on", "false", "true"};
    for (size_t i = 0; i < OB_COUNT(answers); i++) {
        if (strcasecmp(line->value != NULL ? line->value : "yes", answers[i]) == 0) {
            *is_on = i % 2 != 0;
            return OB_OK;
        }
    }
    return ob_error_set(error, OB_INVALID, "%s is \"%.100s\"; write yes or no", origin, line->value);
}
