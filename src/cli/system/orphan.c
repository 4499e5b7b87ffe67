#include "cli/system/orphan.h"

#include <errno.h>
#include <signal.h>
#include <sys/syscall.h>
#include <sys/wait.h>
#include <unistd.h>

int ob_fork_orphan(bool leaves_session)
{
    pid_t middle = fork();
    if (middle == 0) {
        if (leaves_session)
            setsid();
        else
            setpgid(0, 0);
        pid_t orphan = fork();
        if (orphan == 0)
            return 0;
        _exit(orphan < 0 ? errno : 0);
    }
    int status = 0;
    if (middle < 0)
        return -1;
    while (waitpid(middle, &status, 0) < 0 && errno == EINTR) {
    }
    /* If SIGCHLD came to us blocked, the command must not find this one pending. */
    sigset_t child_signal;
    sigemptyset(&child_signal);
    sigaddset(&child_signal, SIGCHLD);
    sigtimedwait(&child_signal, NULL, &(struct timespec){0});
    errno = WEXITSTATUS(status);
    return status == 0 ? 1 : -1;
}

int ob_process_open(pid_t pid)
{
    return (int)syscall(__NR_pidfd_open, pid, 0);
}
