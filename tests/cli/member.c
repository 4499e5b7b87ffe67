/* Joins a job as the shims do, then carries out each argument:
 *
 *     NAME:COUNT  counts round trips for a function        fork  leaves a child that holds every descriptor
 *     hold        prints its pid, waits for stdin to end   exec  becomes a shell that waits
 *     die         kills itself
 */
#include <signal.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#include "base/clock.h"
#include "base/log.h"
#include "job/job.h"

static void count(ob_job_counters *counters, size_t slot, const char *step)
{
    const char *colon = strrchr(step, ':');
    uint64_t round_trips = strtoull(colon + 1, NULL, 10);
    snprintf(counters->functions[slot].name, OB_JOB_MAX_NAME, "%.*s", (int)(colon - step), step);
    counters->functions[slot].round_trips += round_trips;
    counters->round_trips += round_trips;
    counters->calls += 10 * round_trips;
    counters->bytes_sent += 100 * round_trips;
    counters->bytes_received += 1000 * round_trips;
    counters->wait_nanoseconds += OB_MILLISECOND * round_trips;
}

static void wait_for_end_of_input(void)
{
    while (getchar() != EOF) {
    }
}

int main(int step_count, char **steps)
{
    ob_job_connection connection;
    ob_error error;
    if (ob_job_join(OB_SERVICE_CUDA, &connection, &error) != OB_OK) {
        ob_log("%s", error.message);
        return EXIT_FAILURE;
    }
    for (int i = 1; i < step_count; i++) {
        if (strchr(steps[i], ':') != NULL) {
            count(connection.counters, (size_t)i, steps[i]);
        } else if (strcmp(steps[i], "hold") == 0) {
            dprintf(STDOUT_FILENO, "%d\n", getpid());
            wait_for_end_of_input();
        } else if (strcmp(steps[i], "fork") == 0 && fork() == 0) {
            wait_for_end_of_input();
            _exit(EXIT_SUCCESS);
        } else if (strcmp(steps[i], "exec") == 0) {
            execlp("sh", "sh", "-c", "echo executed; cat", NULL);
        } else if (strcmp(steps[i], "die") == 0) {
            raise(SIGKILL);
        }
    }
    ob_link_close(connection.link);
    return EXIT_SUCCESS;
}
