#include "cli/run/summary.h"

#include <errno.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/stat.h>

#include "base/clock.h"
#include "cli/run/monitor.h"
#include "cli/run/report.h"
#include "cli/system/output_file.h"
#include "job/environment.h"
#include "job/trace_spool.h"

ob_status ob_summary_check(const ob_key *key, ob_error *error)
{
    if (ob_flags.report != NULL && ob_flags.trace != NULL && strcmp(ob_flags.report, ob_flags.trace) == 0)
        return ob_error_set(error, OB_INVALID, "--report and --trace name one file; give each its own");
    ob_status status = ob_flags.report != NULL ? ob_output_file_check(ob_flags.report, key, error) : OB_OK;
    return status == OB_OK && ob_flags.trace != NULL ? ob_output_file_check(ob_flags.trace, key, error) : status;
}

ob_status ob_summary_start(ob_summary *summary, ob_error *error)
{
    summary->started = ob_now();
    bool wants_places = ob_flags.stats != NULL || ob_flags.report != NULL;
    if ((wants_places ? setenv(OB_ENV_PLACES, "1", 1) : unsetenv(OB_ENV_PLACES)) != 0)
        return ob_error_no_memory(error);
    return ob_flags.trace != NULL ? ob_trace_spool_create(&summary->spool, error) : OB_OK;
}

/* A daemon may still be adding lines, and a full disk may have cut one short. */
static bool print_trace(FILE *to, void *argument)
{
    FILE *spool = argument;
    struct stat file;
    if (fstat(fileno(spool), &file) != 0 || fseek(spool, 0, SEEK_SET) != 0)
        return false;
    fputs("{\"displayTimeUnit\":\"ms\",\"traceEvents\":[", to);
    char line[1024];
    const char *separator = "\n";
    for (off_t left = file.st_size; left > 0 && fgets(line, sizeof line, spool) != NULL;) {
        size_t size = strlen(line);
        left -= (off_t)size;
        if (size < 3 || strcmp(line + size - 3, "}}\n") != 0 || strstr(line + 1, "{\"pid\"") != NULL)
            continue;
        fprintf(to, "%s%.*s", separator, (int)size - 1, line);
        separator = ",\n";
    }
    fputs("\n]}\n", to);
    return !ferror(spool);
}

static ob_status write_trace(const ob_summary *summary, ob_error *error)
{
    FILE *spool = fdopen(summary->spool, "r");
    if (spool == NULL)
        return ob_error_set(error, OB_NO_MEMORY, "no memory for the trace; raise this process's limit");
    ob_status status = ob_output_file_print(ob_flags.trace, print_trace, spool, error);
    fclose(spool);
    return status;
}

ob_status ob_summary_give(const ob_summary *summary, const ob_job_name *job, ob_error *error)
{
    static ob_job_counters total;
    int64_t elapsed = ob_now() - summary->started;
    bool has_total = ob_monitor_total(job, &total);
    ob_status status = ob_flags.trace != NULL ? write_trace(summary, error) : OB_OK;
    if (!has_total && (ob_flags.report != NULL || ob_flags.stats != NULL))
        return ob_error_set(error, OB_SYSTEM,
                            "no report: the job's outboard-watch process was killed; leave it running");
    if (ob_flags.stats != NULL)
        ob_report_print_stats(&total, elapsed);
    return ob_flags.report != NULL && ob_report_write(&total, ob_flags.report, error) != OB_OK ? error->status : status;
}
