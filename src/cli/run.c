#include "cli/run.h"

#include <errno.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#include "cli/commands.h"
#include "cli/launch.h"
#include "cli/options.h"
#include "cli/summary.h"
#include "cli/via.h"
#include "cli/watcher.h"
#include "job/environment.h"
#include "job/servers.h"
#include "job/shim_folder.h"

/* Without it the program would quietly use a local GPU, or the CPU. */
static ob_status check_shim(const char *prefix, const char *folder, ob_error *error)
{
    char shim[PATH_MAX + sizeof OB_ROUTER_FOLDER "/libcuda.so.1"];
    snprintf(shim, sizeof shim, "%s%s/libcuda.so.1", prefix, folder);
    if (access(shim, R_OK) != 0)
        return ob_error_set(error, OB_SYSTEM, "cannot read %.300s (%s); build or install Outboard again", shim,
                            strerror(errno));
    return OB_OK;
}

ob_status ob_find_installation(char *prefix, ob_error *error)
{
    if (realpath("/proc/self/exe", prefix) == NULL)
        return ob_error_set(error, OB_SYSTEM, "cannot find its own executable (%s); mount /proc", strerror(errno));
    for (int level = 0; level < 2 && strrchr(prefix, '/') != NULL; level++)
        *strrchr(prefix, '/') = '\0';

    if (check_shim(prefix, OB_SHIM_FOLDER, error) != OB_OK)
        return OB_SYSTEM;
    if (strpbrk(prefix, ":;") != NULL)
        return ob_error_set(error, OB_SYSTEM,
                            "a library path cannot hold the colon or semicolon in %.300s; move Outboard elsewhere",
                            prefix);
    return OB_OK;
}

static bool put_first(const char *variable, const char *prefix, const char *folder, const char *when_unset)
{
    const char *rest = ob_environment_get(variable);
    if (rest == NULL)
        rest = when_unset;
    char *value;
    if (asprintf(&value, "%s%s%s%s", prefix, folder, rest[0] != '\0' ? ":" : "", rest) < 0)
        return false;
    bool done = setenv(variable, value, 1) == 0;
    free(value);
    return done;
}

static ob_status prepare_environment(const char *prefix, const ob_servers *servers, const ob_job_name *job,
                                     ob_error *error)
{
    if (put_first("LD_LIBRARY_PATH", prefix, OB_SHIM_FOLDER, "") &&
        (servers->count == 1 || put_first("LD_LIBRARY_PATH", prefix, OB_ROUTER_FOLDER, "")) &&
        put_first("PATH", prefix, OB_SHIM_PROGRAM_FOLDER, "/usr/local/bin:/usr/bin:/bin") &&
        put_first("PYTHONPATH", prefix, OB_SHIM_PYTHON_FOLDER, "") && ob_servers_export(servers) &&
        setenv(OB_ENV_JOB, job->text, 1) == 0)
        return OB_OK;
    return ob_error_set(error, OB_NO_MEMORY, "out of memory; raise this process's limit");
}

static ob_status check_servers(const ob_servers *servers, const ob_summary *summary, ob_error *error)
{
    ob_status status = OB_OK;
    for (size_t i = 0; i < servers->count; i++)
        if (i == 0 || strcmp(servers->keys[i].path, servers->keys[i - 1].path) != 0)
            ob_key_warn_if_exposed(servers->keys[i].path);
    for (size_t i = 0; status == OB_OK && i < servers->count; i++)
        status = ob_summary_check(summary, &servers->keys[i], error);
    for (size_t i = 0; status == OB_OK && i < servers->count; i++)
        status = ob_dial_check(&servers->addresses[i], &servers->keys[i], error);
    return status;
}

