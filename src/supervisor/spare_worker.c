/* The spare worker, `outboard-spare`: it is started ahead of time and loads the driver, so that the next CUDA session
 * need not wait for that. */
#include <signal.h>
#include <sys/socket.h>
#include <unistd.h>

#include "supervisor/process/spawn.h"
#include "supervisor/state.h"

void ob_spare_worker_start(ob_supervisor *supervisor)
{
    if (supervisor->spare.worker > 0 || !supervisor->spare.is_wanted || !supervisor->gpu_check.passed ||
        supervisor->is_draining)
        return;
    supervisor->spare.is_wanted = false; /* until a session comes, so that one that dies is not started over and over */
    supervisor->spare.worker = ob_spawn(OB_ROLE_SPARE, supervisor->driver_path, &supervisor->spare.channel);
}

void ob_spare_worker_forget(ob_supervisor *supervisor)
{
    if (supervisor->spare.worker > 0)
        close(supervisor->spare.channel);
    supervisor->spare.worker = 0;
}

void ob_spare_worker_stop(ob_supervisor *supervisor)
{
    if (supervisor->spare.worker <= 0)
        return;
    kill(supervisor->spare.worker, SIGKILL);
    shutdown(supervisor->spare.channel, SHUT_RDWR); /* so that no session is given to it as it dies */
}

bool ob_spare_worker_take(ob_supervisor *supervisor, const ob_worker_config *config, ob_worker_config_files files,
                          pid_t *worker, int *channel)
{
    supervisor->spare.is_wanted = true;
    if (supervisor->spare.worker <= 0 || !ob_worker_config_send(supervisor->spare.channel, config, files)) {
        ob_spare_worker_stop(supervisor); /* it may have half a configuration */
        return false;
    }
    *worker = supervisor->spare.worker;
    *channel = supervisor->spare.channel;
    supervisor->spare.worker = 0;
    return true;
}
