/* `outboard env`: prints the variables that `outboard run` would set, for programs that something else starts. */
#include <errno.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "base/json.h"
#include "base/log.h"
#include "cli/options/commands.h"
#include "cli/options/options.h"
#include "cli/options/settings.h"
#include "cli/run/run.h"
#include "cli/run/search_paths.h"
#include "job/environment.h"
#include "job/servers.h"
#include "job/settings_lookup.h"
#include "job/shim_folder.h"

enum { MOST_VARIABLES = 32 };

typedef struct variable {
    ob_variable_name name;
    const char *value;          /* for a search path, its entry */
    const ob_search_path *path; /* or null */
} variable;

typedef struct setup {
    char prefix[PATH_MAX];
    ob_servers servers;
    ob_search_paths paths;
    size_t count;
    variable variables[MOST_VARIABLES];
} setup;

static char *must(char *allocated)
{
    if (allocated == NULL) {
        ob_log("out of memory");
        exit(EXIT_FAILURE);
    }
    return allocated;
}

static char *join_with_own(const variable *of)
{
    return must(of->path != NULL ? ob_search_path_join(of->path, ob_environment_get(of->name.text))
                                 : strdup(of->value));
}

static bool is_path(const variable *of)
{
    return strcmp(of->name.text, "PATH") == 0;
}

/* For a form that has no way to write `unsafe` as itself. */
static ob_status check_values(const setup *all, const char *unsafe, ob_error *error)
{
    ob_status status = OB_OK;
    for (const variable *each = all->variables; each < all->variables + all->count; each++) {
        char *value = is_path(each) ? must(strdup(each->value)) : join_with_own(each);
        const char *found = strpbrk(value, unsafe);
        if (found != NULL && status == OB_OK)
            status = ob_error_set(error, OB_INVALID,
                                  "--format %s cannot hold the character %c of %s (%.200s); use a path without it",
                                  ob_flags.format, *found, each->name.text, value);
        free(value);
    }
    return status;
}

/* ---- Shells ---- */

static void print_quoted(const char *text, bool is_fish)
{
    putchar('\'');
    for (; *text != '\0'; text++) {
        if (*text == '\'' || (is_fish && *text == '\\'))
            printf(is_fish ? "\\%c" : "'\\%c'", *text);
        else
            putchar(*text);
    }
    putchar('\'');
}

/* A search path gains no colon when it was empty, which would put the current folder on it. */
static ob_status print_sh(const setup *all, ob_error *error)
{
    (void)error;
    for (const variable *each = all->variables; each < all->variables + all->count; each++) {
        const char *name = each->name.text;
        printf("export %s=", name);
        if (each->path != NULL && each->path->goes_last)
            printf("\"${%s:+$%s:}\"", name, name);
        print_quoted(each->value, false);
        if (each->path != NULL && !each->path->goes_last)
            printf("\"${%s:+:$%s}\"", name, name);
        putchar('\n');
    }
    if (getenv(OB_ENV_KEY) == NULL) /* it would win over the file */
        puts("unset " OB_ENV_KEY);
    return OB_OK;
}

static ob_status print_fish(const setup *all, ob_error *error)
{
    (void)error;
    for (const variable *each = all->variables; each < all->variables + all->count; each++) {
        const char *name = each->name.text;
        printf("set -gx %s%s ", each->path != NULL ? "--path " : "", name);
        if (each->path != NULL && each->path->goes_last)
            printf("$%s ", name);
        print_quoted(each->value, true);
        if (each->path != NULL && !each->path->goes_last)
            printf(" $%s", name);
        putchar('\n');
    }
    if (getenv(OB_ENV_KEY) == NULL)
        puts("set -gx " OB_ENV_KEY " ''");
    return OB_OK;
}

/* Docker, systemd, cron and dotenv libraries agree only on bare values. None of them can add to a PATH. */
static ob_status print_env_file(const setup *all, ob_error *error)
{
    if (check_values(all, "\n\r\t#$'\"`\\", error) != OB_OK)
        return OB_INVALID;
    for (const variable *each = all->variables; each < all->variables + all->count; each++) {
        char *value = join_with_own(each);
        if (!is_path(each))
            printf("%s=%s\n", each->name.text, value);
        free(value);
    }
    return OB_OK;
}

/* ---- JSON ---- */

