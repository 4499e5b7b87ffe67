#include "cli/via/background.h"

#include <errno.h>
#include <fcntl.h>
#include <signal.h>
#include <sys/prctl.h>
#include <unistd.h>

#include "base/clock.h"
#include "base/fd.h"
#include "link/greeting.h"

void ob_background_enter(int control)
{
    prctl(PR_SET_NAME, "outboard-via");
    static const int ignored[] = {SIGPIPE, SIGHUP, SIGTTOU};
    for (size_t i = 0; i < OB_COUNT(ignored); i++)
        signal(ignored[i], SIG_IGN);
    signal(SIGCHLD, SIG_DFL);
    dup2(control, OB_CONTROL_FD);
    fcntl(OB_CONTROL_FD, F_SETFD, FD_CLOEXEC);
    ob_fd_close_from(OB_CONTROL_FD + 1);
    int nothing = ob_fd_above_stdio(open("/dev/null", O_RDWR | O_CLOEXEC));
    for (int fd = 0; fd <= STDERR_FILENO; fd++) {
        if (fd != STDERR_FILENO || fcntl(fd, F_GETFD) < 0)
            dup2(nothing, fd);
    }
}

bool ob_followed_lives(ob_followed *followed)
{
    if (followed->owner != 0 &&
        (followed->owner_fd >= 0 ? poll(&(struct pollfd){followed->owner_fd, POLLIN, 0}, 1, 0) <= 0
                                 : kill(followed->owner, 0) == 0 || errno != ESRCH))
        return true;
    followed->owner = 0;
    dup2(STDOUT_FILENO, STDERR_FILENO); /* whoever reads the command's output must see its end */
    int monitor = ob_job_socket_connect(followed->job.text);
    if (monitor >= 0)
        close(monitor);
    return monitor >= 0;
}

void ob_turn_away(int socket)
{
    ob_greeting theirs, ours;
    ob_verdict verdict = {.outcome = OB_OUTCOME_NO_SESSION};
    int64_t deadline = ob_now() + OB_SECOND;
    if (ob_greeting_make(0, &ours) && ob_fd_receive(socket, &theirs, sizeof theirs, deadline) == OB_OK) {
        ob_fd_send(socket, &ours, sizeof ours, deadline);
        ob_fd_send(socket, &verdict, sizeof verdict, deadline);
        while (ob_fd_receive(socket, &theirs, sizeof theirs, deadline) == OB_OK) {
        }
    }
    close(socket);
}
