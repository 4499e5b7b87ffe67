#include "cli/run/monitor.h"

#include <errno.h>
#include <fcntl.h>
#include <pthread.h>
#include <signal.h>
#include <stdlib.h>
#include <string.h>
#include <sys/eventfd.h>
#include <sys/mman.h>
#include <sys/prctl.h>
#include <sys/queue.h>
#include <sys/resource.h>
#include <sys/stat.h>
#include <unistd.h>

#include "base/clock.h"
#include "base/fd.h"
#include "base/thread.h"
#include "cli/run/closing_line.h"
#include "cli/run/report.h"
#include "cli/system/orphan.h"
#include "job/environment.h"

enum { LISTENER_FD = STDERR_FILENO + 1, DESCENDANTS_FD };

#define TOTAL_PATIENCE (5 * OB_SECOND)
#define REFUSAL_PATIENCE (10 * OB_SECOND) /* the server has gone, unless it is a tunnel that refuses */
#define SHORTEST_END_PAUSE (500 * OB_MILLISECOND)
#define LONGEST_END_PAUSE (5 * OB_SECOND)
#define OWNER_CHECK_INTERVAL                                                                                           \
    OB_SECOND /* for its stderr, and before Linux 5.3, which has no descriptors for processes */

typedef struct process {
    LIST_ENTRY(process) entry;
    ob_pass pass;
    int counters_fd;
    _Atomic int64_t died_at; /* or zero */
    ob_job_counters *counters;
} process;

static struct {
    pthread_mutex_t lock; /* guards `processes` and `departed` */
    LIST_HEAD(, process) processes;
    ob_job_counters departed;
    int departure_fd;
} job = {.lock = PTHREAD_MUTEX_INITIALIZER};

static int64_t last_moment(const process *of)
{
    return of->died_at != 0 ? of->died_at : ob_now();
}

static void add_counters(ob_job_counters *total, const process *from)
{
    ob_report_add(total, from->counters, last_moment(from));
}

static void remove_process(process *gone)
{
    pthread_mutex_lock(&job.lock);
    add_counters(&job.departed, gone);
    LIST_REMOVE(gone, entry);
    pthread_mutex_unlock(&job.lock);
    munmap(gone->counters, sizeof *gone->counters);
    close(gone->counters_fd);
    free(gone);
    eventfd_write(job.departure_fd, 1);
}

/* A program is often interrupted just because its path is down, and its GPU should be free once the path is back. */
static void report_death(const ob_pass *pass)
{
    int64_t started = ob_now();
    bool nobody_listens;
    while (!ob_dial_end(pass, &nobody_listens) &&
           ob_now() - started < (nobody_listens ? REFUSAL_PATIENCE : OB_USUAL_GRACE))
        ob_fd_poll(NULL, 0,
                   ob_now() +
                       (int64_t)ob_min(SHORTEST_END_PAUSE + (size_t)(ob_now() - started) / 50, LONGEST_END_PAUSE));
}

static void *watch_process(void *argument)
{
    process *watched = argument;
    int result;
    do
        result = fcntl(watched->counters_fd, F_SETLKW, &(struct flock){.l_type = F_WRLCK});
    while (result != 0 && errno == EINTR);
    watched->died_at = ob_now();
    if (result == 0)
        report_death(&watched->pass);
    remove_process(watched);
    return NULL;
}

/* Takes over `counters_fd`. */
static void add_process(const ob_pass *pass, int counters_fd)
{
    struct stat file;
    process *added = malloc(sizeof *added);
    void *counters = MAP_FAILED;
    if (added != NULL && fstat(counters_fd, &file) == 0 && file.st_size == sizeof(ob_job_counters))
        counters = mmap(NULL, sizeof(ob_job_counters), PROT_READ, MAP_SHARED, counters_fd, 0);
    if (counters == MAP_FAILED) {
        free(added);
        close(counters_fd);
        return;
    }
    *added = (process){.pass = *pass, .counters_fd = counters_fd, .counters = counters};
    pthread_mutex_lock(&job.lock);
    LIST_INSERT_HEAD(&job.processes, added, entry);
    pthread_mutex_unlock(&job.lock);
    if (!ob_thread_start("ob-process", watch_process, added))
        remove_process(added);
}

static void send_total(int socket)
{
    static ob_job_counters total;
    memset(&total, 0, sizeof total);
    pthread_mutex_lock(&job.lock);
    ob_report_add(&total, &job.departed, 0);
    for (process *each = LIST_FIRST(&job.processes); each != NULL; each = LIST_NEXT(each, entry))
        add_counters(&total, each);
    pthread_mutex_unlock(&job.lock);
    ob_fd_send(socket, &total, sizeof total, ob_now() + TOTAL_PATIENCE);
}

static void close_with_line(void)
{
    ob_job_times times = {0};
    pthread_mutex_lock(&job.lock);
    ob_report_add_times(&times, &job.departed, 0);
    for (process *each = LIST_FIRST(&job.processes); each != NULL; each = LIST_NEXT(each, entry))
        ob_report_add_times(&times, each->counters, last_moment(each));
    pthread_mutex_unlock(&job.lock);
    ob_closing_line_end(&times);
}

