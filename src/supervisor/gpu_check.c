/* Asks a short-lived child whether the driver loads and has a GPU. Only a success is remembered. */
#include <errno.h>
#include <signal.h>
#include <string.h>
#include <sys/socket.h>
#include <unistd.h>

#include "base/clock.h"
#include "base/log.h"
#include "supervisor/process/driver_files.h"
#include "supervisor/process/spawn.h"
#include "supervisor/state.h"

void ob_gpu_check_stop(ob_supervisor *supervisor)
{
    if (supervisor->gpu_check.probe > 0)
        kill(supervisor->gpu_check.probe, SIGKILL);
    supervisor->gpu_check.probe = 0;
    if (supervisor->gpu_check.answer != NULL) {
        int channel = event_get_fd(supervisor->gpu_check.answer);
        event_free(supervisor->gpu_check.answer);
        close(channel);
    }
    supervisor->gpu_check.answer = NULL;
}

static void finish(ob_supervisor *supervisor, const ob_error *result)
{
    ob_gpu_check_stop(supervisor);
    supervisor->gpu_check.finished_at = ob_now();
    supervisor->gpu_check.passed = result->status == OB_OK;
    if (supervisor->gpu_check.passed)
        ob_log("serving %s", result->message);
    else
        ob_log("warning: no GPU to serve yet: %s", result->message);
    ob_handshakes_answer_check(supervisor, supervisor->gpu_check.passed ? NULL : result->message);
    ob_spare_worker_start(supervisor);
}

static void read_answer(evutil_socket_t channel, short events, void *argument)
{
    ob_supervisor *supervisor = argument;
    ob_probe_answer answer = {0};
    if (events & EV_TIMEOUT)
        ob_error_set(&answer.result, OB_NO_GPU, "its driver did not start within %d seconds; check `nvidia-smi` there",
                     OB_DRIVER_START_SECONDS);
    else if (recv(channel, &answer, sizeof answer, MSG_DONTWAIT) != (ssize_t)sizeof answer)
        ob_error_set(&answer.result, OB_NO_GPU, "its driver crashed while starting; check `nvidia-smi` there");
    else
        supervisor->gpu_check.served = answer.gpus;
    finish(supervisor, &answer.result);
}

void ob_gpu_check_start(ob_supervisor *supervisor)
{
    if (supervisor->gpu_check.answer != NULL)
        return;
    ob_driver_files_extend_search(supervisor->driver_path);
    int channel;
    supervisor->gpu_check.probe = ob_spawn(OB_ROLE_PROBE, supervisor->driver_path, &channel);
    if (supervisor->gpu_check.probe > 0) {
        struct event *answer = event_new(supervisor->loop, channel, EV_READ, read_answer, supervisor);
        supervisor->gpu_check.answer = answer;
        if (answer == NULL)
            close(channel);
        else if (event_add(answer, &(struct timeval){.tv_sec = OB_DRIVER_START_SECONDS}) == 0)
            return;
    }
    ob_error result;
    ob_error_set(&result, OB_SYSTEM, "it could not start a process (%s); raise the server's limits", strerror(errno));
    finish(supervisor, &result);
}
