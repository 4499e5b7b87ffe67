#include "cli/run/run.h"

#include <errno.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#include "cli/options/commands.h"
#include "cli/options/options.h"
#include "cli/options/settings.h"
#include "cli/run/launch.h"
#include "cli/run/monitor.h"
#include "cli/run/search_paths.h"
#include "cli/run/summary.h"
#include "cli/via/via.h"
#include "job/environment.h"
#include "job/servers.h"
#include "job/shim_folder.h"
#include "job/standby.h"

/* Without it the program would quietly use a local GPU, or the CPU. */
static ob_status check_shim(const char *prefix, ob_error *error)
{
    char shim[PATH_MAX + sizeof OB_SHIM_FOLDER "/libcuda.so.1"];
    snprintf(shim, sizeof shim, "%s" OB_SHIM_FOLDER "/libcuda.so.1", prefix);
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

    if (check_shim(prefix, error) != OB_OK)
        return OB_SYSTEM;
    if (strpbrk(prefix, ":;") != NULL)
        return ob_error_set(error, OB_SYSTEM,
                            "a library path cannot hold the colon or semicolon in %.300s; move Outboard elsewhere",
                            prefix);
    return OB_OK;
}

/* Before the monitor starts, which hands these variables to any child that has lost them. */
static ob_status prepare_environment(const char *prefix, const ob_servers *servers, ob_error *error)
{
    static ob_search_paths paths;
    ob_search_paths_list(prefix, &paths);
    bool is_done = ob_servers_export(servers);
    for (const ob_search_path *each = paths.all; is_done && each < paths.all + paths.count; each++) {
        char *value = ob_search_path_join(each, ob_environment_get(each->variable));
        is_done = value != NULL && setenv(each->variable, value, 1) == 0;
        free(value);
    }
    return is_done ? OB_OK : ob_error_no_memory(error);
}

static ob_status check_servers(const ob_servers *servers, ob_error *error)
{
    ob_status status = OB_OK;
    for (size_t i = 0; i < servers->count; i++)
        if (i == 0 || strcmp(servers->keys[i].path, servers->keys[i - 1].path) != 0)
            ob_key_warn_if_exposed(servers->keys[i].path);
    for (size_t i = 0; status == OB_OK && i < servers->count; i++)
        status = ob_summary_check(&servers->keys[i], error);
    for (size_t i = 0; status == OB_OK && i < servers->count; i++)
        status = ob_dial_check(&servers->addresses[i], &servers->keys[i], error);
    return status;
}

int ob_command_run(char **arguments)
{
    char **command = ob_options_parse(
        &(ob_usage){"run", "COMMAND [ARGUMENT]...", "Runs COMMAND, and all that it starts, on the server's GPUs."},
        arguments);
    ob_error error;
    ob_via via = {.may_have_standby = true};
    if (ob_settings_export("run", &error) != OB_OK ||
        ob_standbys_export(ob_flags.standby, ob_flags.standby_key_file, &error) != OB_OK ||
        ob_via_start(&via, &error) != OB_OK)
        return ob_exit_status_for(&error);
    ob_summary summary;
    ob_servers servers;
    ob_job_name job;
    char prefix[PATH_MAX];
    if (ob_servers_read(ob_flags.server, &servers, &error) != OB_OK ||
        ob_servers_load_keys(ob_flags.key_file, &servers, &error) != OB_OK ||
        check_servers(&servers, &error) != OB_OK || ob_summary_start(&summary, &error) != OB_OK ||
        ob_find_installation(prefix, &error) != OB_OK || prepare_environment(prefix, &servers, &error) != OB_OK ||
        ob_monitor_start(&job, &error) != OB_OK)
        return ob_exit_status_for(&error);
    ob_via_follow(&via, &job);

    /* As a container's first process, the command would inherit the monitor as a child that it never started. */
    if (!ob_summary_is_wanted() && getpid() != 1)
        ob_launch_in_place(command);

    int wait_status;
    if (ob_launch_and_wait(command, &wait_status, &error) != OB_OK)
        return ob_exit_status_for(&error);
    if (getpid() == 1) /* every other process ends with this one */
        ob_via_stop(&via);
    int failure =
        ob_summary_is_wanted() && ob_summary_give(&summary, &job, &error) != OB_OK ? ob_exit_status_for(&error) : 0;
    ob_job_socket_announce_end(job.text);
    if (failure != 0 && wait_status == 0)
        return failure;
    return ob_launch_end_alike(wait_status);
}
