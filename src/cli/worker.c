#include "server/worker.h"

#include <string.h>
#include <sys/prctl.h>

#include "base/log.h"
#include "cli/commands.h"
#include "cli/options.h"
#include "server/supervisor/child.h"
#include "server/supervisor/spawn.h"

int ob_command_worker(char **arguments)
{
    const char *role = arguments[0], *driver_path = role != NULL ? arguments[1] : NULL;
    if (driver_path != NULL) {
        prctl(PR_SET_NAME, "outboard-worker"); /* it was executed as "exe" */
        if (strcmp(role, OB_ROLE_CUDA) == 0)
            ob_worker_serve_cuda(ob_child_open_link(), driver_path);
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
