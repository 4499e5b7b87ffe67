/* The environment variables that the command and the shims share: their names, and reading them. */
#pragma once

#include "link/core/address.h"
#include "link/core/settings.h"

#define OB_ENV_PREFIX "OUTBOARD_"
#define OB_ENV_SETTINGS "OUTBOARD_SETTINGS"
#define OB_ENV_SERVER "OUTBOARD_SERVER"
#define OB_ENV_KEY "OUTBOARD_KEY"
#define OB_ENV_KEY_FILE "OUTBOARD_KEY_FILE"
#define OB_ENV_STANDBY "OUTBOARD_STANDBY"
#define OB_ENV_STANDBY_KEY "OUTBOARD_STANDBY_KEY"
#define OB_ENV_STANDBY_KEY_FILE "OUTBOARD_STANDBY_KEY_FILE"
#define OB_ENV_STORE "OUTBOARD_STORE"
#define OB_ENV_DEBUG "OUTBOARD_DEBUG"
#define OB_ENV_LIFELINE "OUTBOARD_LIFELINE" /* a FIFO: the pod of --via kubernetes lasts while that is held open */
#define OB_ENV_JOB "OUTBOARD_JOB"
#define OB_ENV_ONE_JOB "OUTBOARD_ONE_JOB"
#define OB_ENV_TRACE_SPOOL "OUTBOARD_TRACE_SPOOL"
#define OB_ENV_PLACES "OUTBOARD_PLACES" /* the job's processes note where in the program they wait */
#define OB_ENV_NO_PROGRESS "OUTBOARD_NO_PROGRESS"
#define OB_ENV_TRACK_ALL_HOST_MEMORY "OUTBOARD_TRACK_ALL_HOST_MEMORY"
#define OB_ENV_NO_PAGING "OUTBOARD_NO_PAGING"
#define OB_ENV_STRICT_SYNC "OUTBOARD_STRICT_SYNC"
#define OB_ENV_RELAXED "OUTBOARD_RELAXED"

#define OB_ENV_NO_CACHE "OUTBOARD_NO_CACHE"
#define OB_ENV_NO_COMPRESSION "OUTBOARD_NO_COMPRESSION"

#define OB_ENV_LANES "OUTBOARD_LANES"
#define OB_ENV_BIND "OUTBOARD_BIND"
#define OB_ENV_PATHS "OUTBOARD_PATHS"
#define OB_ENV_SOCKET_BUFFER "OUTBOARD_SOCKET_BUFFER"
#define OB_ENV_CPUS "OUTBOARD_CPUS"
#define OB_ENV_UNENCRYPTED "OUTBOARD_UNENCRYPTED"

/* A switch is off when it is unset, empty, or 0, no, off or false in any letter case. */
bool ob_environment_is_on(const char *name);

/* An empty variable counts as unset. */
const char *ob_environment_get(const char *name);

/* For fallback.c: gives `ob_environment_get` values for unset variables. Each entry is NAME=VALUE and a zero, and an
 * empty one ends them. False if another thread was first. */
bool ob_environment_set_fallback(const char *entries);
bool ob_environment_has_fallback(void);

/* HOME, or else the user's folder from the password file. False if there is none that fits. */
bool ob_environment_home(char *home, size_t capacity);

/* The place of a file in ~/.config/outboard, or where XDG_CONFIG_HOME says. Returns what `snprintf` does. */
int ob_environment_config_path(const char *name, char *path, size_t capacity);

/* The server that `flag` names, or else (when it is null) the environment. */
ob_status ob_environment_server(const char *flag, ob_address *server, ob_error *error);

/* Its two halves. The text is null if no server is named; `origin` is for messages. */
const char *ob_environment_server_text(const char *flag, const char **origin);
ob_status ob_environment_parse_server(const char *origin, const char *text, ob_address *server, ob_error *error);

/* Where a server listens: as `flag` says, or else on every interface. */
ob_status ob_environment_listener(const char *flag, ob_address *address, ob_error *error);

/* A client's settings for its links. */
ob_status ob_environment_link_settings(ob_link_settings *settings, ob_error *error);

bool ob_environment_is_link_setting(const char *name);

/* Checks the value of a flag such as "--lanes", and puts it in its variable. Other flags are left alone. */
ob_status ob_environment_export_link_flag(const char *flag, const char *value, ob_error *error);

/* Whether the NAME=VALUE `entry` is one that makes a process a client. */
bool ob_environment_is_for_clients(const char *entry);
