#include "supervisor/process/spawn.h"

#include <errno.h>
#include <fcntl.h>
#include <signal.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/personality.h>
#include <sys/prctl.h>
#include <sys/resource.h>
#include <sys/socket.h>
#include <unistd.h>

#include "base/fd.h"
#include "base/log.h"
#include "supervisor/process/own_shims.h"

enum { USUAL_STACK_LIMIT = 8 << 20 };

/* The kernel kills the process with the highest score: its thousandths of the memory, plus this adjustment. */
#define OOM_ADJUSTMENT "/proc/self/oom_score_adj"
enum { HIGHEST_ADJUSTMENT = 1000, ADJUSTMENT_MARGIN = 100 };

static long workers_adjustment = HIGHEST_ADJUSTMENT;

/* No higher than it takes, so that some other program that eats the machine's memory still goes before the workers. */
void ob_spawn_rank_above(double store_share)
{
    char own[16] = "";
    if (ob_fd_read_file(OOM_ADJUSTMENT, own, sizeof own - 1) < 0)
        return;
    double wanted = (double)strtol(own, NULL, 10) + store_share * HIGHEST_ADJUSTMENT + ADJUSTMENT_MARGIN;
    workers_adjustment = wanted < HIGHEST_ADJUSTMENT ? (long)wanted : HIGHEST_ADJUSTMENT;
}

/* Raising it takes no privilege. */
static void offer_to_die_first(void)
{
    int fd = open(OOM_ADJUSTMENT, O_WRONLY | O_CLOEXEC);
    if (fd >= 0) {
        dprintf(fd, "%ld", workers_adjustment);
        close(fd);
    }
}

bool ob_die_with_parent(pid_t parent)
{
    prctl(PR_SET_PDEATHSIG, SIGKILL);
    return getppid() == parent;
}

/* The driver's addresses follow the process's mmap layout, which these two settings move. */
static void use_usual_layout(void)
{
    struct rlimit stack;
    if (getrlimit(RLIMIT_STACK, &stack) == 0) {
        stack.rlim_cur = ob_min(USUAL_STACK_LIMIT, stack.rlim_max);
        setrlimit(RLIMIT_STACK, &stack);
    }
    int persona = personality(0xffffffff);
    if (persona != -1 && (persona & ADDR_COMPAT_LAYOUT) != 0)
        personality((unsigned)persona & ~(unsigned)ADDR_COMPAT_LAYOUT);
}

static void reset_signals(void)
{
    for (int number = 1; number < NSIG; number++)
        signal(number, SIG_DFL);
    sigset_t none;
    sigemptyset(&none);
    sigprocmask(SIG_SETMASK, &none, NULL);
}

static bool place_descriptors(int channel)
{
    /* By way of a higher number: `dup2` onto itself would leave it close-on-exec. */
    int nothing = open("/dev/null", O_RDONLY);
    channel = fcntl(channel, F_DUPFD, OB_CHILD_CHANNEL_FD + 1);
    if (nothing < 0 || channel < 0 || dup2(nothing, STDIN_FILENO) < 0 || dup2(channel, OB_CHILD_CHANNEL_FD) < 0)
        return false;
    ob_fd_close_from(OB_CHILD_CHANNEL_FD + 1);
    return true;
}

/* The supervisor has one thread, so its child may allocate. */
static _Noreturn void become_child(const char *role, const char *driver_path, int channel)
{
    setsid(); /* Ctrl-C at the server's terminal is for the supervisor alone */
    reset_signals();
    use_usual_layout();
    if (strcmp(role, OB_ROLE_STORE) != 0)
        offer_to_die_first();
    /* The probe takes no input from a client. After a reboot its driver runs the set-uid nvidia-modprobe, which loads
     * the kernel modules and makes the device files that workers then find. */
    if (strcmp(role, OB_ROLE_PROBE) != 0)
        prctl(PR_SET_NO_NEW_PRIVS, 1, 0, 0, 0);
    char *const arguments[] = {"outboard", "worker", (char *)role, (char *)driver_path, NULL};
    /* Through /proc, a server whose file has been replaced still starts workers of its own version. */
    if (place_descriptors(channel) && ob_own_shims_leave_environment())
        execv("/proc/self/exe", arguments);
    ob_log("cannot start a worker (%s); check the server's limits, and that /proc is mounted", strerror(errno));
    _exit(EXIT_FAILURE);
}

pid_t ob_fork(void)
{
    /* Blocked until the child has dropped our handlers, which would report its signals to our loop. */
    sigset_t all, previous;
    sigfillset(&all);
    sigprocmask(SIG_SETMASK, &all, &previous);
    pid_t parent = getpid();
    pid_t child = fork();
    if (child == 0 && !ob_die_with_parent(parent))
        _exit(EXIT_FAILURE);
    if (child != 0)
        sigprocmask(SIG_SETMASK, &previous, NULL);
    return child;
}

pid_t ob_spawn(const char *role, const char *driver_path, int *channel)
{
    int ends[2];
    if (socketpair(AF_UNIX, SOCK_STREAM | SOCK_CLOEXEC, 0, ends) != 0)
        return -1;
    pid_t child = ob_fork();
    if (child == 0)
        become_child(role, driver_path, ends[1]);
    int cause = errno;
    close(ends[1]);
    if (child < 0)
        close(ends[0]);
    else
        *channel = ends[0];
    errno = cause;
    return child;
}
