#include "job/environment.h"

#include <limits.h>
#include <pwd.h>
#include <stdatomic.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

enum { DEFAULT_PORT = 14833 };

/* In order of precedence. The later ones, and the port's, are for people who come from other tools. */
#define SERVER_VARIABLES OB_ENV_SERVER, "LUPINE_SERVER", "SCUDA_SERVER"
#define PORT_VARIABLE "SCUDA_PORT"

static const char *_Atomic fallback;

bool ob_environment_set_fallback(const char *entries)
{
    return atomic_compare_exchange_strong(&fallback, &(const char *){NULL}, entries);
}

bool ob_environment_has_fallback(void)
{
    return fallback != NULL;
}

const char *ob_environment_get(const char *name)
{
    const char *value = getenv(name);
    size_t length = strlen(name);
    for (const char *entry = fallback; entry != NULL && *entry != '\0'; entry += strlen(entry) + 1) {
        if ((value == NULL || value[0] == '\0') && strncmp(entry, name, length) == 0 && entry[length] == '=')
            value = entry + length + 1;
    }
    return value != NULL && value[0] != '\0' ? value : NULL;
}

bool ob_environment_home(char *home, size_t capacity)
{
    const char *found = ob_environment_get("HOME");
    struct passwd entry, *user = NULL;
    char strings[PATH_MAX];
    if (found == NULL && getpwuid_r(geteuid(), &entry, strings, sizeof strings, &user) == 0 && user != NULL)
        found = user->pw_dir;
    return (size_t)snprintf(home, capacity, "%s", found != NULL ? found : "") < capacity && found != NULL;
}

int ob_environment_config_path(const char *name, char *path, size_t capacity)
{
    const char *config = ob_environment_get("XDG_CONFIG_HOME");
    if (config != NULL && config[0] == '/')
        return snprintf(path, capacity, "%s/outboard/%s", config, name);
    char home[PATH_MAX];
    ob_environment_home(home, sizeof home);
    return snprintf(path, capacity, "%s/.config/outboard/%s", home, name);
}

static ob_status default_port(uint16_t *port, ob_error *error)
{
    const char *text = ob_environment_get(PORT_VARIABLE);
    ob_address address = {.port = DEFAULT_PORT};
    if (text != NULL && (!ob_address_parse(text, DEFAULT_PORT, &address) || address.host[0] != '\0'))
        return ob_error_set(error, OB_INVALID, PORT_VARIABLE " is \"%.100s\"; set it to a port number, or unset it",
                            text);
    *port = address.port;
    return OB_OK;
}

static ob_status parse(const char *origin, const char *text, ob_address *address, ob_error *error)
{
    /* The port's variable is read only if the text has no port, which shows as the result following the default. */
    ob_address other;
    if (!ob_address_parse(text, 0, address) || !ob_address_parse(text, 1, &other))
        return ob_error_set(error, OB_INVALID,
                            "%s is \"%.100s\", which is not an address; write one HOST, HOST:PORT or [IPV6]:PORT, "
                            "with a port up to 65535, or unix:///PATH with a path of at most 107 bytes",
                            origin, text);
    return address->port == other.port ? OB_OK : default_port(&address->port, error);
}

const char *ob_environment_server_text(const char *flag, const char **origin)
{
    static const char *const variables[] = {SERVER_VARIABLES};
    const char *text = flag;
    *origin = "--server";
    for (size_t i = 0; text == NULL && i < OB_COUNT(variables); i++) {
        *origin = variables[i];
        text = ob_environment_get(*origin);
    }
    return text;
}

ob_status ob_environment_server(const char *flag, ob_address *server, ob_error *error)
{
    const char *origin, *text = ob_environment_server_text(flag, &origin);
    if (text == NULL)
        return ob_error_set(error, OB_INVALID, "no server is named; use `outboard run --server HOST`, or set %s",
                            OB_ENV_SERVER);
    return ob_environment_parse_server(origin, text, server, error);
}

ob_status ob_environment_parse_server(const char *origin, const char *text, ob_address *server, ob_error *error)
{
    ob_status status = parse(origin, text, server, error);
    if (status == OB_OK && !ob_scheme_has_path(server->scheme) && (server->host[0] == '\0' || server->port == 0))
        return ob_error_set(error, OB_INVALID, "%s is \"%.100s\", which names no %s; write HOST or HOST:PORT", origin,
                            text, server->port == 0 ? "usable port" : "host");
    return status;
}

ob_status ob_environment_listener(const char *flag, ob_address *address, ob_error *error)
{
    *address = (ob_address){0};
    return flag != NULL ? parse("--listen", flag, address, error) : default_port(&address->port, error);
}

static const struct {
    const char *name, *variable;
} link_settings[] = {{"lanes", OB_ENV_LANES},
                     {"bind", OB_ENV_BIND},
                     {"paths", OB_ENV_PATHS},
                     {"socket-buffer", OB_ENV_SOCKET_BUFFER},
                     {"cpus", OB_ENV_CPUS}};

ob_status ob_environment_link_settings(ob_link_settings *settings, ob_error *error)
{
    *settings = (ob_link_settings){.unencrypted = ob_environment_is_on(OB_ENV_UNENCRYPTED)};
    ob_status status = OB_OK;
    for (size_t i = 0; status == OB_OK && i < OB_COUNT(link_settings); i++) {
        const char *text = ob_environment_get(link_settings[i].variable);
        if (text != NULL)
            status = ob_link_settings_parse(settings, link_settings[i].name, text, link_settings[i].variable, error);
    }
    return status;
}

bool ob_environment_is_link_setting(const char *name)
{
    for (size_t i = 0; i < OB_COUNT(link_settings); i++)
        if (strcmp(name, link_settings[i].name) == 0)
            return true;
    return false;
}

ob_status ob_environment_export_link_flag(const char *flag, const char *value, ob_error *error)
{
    for (size_t i = 0; value != NULL && i < OB_COUNT(link_settings); i++) {
        if (strcmp(flag + strlen("--"), link_settings[i].name) != 0)
            continue;
        if (ob_link_settings_parse(&(ob_link_settings){0}, link_settings[i].name, value, flag, error) != OB_OK)
            return OB_INVALID;
        if (setenv(link_settings[i].variable, value, 1) != 0)
            return ob_error_no_memory(error);
    }
    return OB_OK;
}

bool ob_environment_is_for_clients(const char *entry)
{
    static const char *const variables[] = {SERVER_VARIABLES, OB_ENV_KEY,         OB_ENV_KEY_FILE,        OB_ENV_JOB,
                                            OB_ENV_STANDBY,   OB_ENV_STANDBY_KEY, OB_ENV_STANDBY_KEY_FILE};
    for (size_t i = 0; i < OB_COUNT(variables); i++) {
        size_t length = strlen(variables[i]);
        if (strncmp(entry, variables[i], length) == 0 && entry[length] == '=')
            return true;
    }
    return false;
}

bool ob_environment_is_on(const char *name)
{
    static const char *const off[] = {"0", "no", "off", "false"};
    const char *value = ob_environment_get(name);
    for (size_t i = 0; value != NULL && i < OB_COUNT(off); i++)
        if (strcasecmp(value, off[i]) == 0)
            return false;
    return value != NULL;
}