/* PATH refers to the tool's own. The other search paths may be unset there, so they take their rest from here. */
static yyjson_mut_val *list_variables(ob_json *json, const setup *all, const char *path_reference)
{
    yyjson_mut_val *object = yyjson_mut_obj(json->doc);
    for (const variable *each = all->variables; each < all->variables + all->count; each++) {
        char *value = is_path(each) ? must(ob_search_path_join(each->path, path_reference)) : join_with_own(each);
        ob_json_add_text(json, object, each->name.text, value);
        free(value);
    }
    return object;
}

static ob_status print_json(ob_json *json, yyjson_mut_val *root, ob_error *error)
{
    char *text = ob_json_end(json, root, YYJSON_WRITE_PRETTY_TWO_SPACES);
    if (text == NULL)
        return ob_error_set(error, OB_INVALID, "JSON cannot hold a path that is not UTF-8; use another path or format");
    puts(text);
    free(text);
    return OB_OK;
}

static ob_status print_vscode(const setup *all, ob_error *error)
{
    ob_json json;
    if (check_values(all, "$", error) != OB_OK)
        return OB_INVALID;
    ob_json_begin(&json);
    return print_json(&json, list_variables(&json, all, "${env:PATH}"), error);
}

static ob_status print_jupyter(const setup *all, ob_error *error)
{
    const char *command[] = {ob_flags.python != NULL ? ob_flags.python : "python", "-m", "ipykernel_launcher", "-f",
                             "{connection_file}"};
    ob_json json;
    if (check_values(all, "$", error) != OB_OK)
        return OB_INVALID;
    ob_json_begin(&json);
    yyjson_mut_val *root = yyjson_mut_obj(json.doc);
    yyjson_mut_obj_add_val(json.doc, root, "argv", yyjson_mut_arr_with_str(json.doc, command, OB_COUNT(command)));
    ob_json_add_text(&json, root, "display_name", "Python (Outboard)");
    ob_json_add_text(&json, root, "language", "python");
    yyjson_mut_obj_add_val(json.doc, root, "env", list_variables(&json, all, "${PATH}"));
    return print_json(&json, root, error);
}

static void add_mount(ob_json *json, yyjson_mut_val *mounts, const char *start, const char *end)
{
    char *mount;
    must(asprintf(&mount, "type=bind,source=%s%s,target=%s%s,readonly", start, end, start, end) >= 0 ? mount : NULL);
    yyjson_mut_arr_add_strcpy(json->doc, mounts, mount);
    free(mount);
}

/* The container sees this machine's files at their own paths, and keeps its image's search paths. */
static ob_status print_devcontainer(const setup *all, ob_error *error)
{
    static const char unsafe[] = "$,\"}\n";
    char keys[OB_MAX_SERVERS][PATH_MAX] = {""};
    for (size_t i = 0; i < all->servers.count; i++) {
        if (realpath(all->servers.keys[i].path, keys[i]) == NULL || getenv(OB_ENV_KEY) != NULL)
            keys[i][0] = '\0';
        const char *odd = strpbrk(all->prefix, unsafe) != NULL ? all->prefix : keys[i];
        if (strpbrk(odd, unsafe) != NULL)
            return ob_error_set(error, OB_INVALID,
                                "a dev container cannot mount %.300s, because of its character %c; move it", odd,
                                *strpbrk(odd, unsafe));
    }
    ob_json json;
    ob_json_begin(&json);
    yyjson_mut_val *root = yyjson_mut_obj(json.doc), *mounts = yyjson_mut_obj_add_arr(json.doc, root, "mounts");
    add_mount(&json, mounts, all->prefix, OB_SHIM_FOLDER);
    add_mount(&json, mounts, all->prefix, "/bin/outboard");
    for (size_t i = 0, first; i < all->servers.count; i++) {
        for (first = 0; strcmp(keys[first], keys[i]) != 0;)
            first++;
        if (first == i && keys[i][0] != '\0')
            add_mount(&json, mounts, keys[i], "");
    }
    yyjson_mut_val *variables = yyjson_mut_obj_add_obj(json.doc, root, "remoteEnv");
    for (const variable *each = all->variables; each < all->variables + all->count; each++) {
        char *reference;
        must(asprintf(&reference, "${containerEnv:%s:%s}", each->name.text, each->value) >= 0 ? reference : NULL);
        char *value = must(each->path != NULL ? ob_search_path_join(each->path, reference) : strdup(each->value));
        ob_json_add_text(&json, variables, each->name.text, value);
        free(reference);
        free(value);
    }
    return print_json(&json, root, error);
}