int ob_command_run(char **arguments)
{
    const char *server_flag = NULL, *key_file = NULL, *track_all = NULL, *strict_sync = NULL;
    const char *lanes = NULL, *bind = NULL, *paths = NULL, *socket_buffer = NULL, *cpus = NULL, *unencrypted = NULL;
    const char *no_cache = NULL, *no_compression = NULL;
    const char *no_progress = NULL;
    ob_summary summary = {0};
    ob_via via = {0};
    const ob_option options[] = {
        {"--server", "HOST[:PORT]",
         "or unix:///PATH, or up to 4 with commas; default: $" OB_ENV_SERVER "; the port defaults to 14833",
         &server_flag},
        {"--key-file", "FILE", "default: $" OB_ENV_KEY ", $" OB_ENV_KEY_FILE ", ~/.config/outboard/key", &key_file},
        OB_VIA_OPTIONS(via),
        OB_SUMMARY_OPTIONS(summary),
        {"--no-progress", NULL, "show no bar for a long transfer", &no_progress},
        {"--track-all-host-memory", NULL, "let kernels reach all pinned memory, however they learn its address",
         &track_all},
        {"--strict-sync", NULL, "wait even in the synchronize that directly follows a pageable upload", &strict_sync},
        {"--no-cache", NULL, "neither use the server's cache of modules and uploads, nor add to it", &no_cache},
        {"--no-compression", NULL, "send and receive bytes as they are", &no_compression},
        {"--lanes", "COUNT", "connections for large copies, up to 16; default: by the number of cores", &lanes},
        {"--bind", "LIST", "local addresses or interfaces to connect from", &bind},
        {"--paths", "LIST", "further addresses or ports of the same server", &paths},
        {"--socket-buffer", "SIZE", "as in 8M; default: the kernel adapts it", &socket_buffer},
        {"--cpus", "LIST", "pin the lanes' threads to these cores, as in 0-3,8", &cpus},
        {"--unencrypted", NULL, "allow an rdma:// server, whose link is not encrypted", &unencrypted},
    };
    char **command = ob_options_parse(&(ob_usage){"run", "COMMAND [ARGUMENT]...",
                                                  "Runs COMMAND, and all that it starts, on the server's GPUs.",
                                                  options, OB_COUNT(options)},
                                      arguments);
    if (track_all != NULL)
        setenv(OB_ENV_TRACK_ALL_HOST_MEMORY, track_all, 1);
    if (no_cache != NULL)
        setenv(OB_ENV_NO_CACHE, no_cache, 1);
    if (no_compression != NULL)
        setenv(OB_ENV_NO_COMPRESSION, no_compression, 1);
    if (no_progress != NULL)
        setenv(OB_ENV_NO_PROGRESS, no_progress, 1);
    if (strict_sync != NULL)
        setenv(OB_ENV_STRICT_SYNC, strict_sync, 1);
    if (unencrypted != NULL)
        setenv(OB_ENV_UNENCRYPTED, unencrypted, 1);
    ob_error error;
    for (size_t i = 0; i < OB_COUNT(options); i++) {
        if (ob_environment_export_link_flag(options[i].name, *options[i].value, &error) != OB_OK)
            return ob_exit_status_for(&error);
    }
    if (ob_via_start(&via, &server_flag, &key_file, &error) != OB_OK)
        return ob_exit_status_for(&error);
    ob_servers servers;
    ob_job_name job;
    char prefix[PATH_MAX];
    if (ob_servers_read(server_flag, &servers, &error) != OB_OK ||
        ob_servers_load_keys(key_file, &servers, &error) != OB_OK ||
        check_servers(&servers, &summary, &error) != OB_OK || ob_summary_start(&summary, &error) != OB_OK ||
        ob_find_installation(prefix, &error) != OB_OK ||
        (servers.count > 1 && check_shim(prefix, OB_ROUTER_FOLDER, &error) != OB_OK) ||
        ob_watcher_start(&job, &error) != OB_OK || prepare_environment(prefix, &servers, &job, &error) != OB_OK)
        return ob_exit_status_for(&error);
    ob_via_follow(&via, &job);

    /* As a container's first process, the command would inherit the watcher as a child that it never started. */
    if (!ob_summary_is_wanted(&summary) && getpid() != 1)
        ob_launch_in_place(command);

    int wait_status;
    if (ob_launch_and_wait(command, &wait_status, &error) != OB_OK)
        return ob_exit_status_for(&error);
    if (getpid() == 1) /* every other process ends with this one */
        ob_via_stop(&via);
    if (ob_summary_is_wanted(&summary) && ob_summary_give(&summary, &job, &error) != OB_OK) {
        int failure = ob_exit_status_for(&error);
        if (wait_status == 0)
            return failure;
    }
    return ob_launch_end_alike(wait_status);
}
