#include "cli/run/report.h"

#include <inttypes.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "base/clock.h"
#include "base/log.h"
#include "base/quantity.h"
#include "cli/run/place_report.h"
#include "cli/system/output_file.h"

static bool has_waited(const ob_job_counters *counters, size_t function)
{
    return counters->functions[function].round_trips > 0 || counters->functions[function].nanoseconds > 0;
}

static void add_function(ob_job_counters *total, const ob_job_counters *part, size_t function)
{
    char name[OB_JOB_MAX_NAME] = {0};
    memcpy(name, part->functions[function].name, sizeof name - 1);
    for (size_t i = 0; i < OB_JOB_MAX_FUNCTIONS; i++) {
        if (!has_waited(total, i))
            memcpy(total->functions[i].name, name, OB_JOB_MAX_NAME);
        if (strcmp(total->functions[i].name, name) == 0) {
            total->functions[i].round_trips += part->functions[function].round_trips;
            total->functions[i].nanoseconds += part->functions[function].nanoseconds;
            return;
        }
    }
}

void ob_report_add_times(ob_job_times *total, const ob_job_counters *part, int64_t now)
{
    for (int cause = 0; cause < OB_CAUSES; cause++)
        total->nanoseconds[cause] += part->nanoseconds[cause];
    int64_t connected_at = part->connected_at;
    bool is_session = connected_at > 0 && connected_at <= now;
    total->sessions += part->sessions + is_session;
    total->session_nanoseconds += part->session_nanoseconds + (is_session ? (uint64_t)(now - connected_at) : 0);
}

static ob_job_times times_of(const ob_job_counters *total)
{
    ob_job_times times = {0};
    ob_report_add_times(&times, total, 0);
    return times;
}

static uint64_t time_held_up(const ob_job_times *times)
{
    return times->nanoseconds[OB_CAUSE_GPU] + times->nanoseconds[OB_CAUSE_NETWORK] +
           times->nanoseconds[OB_CAUSE_TRANSFERS];
}

uint64_t ob_report_whole_time(const ob_job_times *times, uint64_t elapsed)
{
    return ob_max(ob_max(elapsed, times->sessions > 1 ? times->session_nanoseconds : 0), time_held_up(times));
}

static void add_place(ob_job_counters *total, const ob_job_place *place)
{
    ob_job_place *same = total->places, *end = total->places + total->place_count;
    while (same < end && (same->kind != place->kind || strncmp(same->call, place->call, sizeof same->call) != 0 ||
                          strncmp(same->frames, place->frames, sizeof same->frames) != 0))
        same++;
    if (same < end)
        ob_job_cost_add(&same->cost, place->cost);
    else if (total->place_count < OB_JOB_MAX_PLACES)
        total->places[total->place_count++] = *place;
}

void ob_report_add(ob_job_counters *total, const ob_job_counters *part, int64_t now)
{
    total->calls += part->calls;
    total->round_trips += part->round_trips;
    total->stream_round_trips += part->stream_round_trips;
    total->bytes_sent += part->bytes_sent;
    total->bytes_received += part->bytes_received;
    total->wait_nanoseconds += part->wait_nanoseconds;
    ob_job_times times = times_of(total);
    ob_report_add_times(&times, part, now);
    for (int cause = 0; cause < OB_CAUSES; cause++)
        total->nanoseconds[cause] = times.nanoseconds[cause];
    total->sessions = times.sessions;
    total->session_nanoseconds = times.session_nanoseconds;
    for (size_t i = 0; i < ob_min(part->place_count, OB_JOB_MAX_PLACES); i++)
        add_place(total, &part->places[i]);
    for (size_t i = 0; i < OB_JOB_MAX_FUNCTIONS; i++)
        if (has_waited(part, i))
            add_function(total, part, i);
}

/* The names lie in memory that the program could have overwritten. */
static void print_string(FILE *to, const char *text)
{
    fputc('"', to);
    for (const unsigned char *c = (const unsigned char *)text; *c != '\0'; c++)
        fprintf(to, *c < ' ' || *c > '~' || *c == '"' || *c == '\\' ? "\\u%04x" : "%c", *c);
    fputc('"', to);
}

typedef struct row {
    const char *name;
    uint64_t round_trips, nanoseconds, rank;
} row;

static int highest_rank_first(const void *a, const void *b)
{
    const row *left = a, *right = b;
    if (left->rank != right->rank)
        return left->rank > right->rank ? -1 : 1;
    return strcmp(left->name, right->name);
}

/* The functions that took any time, or made any round trip; the most first. */
static size_t list_functions(const ob_job_counters *total, bool by_time, row rows[OB_JOB_MAX_FUNCTIONS])
{
    size_t count = 0;
    for (size_t i = 0; i < OB_JOB_MAX_FUNCTIONS; i++) {
        uint64_t round_trips = total->functions[i].round_trips, nanoseconds = total->functions[i].nanoseconds;
        rows[count] = (row){total->functions[i].name, round_trips, nanoseconds, by_time ? nanoseconds : round_trips};
        count += rows[count].rank > 0;
    }
    qsort(rows, count, sizeof *rows, highest_rank_first);
    return count;
}

