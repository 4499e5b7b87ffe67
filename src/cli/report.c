#include "cli/report.h"

#include <inttypes.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "base/clock.h"
#include "cli/output_file.h"

static void add_function(ob_job_counters *total, const char *name, uint64_t round_trips)
{
    for (size_t i = 0; i < OB_JOB_MAX_FUNCTIONS; i++) {
        if (total->functions[i].round_trips == 0)
            memcpy(total->functions[i].name, name, OB_JOB_MAX_NAME);
        if (strcmp(total->functions[i].name, name) == 0) {
            total->functions[i].round_trips += round_trips;
            return;
        }
    }
}

void ob_report_add(ob_job_counters *total, const ob_job_counters *part)
{
    total->calls += part->calls;
    total->round_trips += part->round_trips;
    total->bytes_sent += part->bytes_sent;
    total->bytes_received += part->bytes_received;
    total->wait_nanoseconds += part->wait_nanoseconds;
    for (size_t i = 0; i < OB_JOB_MAX_FUNCTIONS; i++) {
        uint64_t round_trips = part->functions[i].round_trips;
        if (round_trips == 0)
            continue;
        char name[OB_JOB_MAX_NAME] = {0};
        memcpy(name, part->functions[i].name, sizeof name - 1);
        add_function(total, name, round_trips);
    }
}

/* The names lie in memory that the program could have overwritten. */
static void print_string(FILE *to, const char *text)
{
    fputc('"', to);
    for (const unsigned char *c = (const unsigned char *)text; *c != '\0'; c++)
        fprintf(to, *c < ' ' || *c > '~' || *c == '"' || *c == '\\' ? "\\u%04x" : "%c", *c);
    fputc('"', to);
}

static int most_round_trips_first(const void *a, const void *b, void *counters)
{
    const ob_job_counters *total = counters;
    size_t left = *(const size_t *)a, right = *(const size_t *)b;
    if (total->functions[left].round_trips != total->functions[right].round_trips)
        return total->functions[left].round_trips > total->functions[right].round_trips ? -1 : 1;
    return strcmp(total->functions[left].name, total->functions[right].name);
}

static void print_report(FILE *to, const ob_job_counters *total)
{
    fprintf(to,
            "{\n  \"calls\": %" PRIu64 ",\n  \"round_trips\": %" PRIu64 ",\n  \"bytes_sent\": %" PRIu64
            ",\n  \"bytes_received\": %" PRIu64 ",\n  \"wait_seconds\": %.6f,\n  \"round_trips_by_function\": {",
            total->calls, total->round_trips, total->bytes_sent, total->bytes_received,
            (double)total->wait_nanoseconds / OB_SECOND);
    size_t order[OB_JOB_MAX_FUNCTIONS], count = 0;
    for (; count < OB_JOB_MAX_FUNCTIONS && total->functions[count].round_trips > 0; count++)
        order[count] = count;
    qsort_r(order, count, sizeof order[0], most_round_trips_first, (void *)total);
    for (size_t i = 0; i < count; i++) {
        fputs(i == 0 ? "\n    " : ",\n    ", to);
        print_string(to, total->functions[order[i]].name);
        fprintf(to, ": %" PRIu64, total->functions[order[i]].round_trips);
    }
    fputs(count > 0 ? "\n  }\n}\n" : "}\n}\n", to);
}

ob_status ob_report_write(const ob_job_counters *total, const char *path, ob_error *error)
{
    char *text = NULL;
    size_t size;
    FILE *memory = open_memstream(&text, &size);
    if (memory != NULL)
        print_report(memory, total);
    ob_status status = memory != NULL && fclose(memory) == 0
                           ? ob_output_file_write(path, text, error)
                           : ob_error_set(error, OB_NO_MEMORY, "no memory for the report; raise this process's limit");
    free(text);
    return status;
}
