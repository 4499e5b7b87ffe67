#include "job/fallback.h"

#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#include "base/buffer.h"
#include "job/environment.h"
#include "job/job_socket.h"
#include "job/settings_lookup.h"

static const char *const with_values[] = {"server", "key-file", "lanes", "bind", "paths", "socket-buffer", "cpus"};

typedef struct source {
    char path[PATH_MAX];
    ob_settings_file file;
    ob_buffer *entries;
} source;

static bool append(ob_buffer *entries, const char *text, size_t size)
{
    uint8_t *to = ob_buffer_extend(entries, size);
    if (to != NULL)
        memcpy(to, text, size);
    return to != NULL;
}

static bool add_entry(ob_buffer *entries, const char *name, const char *value)
{
    char home[PATH_MAX] = "";
    if (strncmp(value, "~/", 2) == 0 && ob_environment_home(home, sizeof home))
        value++;
    ob_variable_name variable = ob_setting_variable(name);
    return append(entries, variable.text, strlen(variable.text)) && append(entries, "=", 1) &&
           append(entries, home, strlen(home)) && append(entries, value, strlen(value) + 1);
}

static const ob_setting *find(const source *from, const char *name)
{
    const ob_setting *line = ob_settings_find(&from->file, "run", name);
    bool is_empty = line != NULL && line->value != NULL && line->value[0] == '\0';
    return is_empty || ob_environment_get(ob_setting_variable(name).text) != NULL ? NULL : line;
}

/* Values are checked here, so that a message can name their line. */
static ob_status check_value(const ob_setting *line, const char *origin, ob_error *error)
{
    if (line->value == NULL)
        return ob_error_set(error, OB_INVALID, "%s has no value; write %s = VALUE", origin, line->name);
    if (strcmp(line->name, "server") == 0)
        return strchr(line->value, ',') != NULL
                   ? OB_OK
                   : ob_environment_parse_server(origin, line->value, &(ob_address){0}, error);
    if (strcmp(line->name, "key-file") == 0)
        return OB_OK;
    return ob_link_settings_parse(&(ob_link_settings){0}, line->name, line->value, origin, error);
}

static ob_status take(const source *from, const char *name, bool is_switch, ob_error *error)
{
    const ob_setting *line = find(from, name);
    if (line == NULL)
        return OB_OK;
    char origin[512];
    snprintf(origin, sizeof origin, "%.300s, line %u: %s", from->path, line->line, name);
    bool is_on = true;
    ob_status status =
        is_switch ? ob_setting_read_switch(line, origin, &is_on, error) : check_value(line, origin, error);
    if (status == OB_OK && is_on && !add_entry(from->entries, name, is_switch ? "1" : line->value))
        return ob_error_no_memory(error);
    return status;
}

static ob_status take_all(source *from, bool has_server, ob_error *error)
{
    ob_status status = ob_settings_load(NULL, from->path, &from->file, error);
    if (status != OB_OK)
        return status;
    if (!has_server && (find(from, "via") != NULL || ob_environment_get(ob_setting_variable("via").text) != NULL))
        return ob_error_set(error, OB_INVALID,
                            "the setting `via` starts a server for one job, which only `outboard run` and "
                            "`outboard.connect` can do; use one of them, or set " OB_ENV_SERVER);
    if (!has_server && find(from, "server") == NULL)
        return ob_error_set(error, OB_INVALID,
                            "no server is named; use `outboard run --server HOST`, set " OB_ENV_SERVER
                            ", or write `server = HOST` in %.300s",
                            from->path);
    for (size_t i = has_server ? 1 : 0; status == OB_OK && i < OB_COUNT(with_values); i++)
        status = take(from, with_values[i], false, error);
    for (const char *const *name = ob_shim_switches; status == OB_OK && *name != NULL; name++)
        status = take(from, *name, true, error);
    return status;
}

static ob_status read_settings_file(ob_buffer *entries, bool has_server, ob_error *error)
{
    source *from = malloc(sizeof *from); /* too large for the stack of someone else's thread */
    if (from == NULL)
        return ob_error_no_memory(error);
    from->entries = entries;
    ob_status status = take_all(from, has_server, error);
    free(from);
    return status;
}

ob_status ob_fallback_load(ob_error *error)
{
    const char *origin;
    bool has_server = ob_environment_server_text(NULL, &origin) != NULL;
    if (ob_environment_has_fallback() || (has_server && ob_environment_get(OB_ENV_JOB) != NULL))
        return OB_OK;
    ob_buffer entries = {0};
    ob_status status = OB_OK;
    if (has_server || !ob_job_socket_fetch_settings(&entries)) {
        ob_buffer_reset(&entries);
        status = read_settings_file(&entries, has_server, error);
    }
    if (status == OB_OK && !append(&entries, "\0", 2))
        status = ob_error_no_memory(error);
    if (status != OB_OK || !ob_environment_set_fallback((const char *)entries.bytes))
        ob_buffer_free(&entries);
    return status;
}