/* For /etc/ld.so.conf.d, so that the shims are found with no variable at all. */
static ob_status print_ldconfig(const setup *all, ob_error *error)
{
    if (strpbrk(all->prefix, "\n\t#=, ") != NULL)
        return ob_error_set(error, OB_INVALID, "ldconfig cannot read the name %.300s; move Outboard elsewhere",
                            all->prefix);
    printf("%s" OB_SHIM_FOLDER "\n", all->prefix);
    return OB_OK;
}

static const struct {
    const char *name;
    ob_status (*print)(const setup *all, ob_error *error);
} formats[] = {{"sh", print_sh},
               {"fish", print_fish},
               {"env", print_env_file},
               {"vscode", print_vscode},
               {"jupyter", print_jupyter},
               {"devcontainer", print_devcontainer},
               {"ldconfig", print_ldconfig}};

/* ---- What to print ---- */

static void add_variable(setup *all, const char *name, const char *value, const ob_search_path *path)
{
    if (value == NULL || all->count == MOST_VARIABLES)
        return;
    variable *added = &all->variables[all->count++];
    *added = (variable){.value = value, .path = path};
    snprintf(added->name.text, sizeof added->name.text, "%s", name);
}

static ob_status gather(setup *all, ob_error *error)
{
    if (ob_flags.via != NULL &&
        (ob_flags.server == NULL || ob_settings_source("--server") <= ob_settings_source("--via")))
        return ob_error_set(error, OB_INVALID,
                            "--via starts a server that lasts for one job, so no variables can name it; use "
                            "`outboard run` or `outboard.connect`, or name a server that stays with --server");
    if (ob_settings_export("env", error) != OB_OK || ob_servers_read(ob_flags.server, &all->servers, error) != OB_OK ||
        ob_servers_load_keys(ob_flags.key_file, &all->servers, error) != OB_OK)
        return error->status;
    if (!ob_servers_export(&all->servers))
        return ob_error_no_memory(error);
    ob_search_paths_list(all->prefix, &all->paths);
    for (const ob_search_path *each = all->paths.all; each < all->paths.all + all->paths.count; each++)
        add_variable(all, each->variable, each->entry, each);
    add_variable(all, OB_ENV_SERVER, getenv(OB_ENV_SERVER), NULL);
    if (getenv(OB_ENV_KEY) == NULL)
        add_variable(all, OB_ENV_KEY_FILE, getenv(OB_ENV_KEY_FILE), NULL);
    else
        ob_log("warning: the key is in no file, and is not printed; give the program " OB_ENV_KEY " yourself");
    for (const ob_option *each = NULL; (each = ob_option_next("env", each)) != NULL;) {
        if (ob_settings_is_exported(each))
            add_variable(all, ob_setting_variable(each->name + strlen("--")).text, *each->value, NULL);
    }
    /* So that the shims fall back on the same file. */
    static char settings[PATH_MAX];
    const char *named = ob_flags.settings;
    if (named != NULL && strcmp(ob_flags.format, "devcontainer") != 0)
        add_variable(all, OB_ENV_SETTINGS, realpath(named, settings), NULL);
    return OB_OK;
}

int ob_command_env(char **arguments)
{
    static setup all;
    ob_options_parse(
        &(ob_usage){"env", NULL, "Prints the variables that give a program the server's GPUs without `outboard run`."},
        arguments);
    ob_flags.format = ob_flags.format != NULL ? ob_flags.format : formats[0].name;
    size_t format = 0;
    while (format < OB_COUNT(formats) && strcasecmp(formats[format].name, ob_flags.format) != 0)
        format++;
    ob_error error;
    if (format == OB_COUNT(formats)) {
        ob_error_set(&error, OB_INVALID,
                     "--format is \"%.100s\"; write sh, fish, env, vscode, jupyter, devcontainer or ldconfig",
                     ob_flags.format);
        return ob_exit_status_for(&error);
    }
    ob_flags.format = formats[format].name;
    bool needs_server = formats[format].print != print_ldconfig;
    if (ob_find_installation(all.prefix, &error) != OB_OK || (needs_server && gather(&all, &error) != OB_OK) ||
        formats[format].print(&all, &error) != OB_OK)
        return ob_exit_status_for(&error);
    if (fflush(stdout) == 0)
        return EXIT_SUCCESS;
    ob_log("cannot write the variables (%s); send them elsewhere", strerror(errno));
    return EXIT_FAILURE;
}
