#include "cli/run/launch.h"

#include <errno.h>
#include <signal.h>
#include <stdlib.h>
#include <string.h>
#include <sys/prctl.h>
#include <sys/socket.h>
#include <sys/wait.h>
#include <unistd.h>

#include "base/clock.h"
#include "base/fd.h"
#include "base/log.h"
#include "supervisor/process/spawn.h"

enum { EXIT_CANNOT_RUN = 126, EXIT_NOT_FOUND = 127, EXIT_SIGNAL_BASE = 128 };

#define WITNESS_PATIENCE OB_SECOND

/* A signal for the whole process group (Ctrl-C, `kill %1`, `timeout`) has reached the command already, and one for this
 * process alone has not, but they look alike. The witness tells them apart: it is a bystander in the group that blocks
 * every signal and, when asked, says whether one is pending. Linux signals a group's newest members first, so by the
 * time we have a group's signal, so has the witness. */
typedef struct witness {
    pid_t pid;
    int socket;
} witness;

void ob_launch_in_place(char **command)
{
    execvp(command[0], command);
    int cause = errno;
    ob_log("cannot run %.300s (%s); check its name and permissions", command[0], strerror(cause));
    _exit(cause == ENOENT ? EXIT_NOT_FOUND : EXIT_CANNOT_RUN);
}

static sigset_t only(int number)
{
    sigset_t set;
    sigemptyset(&set);
    sigaddset(&set, number);
    return set;
}

static _Noreturn void be_witness(int socket)
{
    prctl(PR_SET_NAME, "ob-witness"); /* so that `pkill outboard` does not look like a signal to the group */
    dup2(socket, STDIN_FILENO);
    ob_fd_close_from(STDIN_FILENO + 1);
    int number;
    while (ob_fd_receive(STDIN_FILENO, &number, sizeof number, OB_NO_DEADLINE) == OB_OK) {
        sigset_t asked = only(number);
        bool seen = sigtimedwait(&asked, NULL, &(struct timespec){0}) == number;
        ob_fd_send(STDIN_FILENO, &seen, sizeof seen, OB_NO_DEADLINE);
    }
    _exit(EXIT_SUCCESS);
}

static bool start_witness(witness *started)
{
    int ends[2];
    if (socketpair(AF_UNIX, SOCK_STREAM | SOCK_CLOEXEC, 0, ends) != 0)
        return false;
    *started = (witness){.socket = ob_fd_above_stdio(ends[0]), .pid = fork()};
    if (started->pid == 0)
        be_witness(ends[1]);
    close(ends[1]);
    return started->pid > 0;
}

static bool went_to_the_group(const witness *bystander, int number)
{
    bool seen = false;
    int64_t deadline = ob_now() + WITNESS_PATIENCE;
    return ob_fd_send(bystander->socket, &number, sizeof number, deadline) == OB_OK &&
           ob_fd_receive(bystander->socket, &seen, sizeof seen, deadline) == OB_OK && seen;
}

/* A second one that came before the witness was asked has merged with the first there, but not here. */
static void forget_repeats(const witness *bystander, int number)
{
    sigset_t repeated = only(number);
    while (number < SIGRTMIN && sigtimedwait(&repeated, NULL, &(struct timespec){0}) == number)
        went_to_the_group(bystander, number);
}

/* A stop cancels a pending continue and the reverse, in the witness as anywhere. */
static bool is_superseded(int number)
{
    static const int stops[] = {SIGTSTP, SIGTTIN, SIGTTOU};
    sigset_t pending;
    sigpending(&pending);
    for (size_t i = 0; i < OB_COUNT(stops); i++) {
        if ((number == SIGCONT && sigismember(&pending, stops[i])) ||
            (number == stops[i] && sigismember(&pending, SIGCONT)))
            return true;
    }
    return false;
}

/* Lets `number` do to this process what it does by default. */
static void suffer(int number)
{
    sigset_t set = only(number);
    signal(number, SIG_DFL);
    kill(getpid(), number);
    sigprocmask(SIG_UNBLOCK, &set, NULL);
    sigprocmask(SIG_BLOCK, &set, NULL);
}

/* Reaps every child, for a container's first process inherits orphans. True once the command has ended. */
static bool has_ended(pid_t command, int *wait_status)
{
    int status;
    for (pid_t child; (child = waitpid(-1, &status, WNOHANG | WUNTRACED)) > 0;) {
        if (child != command)
            continue;
        if (!WIFSTOPPED(status)) {
            *wait_status = status;
            return true;
        }
        /* The shell is waiting to see us stop. SIGSTOP is left alone: whoever sent it to the command alone will
         * continue the command alone. */
        if (WSTOPSIG(status) != SIGSTOP)
            suffer(WSTOPSIG(status));
    }
    return false;
}

static void relay_signals(pid_t command, const witness *bystander, int *wait_status)
{
    sigset_t all;
    sigfillset(&all);
    for (;;) {
        int number = sigwaitinfo(&all, NULL);
        if (number == SIGCHLD) {
            if (has_ended(command, wait_status))
                return;
        } else if (number > 0) {
            bool delivered = went_to_the_group(bystander, number) && getpgid(command) == getpgrp();
            if (delivered)
                forget_repeats(bystander, number);
            else if (!is_superseded(number))
                kill(command, number);
        }
    }
}

ob_status ob_launch_and_wait(char **command, int *wait_status, ob_error *error)
{
    sigset_t all, inherited_mask;
    sigfillset(&all);
    sigprocmask(SIG_SETMASK, &all, &inherited_mask);
    sighandler_t inherited_handler = signal(SIGCHLD, SIG_DFL); /* if ignored, it would cost us the exit status */

    witness bystander;
    pid_t parent = getpid();
    pid_t child = start_witness(&bystander) ? fork() : -1;
    if (child < 0)
        return ob_error_set(error, OB_SYSTEM, "cannot start a process (%s); raise the limit", strerror(errno));
    if (child == 0) {
        if (!ob_die_with_parent(parent)) /* SIGKILL cannot be relayed */
            _exit(EXIT_FAILURE);
        signal(SIGCHLD, inherited_handler);
        sigprocmask(SIG_SETMASK, &inherited_mask, NULL);
        ob_launch_in_place(command);
    }
    relay_signals(child, &bystander, wait_status);
    close(bystander.socket);
    return OB_OK;
}

int ob_launch_end_alike(int wait_status)
{
    if (WIFEXITED(wait_status))
        return WEXITSTATUS(wait_status);
    prctl(PR_SET_DUMPABLE, 0); /* the core worth having is the command's */
    suffer(WTERMSIG(wait_status));
    return EXIT_SIGNAL_BASE + WTERMSIG(wait_status);
}
