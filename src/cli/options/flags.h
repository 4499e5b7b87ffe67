/* Every flag of the `outboard` command, in one table. The parser, `--help`, the variables and the settings file all
 * follow it, so a new flag takes a field here and a row in flags.c. */
#pragma once

#include <stddef.h>

/* Each flag's value, from wherever it was given, once `ob_options_parse` has run. It is null if it was not given, and
 * "1" for a switch that is on. */
typedef struct ob_flag_values {
    const char *settings, *json, *server, *key_file, *key_list, *unencrypted;
    const char *lanes, *bind, *paths, *socket_buffer, *cpus, *grace;
    const char *via, *via_options, *via_serve, *via_grace, *via_port, *via_tunnel, *via_gpus, *via_image, *via_pod;
    const char *report, *stats, *trace, *no_progress, *track_all_host_memory, *strict_sync, *no_compression;
    const char *relaxed, *format;
    const char *listen, *port_file, *driver, *cupti, *park_after, *keep_parked, *drain_timeout, *metrics, *log_format;
    const char *unconfined, *store_dir, *store_save_within, *store_limit;
    const char *cache_dir, *cache_limit, *cache_as, *no_cache;
    const char *expires, *gpus, *memory, *sessions, *host_memory, *store_memory;
    const char *space, *owner, *dtype, *shape, *prefix;
    const char *standby, *standby_key_file, *no_direct_moves;
    const char *python, *watch;
} ob_flag_values;

extern ob_flag_values ob_flags;

typedef struct ob_option {
    const char *commands;   /* that take it, with commas between; "key" stands for `key add`, `key list` and so on */
    const char *name;       /* with its dashes */
    const char *value_name; /* null for a switch. OPTIONS may start with dashes */
    const char **value;     /* in `ob_flags` */
    const char *help;
} ob_option;

#define OB_EVERY_COMMAND "serve,restart,run,env,doctor,store,demo,status,kill,move,key,cache"

/* The command's next row after `previous`, or its first after null; null at the end. A null `command` has every row. */
const ob_option *ob_option_next(const char *command, const ob_option *previous);

/* The OUTBOARD_ variables that stand for no flag. It ends with null. */
extern const char *const ob_variables_without_flag[];
