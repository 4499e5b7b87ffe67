#include "cli/options/settings.h"

#include <limits.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#include "base/log.h"
#include "cli/options/flags.h"
#include "cli/options/nearest.h"
#include "job/environment.h"
#include "job/settings_lookup.h"

#define PREFIX OB_ENV_PREFIX
#define TEST_PREFIX PREFIX "TEST_"

/* Variables that say in another way what a flag says, and that the command reads for itself. */
static const struct {
    const char *flag, *variable;
    ob_source beats;
} rivals[] = {{"--key-file", OB_ENV_KEY, OB_SOURCE_VARIABLE},
              {"--server", "LUPINE_SERVER", OB_SOURCE_FILE},
              {"--server", "SCUDA_SERVER", OB_SOURCE_FILE}};

typedef struct taken {
    struct taken *next;
    const char *flag;
    ob_source source;
    char origin[PATH_MAX + 2 * OB_MAX_NAME];
    char value[];
} taken;

static taken *all_taken;

static const char *name_of(const ob_option *option)
{
    return option->name + strlen("--");
}

/* Only a warning, because one environment may serve several releases. */
static void warn_of_unknown_variables(void)
{
    for (char **entry = environ; *entry != NULL; entry++) {
        if (strncasecmp(*entry, PREFIX, strlen(PREFIX)) != 0 || strncmp(*entry, TEST_PREFIX, strlen(TEST_PREFIX)) == 0)
            continue;
        char typed[OB_MAX_NAME];
        snprintf(typed, sizeof typed, "%.*s", (int)strcspn(*entry, "="), *entry);
        ob_nearest nearest = {.typed = typed};
        for (const char *const *each = ob_variables_without_flag; *each != NULL; each++)
            ob_nearest_offer(&nearest, *each);
        for (const ob_option *each = NULL; (each = ob_option_next(NULL, each)) != NULL;)
            ob_nearest_offer(&nearest, ob_setting_variable(name_of(each)).text);
        if (strcmp(nearest.name, typed) != 0)
            ob_log("warning: unknown variable %s is ignored; the nearest is %s", typed, nearest.name);
    }
}

/* One file serves all commands, so outside the command's own section a name is unknown only if no command has it. */
static ob_status check_names(const char *command, const ob_setting *setting, const char *path, ob_error *error)
{
    char section[OB_MAX_NAME], known[OB_MAX_SETTING];
    snprintf(section, sizeof section, "%.*s", (int)strcspn(setting->section, " "), setting->section);
    ob_nearest nearest = {.typed = section};
    for (size_t i = 0; i < ob_list_length(OB_EVERY_COMMAND); i++) {
        ob_list_pick(OB_EVERY_COMMAND, i, known);
        ob_nearest_offer(&nearest, known);
    }
    if (section[0] != '\0' && strcmp(nearest.name, section) != 0)
        return ob_error_set(error, OB_INVALID, "%.300s, above line %u: unknown section [%s]; the nearest is [%s]", path,
                            setting->line, section, nearest.name);

    bool is_own = strcmp(setting->section, command) == 0;
    nearest = (ob_nearest){.typed = setting->name};
    for (const ob_option *each = NULL; (each = ob_option_next(is_own ? command : NULL, each)) != NULL;)
        ob_nearest_offer(&nearest, name_of(each));
    if (strcmp(nearest.name, setting->name) != 0)
        return ob_error_set(error, OB_INVALID, "%.300s, line %u: unknown setting %.64s%s%s; the nearest is %s", path,
                            setting->line, setting->name, is_own ? " for " : "", is_own ? command : "", nearest.name);
    return OB_OK;
}

static bool is_outranked(const ob_option *option, ob_source source)
{
    for (size_t i = 0; i < OB_COUNT(rivals); i++) {
        if (strcmp(rivals[i].flag, option->name) == 0 && source <= rivals[i].beats &&
            ob_environment_get(rivals[i].variable) != NULL)
            return true;
    }
    return false;
}

