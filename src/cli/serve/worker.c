/* `outboard worker ROLE DRIVER`, which is how the supervisor starts each of its children. */
#include "server/worker/worker.h"

#include <string.h>
#include <sys/prctl.h>

#include "base/log.h"
#include "cli/options/commands.h"
#include "cli/options/options.h"
#include "server/core/gauge.h"
#include "server/core/outbox.h"
#include "server/nvml/worker.h"
#include "supervisor/child/child.h"
#include "supervisor/process/spawn.h"

static void tell_eviction(const char *why)
{
    ob_outbox_send((ob_notice){.type = OB_NOTICE_FATAL, .size = strlen(why)}, why);
}

static _Noreturn void serve_cuda(const char *driver_path)
{
    ob_link *link = ob_child_open_link();
    ob_outbox_start(link);
    ob_child_on_eviction(tell_eviction);
    ob_gauge_locate(driver_path);
    ob_worker_serve_cuda(link, driver_path);
}

int ob_command_worker(char **arguments)
{
    const char *role = arguments[0], *driver_path = role != NULL ? arguments[1] : NULL;
    if (driver_path != NULL) {
        bool is_spare = strcmp(role, OB_ROLE_SPARE) == 0;
        prctl(PR_SET_NAME, is_spare ? "outboard-spare" : "outboard-worker"); /* it was executed as "exe" */
        if (is_spare)
            ob_child_warm_up(driver_path);
        if (is_spare || strcmp(role, OB_ROLE_CUDA) == 0)
            serve_cuda(driver_path);
        if (strcmp(role, OB_ROLE_STORE) == 0)
            ob_child_serve_store();
        if (strcmp(role, OB_ROLE_GAUGE) == 0)
            ob_gauge_serve(driver_path);
        if (strcmp(role, OB_ROLE_STATUS) == 0)
            ob_child_serve_status();
        if (strcmp(role, OB_ROLE_NVML) == 0)
            ob_worker_serve_nvml(ob_child_open_link(), driver_path);
        if (strcmp(role, OB_ROLE_SMI) == 0)
            ob_child_serve_smi(ob_child_open_link());
        if (strcmp(role, OB_ROLE_PROBE) == 0)
            ob_child_probe(driver_path);
    }
    ob_log("only `outboard serve` starts workers; see `outboard --help`");
    return OB_EXIT_USAGE;
}