static double seconds(uint64_t nanoseconds)
{
    return (double)nanoseconds / OB_SECOND;
}

/* Each on one line, so that a script which greps the totals finds only those. */
static bool print_places(FILE *to, const ob_job_counters *total)
{
    ob_places places = ob_places_read(total);
    bool is_whole = places.all != NULL;
    for (size_t i = 0; is_whole && i < places.count; i++) {
        char *text = ob_place_to_json(&places.all[i]);
        is_whole = text != NULL && fprintf(to, "%s\n    %s", i > 0 ? "," : "", text) > 0;
        free(text);
    }
    free(places.all);
    return is_whole && fputs(places.count > 0 ? "\n  ]" : "]", to) >= 0;
}

static bool print_report(FILE *to, void *counters)
{
    const ob_job_counters *total = counters;
    fprintf(to,
            "{\n  \"calls\": %" PRIu64 ",\n  \"round_trips\": %" PRIu64 ",\n  \"stream_round_trips\": %" PRIu64
            ",\n  \"bytes_sent\": %" PRIu64 ",\n  \"bytes_received\": %" PRIu64
            ",\n  \"wait_seconds\": %.6f,\n  \"gpu_seconds\": %.6f,\n  \"network_seconds\": %.6f"
            ",\n  \"transfer_seconds\": %.6f,\n  \"round_trips_by_function\": {",
            total->calls, total->round_trips, total->stream_round_trips, total->bytes_sent, total->bytes_received,
            seconds(total->wait_nanoseconds), seconds(total->nanoseconds[OB_CAUSE_GPU]),
            seconds(total->nanoseconds[OB_CAUSE_NETWORK]), seconds(total->nanoseconds[OB_CAUSE_TRANSFERS]));
    row rows[OB_JOB_MAX_FUNCTIONS];
    size_t count = list_functions(total, false, rows);
    for (size_t i = 0; i < count; i++) {
        fputs(i == 0 ? "\n    " : ",\n    ", to);
        print_string(to, rows[i].name);
        fprintf(to, ": %" PRIu64, rows[i].round_trips);
    }
    fprintf(to, "%s},\n  \"places\": [", count > 0 ? "\n  " : "");
    return print_places(to, total) && fputs("\n}\n", to) >= 0;
}

ob_status ob_report_write(const ob_job_counters *total, const char *path, ob_error *error)
{
    return ob_output_file_print(path, print_report, (void *)total, error);
}

static void print_share(const char *what, uint64_t part, uint64_t whole)
{
    ob_log("  %-20s %9.3f s %4.0f%%", what, seconds(part), 100.0 * (double)part / (double)whole);
}

static void print_causes(const ob_job_counters *total, uint64_t elapsed)
{
    static const char *const causes[OB_CAUSES] = {
        [OB_CAUSE_GPU] = "waiting for the GPU", [OB_CAUSE_NETWORK] = "network", [OB_CAUSE_TRANSFERS] = "transfers"};
    ob_job_times times = times_of(total);
    uint64_t held_up = time_held_up(&times), whole = ob_report_whole_time(&times, elapsed);
    if (whole > elapsed)
        ob_log("the command took %.3f s; its processes together, %.3f s", seconds(elapsed), seconds(whole));
    else
        ob_log("the command took %.3f s", seconds(elapsed));
    print_share("program", whole - held_up, whole);
    for (int cause = 0; cause < OB_CAUSES; cause++)
        print_share(causes[cause], total->nanoseconds[cause], whole);
}

void ob_report_print_stats(const ob_job_counters *total, int64_t elapsed)
{
    enum { MOST_ROWS = 12 };
    print_causes(total, (uint64_t)elapsed);
    ob_log("%" PRIu64 " calls, %" PRIu64 " round trips, %s sent, %s received", total->calls, total->round_trips,
           ob_format_decimal_size((double)total->bytes_sent).text,
           ob_format_decimal_size((double)total->bytes_received).text);
    if (total->stream_round_trips > 0)
        ob_log("streams made %" PRIu64 " more, to wait for host functions and for the sources of pinned uploads",
               total->stream_round_trips);
    row rows[OB_JOB_MAX_FUNCTIONS];
    size_t count = list_functions(total, true, rows);
    for (; count > MOST_ROWS; count--) {
        row *others = &rows[MOST_ROWS - 1];
        *others = (row){"(others)", others->round_trips + rows[count - 1].round_trips,
                        others->nanoseconds + rows[count - 1].nanoseconds, 0};
    }
    if (count > 0)
        ob_log("  %11s %12s  %s", "waited", "round trips", "in");
    for (size_t i = 0; i < count; i++)
        ob_log("  %9.3f s %12" PRIu64 "  %s", seconds(rows[i].nanoseconds), rows[i].round_trips, rows[i].name);
    ob_places places = ob_places_read(total);
    ob_places_print(places);
    free(places.all);
}
