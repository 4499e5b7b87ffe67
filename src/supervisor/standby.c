/* The standby worker, `outboard-spare`: it is started ahead of time and loads the driver, so that the next CUDA session
 * need not wait for that. */
#include <signal.h>
#include <sys/socket.h>
#include <unistd.h>

#include "supervisor/process/spawn.h"
#include "supervisor/state.h"

void ob_standby_start(ob_supervisor *supervisor)
{
    if (supervisor->standby.worker > 0 || !supervisor->standby.is_wanted || !supervisor->gpu_check.passed ||
        supervisor->is_draining)
        return;
    supervisor->standby.is_wanted =
        false; /* until a session comes, so that one that dies is not started over and over */
    supervisor->standby.worker = ob_spawn(OB_ROLE_STANDBY, supervisor->driver_path, &supervisor->standby.channel);
}

void ob_standby_forget(ob_supervisor *supervisor)
{
    if (supervisor->standby.worker > 0)
        close(supervisor->standby.channel);
    supervisor->standby.worker = 0;
}

void ob_standby_stop(ob_supervisor *supervisor)
{
    if (supervisor->standby.worker <= 0)
        return;
    kill(supervisor->standby.worker, SIGKILL);
    shutdown(supervisor->standby.channel, SHUT_RDWR); /* so that no session is given to it as it dies */
}

bool ob_standby_take(ob_supervisor *supervisor, const ob_worker_config *config, ob_worker_config_files files,
                     pid_t *worker, int *channel)
{
    supervisor->standby.is_wanted = true;
    if (supervisor->standby.worker <= 0 || !ob_worker_config_send(supervisor->standby.channel, config, files)) {
        ob_standby_stop(supervisor); /* it may have half a configuration */
        return false;
    }
    *worker = supervisor->standby.worker;
    *channel = supervisor->standby.channel;
    supervisor->standby.worker = 0;
    return true;
}
