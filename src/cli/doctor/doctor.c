/* `outboard doctor`: checks the installation, each server and the user's programs, in that order. */
#include <stdio.h>
#include <stdlib.h>

#include "cli/doctor/findings.h"
#include "cli/options/commands.h"
#include "cli/options/options.h"
#include "cli/options/settings.h"
#include "cli/run/run.h"
#include "cli/via/via.h"
#include "job/environment.h"
#include "job/servers.h"
#include "job/shim_folder.h"
#include "memwatch/demand_paging.h"
#include "memwatch/hooks.h"
#include "memwatch/mappings.h"
#include "mirror/pages.h"

static void examine_servers(const char *shim, int *cuda_version)
{
    ob_error error;
    ob_servers servers;
    if (ob_servers_read(ob_flags.server, &servers, &error) != OB_OK) {
        ob_finding(OB_GRADE_FAILED, "server", "%s", ob_error_with_origin(&error).message);
        return;
    }
    bool has_keys = ob_servers_load_keys(ob_flags.key_file, &servers, &error) == OB_OK;
    for (size_t i = 0; i < servers.count; i++) {
        ob_findings_concern(&servers.addresses[i]);
        ob_examine_server(&servers.addresses[i], &servers.keys[i], has_keys ? NULL : &error, shim, cuda_version);
        ob_findings_concern(NULL);
    }
}

/* Any CUDA program of this user's gets the same answers from the kernel. */
static void examine_paging(void)
{
    static const char slow[] = "each MiB of managed or mapped memory adds about 0.2 ms to every wait for the GPU";
    ob_paging paging;
    if (ob_page_size() != OB_PAGE_BYTES || !ob_paging_open(&paging)) {
        ob_finding(OB_GRADE_NOTE, "paging", "%s, because %s", slow,
                   ob_page_size() != OB_PAGE_BYTES
                       ? "this kernel's pages are not 4 KiB"
                       : "userfaultfd is refused here; in a container, allow it in the seccomp profile");
        return;
    }
    ob_paging_close(&paging);
    if (!paging.holds_system_calls && !OB_HAS_HOOKS)
        ob_finding(OB_GRADE_NOTE, "paging", "%s; set the sysctl vm.unprivileged_userfaultfd to 1", slow);
    else if (!paging.sees_pins)
        ob_finding(OB_GRADE_NOTE, "paging",
                   "each MiB of mapped memory that the program has touched adds about 0.2 ms to every wait for the "
                   "GPU; Linux 6.8 cures that");
    else
        ob_finding(OB_GRADE_OK, "paging",
                   "large managed and mapped memory crosses the link only when the program touches it");
}

static bool start_server(ob_via *via)
{
    ob_error error;
    if (ob_via_start(via, &error) != OB_OK) {
        ob_finding(OB_GRADE_FAILED, "via", "%s", ob_error_with_origin(&error).message);
        return false;
    }
    if (via->is_started)
        ob_finding(via->is_tunnelled ? OB_GRADE_NOTE : OB_GRADE_OK, "via", "%s started a server, which is reached %s",
                   ob_flags.via, via->is_tunnelled ? "through the tunnel; a direct connection is faster" : "directly");
    return true;
}

int ob_command_doctor(char **arguments)
{
    ob_options_parse(
        &(ob_usage){"doctor", NULL, "Checks what `outboard run` needs, and says what to expect and to fix."},
        arguments);
    ob_error error;
    if (ob_settings_export("doctor", &error) != OB_OK)
        return ob_exit_status_for(&error);

    ob_findings_begin(ob_flags.json != NULL);
    char prefix[PATH_MAX], path[PATH_MAX + sizeof OB_SHIM_FOLDER "/libcuda.so.1"];
    const char *shim = NULL;
    if (ob_find_installation(prefix, &error) == OB_OK) {
        snprintf(path, sizeof path, "%s" OB_SHIM_FOLDER "/libcuda.so.1", prefix);
        shim = path;
        ob_finding(OB_GRADE_OK, "client", "Outboard %s in %s", OB_VERSION_STRING, prefix);
    } else {
        ob_finding(OB_GRADE_FAILED, "client", "%s", error.message);
    }
    int cuda_version = 0;
    ob_via via = {0};
    if (start_server(&via))
        examine_servers(shim, &cuda_version);
    ob_via_stop(&via);
    examine_paging();
    ob_examine_programs(ob_flags.python, shim, cuda_version);
    return ob_findings_end();
}