/* A null `value` turns a switch off. No shell has seen the value, so a leading ~/ is expanded here. */
static ob_status take(const ob_option *option, const char *value, ob_source source, const char *origin, ob_error *error)
{
    if (is_outranked(option, source))
        return OB_OK;
    *option->value = NULL;
    if (value == NULL)
        return OB_OK;
    const char *home = strncmp(value, "~/", 2) == 0 ? ob_environment_get("HOME") : NULL;
    size_t size = strlen(value) + (home != NULL ? strlen(home) : 1);
    taken *made = malloc(sizeof *made + size);
    if (made == NULL)
        return ob_error_no_memory(error);
    *made = (taken){.next = all_taken, .flag = option->name, .source = source};
    snprintf(made->origin, sizeof made->origin, "%s", origin);
    snprintf(made->value, size, "%s%s", home != NULL ? home : "", value + (home != NULL));
    all_taken = made;
    *option->value = made->value;
    return OB_OK;
}

static ob_status take_line(const ob_option *option, const ob_setting *line, const char *path, ob_error *error)
{
    char origin[sizeof all_taken->origin];
    snprintf(origin, sizeof origin, "%.300s, line %u: %s", path, line->line, line->name);
    if (line->value != NULL && line->value[0] == '\0')
        return OB_OK;
    if (option->value_name != NULL)
        return line->value != NULL ? take(option, line->value, OB_SOURCE_FILE, origin, error)
                                   : ob_error_set(error, OB_INVALID, "%s has no value; write %s = %s", origin,
                                                  line->name, option->value_name);
    bool is_on;
    ob_status status = ob_setting_read_switch(line, origin, &is_on, error);
    return status == OB_OK ? take(option, is_on ? "1" : NULL, OB_SOURCE_FILE, origin, error) : status;
}

static ob_status fill(const ob_option *option, const ob_setting *line, const char *path, ob_error *error)
{
    ob_variable_name variable = ob_setting_variable(name_of(option));
    const char *value = ob_environment_get(variable.text);
    if (value == NULL)
        return line != NULL ? take_line(option, line, path, error) : OB_OK;
    if (option->value_name == NULL)
        value = ob_environment_is_on(variable.text) ? "1" : NULL;
    return take(option, value, OB_SOURCE_VARIABLE, variable.text, error);
}

ob_status ob_settings_apply(const char *command, ob_error *error)
{
    static ob_settings_file file;
    char path[PATH_MAX];
    warn_of_unknown_variables();
    ob_environment_set_fallback(""); /* the command has no need of one */
    ob_status status = ob_settings_load(ob_flags.settings, path, &file, error);
    for (size_t i = 0; status == OB_OK && i < file.count; i++)
        status = check_names(command, &file.settings[i], path, error);
    for (const ob_option *each = NULL; status == OB_OK && (each = ob_option_next(command, each)) != NULL;) {
        if (*each->value == NULL)
            status = fill(each, ob_settings_find(&file, command, name_of(each)), path, error);
    }
    return status;
}

static bool is_shim_switch(const ob_option *option)
{
    const char *const *name = ob_shim_switches;
    while (*name != NULL && strcmp(*name, name_of(option)) != 0)
        name++;
    return *name != NULL;
}

bool ob_settings_is_exported(const ob_option *option)
{
    return is_shim_switch(option) || ob_environment_is_link_setting(name_of(option));
}

ob_status ob_settings_export(const char *command, ob_error *error)
{
    ob_status status = OB_OK;
    for (const ob_option *each = NULL; status == OB_OK && (each = ob_option_next(command, each)) != NULL;) {
        if (is_shim_switch(each) && *each->value != NULL &&
            setenv(ob_setting_variable(name_of(each)).text, "1", 1) != 0)
            return ob_error_no_memory(error);
        status = ob_environment_export_link_flag(each->name, *each->value, error);
    }
    return status;
}

static const taken *find_taken(const char *flag, size_t length)
{
    const taken *each = all_taken;
    while (each != NULL && (strlen(each->flag) != length || strncmp(each->flag, flag, length) != 0))
        each = each->next;
    return each;
}

ob_source ob_settings_source(const char *flag)
{
    const taken *found = find_taken(flag, strlen(flag));
    return found != NULL ? found->source : OB_SOURCE_FLAG;
}

const char *ob_settings_origin(const char *flag, size_t length)
{
    const taken *found = find_taken(flag, length);
    return found != NULL ? found->origin : NULL;
}