/* In order of arrival, so a total covers every process that enrolled before it was asked for. */
static void answer_next_note(pid_t owner)
{
    int socket = ob_job_socket_accept(LISTENER_FD);
    if (socket < 0) {
        ob_fd_poll(NULL, 0, ob_now() + 10 * OB_MILLISECOND); /* out of descriptors, we would spin */
        return;
    }
    ob_job_note note;
    int attached;
    char remark[OB_JOB_MAX_REMARK];
    bool is_ending = ob_job_socket_receive_remark(socket, remark);
    if (is_ending) {
        ob_closing_line_note_remark(remark);
    } else if (ob_job_socket_receive(socket, &note, &attached)) {
        is_ending = note.kind == OB_JOB_ENDING;
        if (attached >= 0)
            add_process(&note.pass, attached);
        else if (note.kind == OB_JOB_TOTAL)
            send_total(socket);
    }
    if (is_ending && ob_job_socket_peer(socket) == owner)
        close_with_line();
    close(socket);
}

static bool has_processes(void)
{
    pthread_mutex_lock(&job.lock);
    bool any = !LIST_EMPTY(&job.processes);
    pthread_mutex_unlock(&job.lock);
    return any;
}

static void watch(pid_t owner, int descendants)
{
    job.departure_fd = eventfd(0, EFD_NONBLOCK);
    enum { NOTE, DEPARTURE, OWNER, DESCENDANT };
    struct pollfd fds[] = {[NOTE] = {.fd = LISTENER_FD, .events = POLLIN},
                           [DEPARTURE] = {.fd = job.departure_fd, .events = POLLIN},
                           [OWNER] = {.fd = ob_process_open(owner), .events = POLLIN},
                           [DESCENDANT] = {.fd = descendants, .events = POLLIN}};
    bool owner_lives = true;
    do {
        bool checks_owner = fds[OWNER].fd < 0 || ob_closing_line_is_open();
        ob_fd_poll(fds, OB_COUNT(fds), checks_owner ? ob_now() + OWNER_CHECK_INTERVAL : OB_NO_DEADLINE);
        eventfd_read(job.departure_fd, &(eventfd_t){0});
        if (owner_lives && (fds[OWNER].revents != 0 || (kill(owner, 0) != 0 && errno == ESRCH))) {
            owner_lives = false;
            close_with_line();
            close(descendants); /* its name is free for the next process with that id */
            fds[OWNER].fd = fds[DESCENDANT].fd = -1;
        }
        ob_closing_line_follow_owner();
        if (owner_lives && fds[DESCENDANT].revents != 0)
            ob_job_socket_give_settings(descendants, owner);
        if (fds[NOTE].revents != 0)
            answer_next_note(owner);
    } while (owner_lives || has_processes() || poll(&fds[NOTE], 1, 0) > 0);
}

/* Holds nothing of the job's but stderr, and that only until the command ends: whoever reads the job's output must see
 * the end then. */
static void detach(pid_t owner, int listener, int descendants)
{
    prctl(PR_SET_NAME, "outboard-watch");
    signal(SIGPIPE, SIG_IGN);
    int moved = fcntl(descendants, F_DUPFD, DESCENDANTS_FD + 1); /* it may have either number */
    dup2(listener, LISTENER_FD);
    dup2(moved, DESCENDANTS_FD);
    ob_fd_close_from(moved >= 0 ? DESCENDANTS_FD + 1 : DESCENDANTS_FD);
    int nothing = open("/dev/null", O_RDWR);
    dup2(nothing, STDIN_FILENO);
    dup2(nothing, STDOUT_FILENO);
    ob_closing_line_start(owner);
    if (chdir("/") != 0)
        return;
    struct rlimit files;
    if (getrlimit(RLIMIT_NOFILE, &files) == 0)
        setrlimit(RLIMIT_NOFILE, &(struct rlimit){files.rlim_max, files.rlim_max});
}

static bool fork_monitor(int listener)
{
    pid_t owner = getpid();
    int descendants = ob_job_socket_listen_for_descendants();
    int forked = ob_fork_orphan(true);
    if (forked == 0) {
        detach(owner, listener, descendants);
        watch(owner, descendants >= 0 ? DESCENDANTS_FD : -1);
        _exit(EXIT_SUCCESS);
    }
    if (descendants >= 0)
        close(descendants);
    return forked > 0;
}

ob_status ob_monitor_start(ob_job_name *name, ob_error *error)
{
    int listener = ob_job_socket_listen(name);
    bool started = listener >= 0 && setenv(OB_ENV_JOB, name->text, 1) == 0 && fork_monitor(listener);
    if (!started)
        ob_error_set(error, OB_SYSTEM, "cannot start the job's monitor (%s); raise the process and descriptor limits",
                     strerror(errno));
    if (listener >= 0)
        close(listener);
    return started ? OB_OK : OB_SYSTEM;
}

bool ob_monitor_total(const ob_job_name *name, ob_job_counters *total)
{
    int socket = ob_job_socket_connect(name->text);
    if (socket < 0)
        return false;
    bool received = ob_job_socket_send(socket, &(ob_job_note){.kind = OB_JOB_TOTAL}, -1) &&
                    ob_fd_receive(socket, total, sizeof *total, ob_now() + TOTAL_PATIENCE) == OB_OK;
    close(socket);
    return received;
}
