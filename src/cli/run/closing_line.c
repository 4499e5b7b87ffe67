#include "cli/run/closing_line.h"

#include <stdio.h>
#include <sys/stat.h>
#include <unistd.h>

#include "base/clock.h"
#include "base/fd.h"
#include "base/log.h"
#include "cli/options/flags.h"
#include "job/job_socket.h"

#define READER_PATIENCE (200 * OB_MILLISECOND)

enum { LEAST_SHARE = 3 };

static struct {
    bool is_open;
    pid_t owner;
    int64_t started, missing_since;
    struct stat stream;
    char remark[OB_JOB_MAX_REMARK];
} line;

static void let_go(void)
{
    dup2(STDOUT_FILENO, STDERR_FILENO); /* which is /dev/null */
    line.is_open = false;
}

void ob_closing_line_start(pid_t owner)
{
    line.owner = owner;
    line.started = ob_now();
    line.is_open = true;
    if (fstat(STDERR_FILENO, &line.stream) != 0)
        let_go();
}

bool ob_closing_line_is_open(void)
{
    return line.is_open;
}

/* Not at once, since a process closes its files a little before it has ended. */
void ob_closing_line_follow_owner(void)
{
    char path[64];
    struct stat now;
    snprintf(path, sizeof path, "/proc/%d/fd/%d", line.owner, STDERR_FILENO);
    bool has_reader = S_ISFIFO(line.stream.st_mode) || S_ISSOCK(line.stream.st_mode);
    if (!line.is_open || !has_reader || (stat(path, &now) == 0 && now.st_ino == line.stream.st_ino))
        line.missing_since = 0;
    else if (line.missing_since == 0)
        line.missing_since = ob_now();
    else if (ob_now() - line.missing_since >= OB_SECOND)
        let_go();
}

void ob_closing_line_note_remark(const char *text)
{
    snprintf(line.remark, sizeof line.remark, "%s", text);
}

/* Processes that ran side by side lost the same seconds, so each second of theirs counts for less. */
static void tell_of_loss(const ob_job_times *times)
{
    uint64_t elapsed = (uint64_t)(ob_now() - line.started);
    double seconds = (double)elapsed / OB_SECOND, scale = seconds / (double)ob_report_whole_time(times, elapsed);
    double network = (double)times->nanoseconds[OB_CAUSE_NETWORK] * scale;
    double transfers = (double)times->nanoseconds[OB_CAUSE_TRANSFERS] * scale;
    if (network + transfers > (double)OB_JOB_NOTABLE_LOSS / OB_SECOND && network + transfers > seconds / LEAST_SHARE)
        ob_log("this job lost %.0f of its %.0f s to the link, mostly in %s; `outboard run --stats` names the lines "
               "that wait",
               network + transfers, seconds, network > transfers ? "round trips" : "transfers");
}

void ob_closing_line_end(const ob_job_times *times)
{
    if (!line.is_open)
        return;
    if (ob_fd_poll(&(struct pollfd){.fd = STDERR_FILENO, .events = POLLOUT}, 1, ob_now() + READER_PATIENCE) > 0) {
        if (times->sessions == 0 && line.remark[0] != '\0')
            ob_log("%s", line.remark);
        else if (ob_flags.stats == NULL)
            tell_of_loss(times);
    }
    let_go();
}
