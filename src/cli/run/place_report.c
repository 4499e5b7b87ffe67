#include "cli/run/place_report.h"

#include <inttypes.h>
#include <limits.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#include "base/clock.h"
#include "base/json.h"
#include "base/log.h"
#include "job/python_path.h"

enum { MOST_OWN_LINES = 10, MOST_LIBRARY_LINES = 10, MOST_ADVICE = 9, SMALLEST_SHARE = 200, TEXT_WIDTH = 100 };
enum { LEAST_CURED_SHARE = 4 };

static double seconds(uint64_t nanoseconds)
{
    return (double)nanoseconds / OB_SECOND;
}

static bool is_known(const ob_frame *frame)
{
    return frame->file[0] != '\0';
}

/* ---- For people ---- */

/* The places that share a frame. */
typedef struct group {
    const ob_place *first;
    ob_job_cost cost;
    const ob_place *advised; /* the one of them with advice that lost most, or null */
} group;

typedef struct printer {
    ob_places places;
    uint64_t least;                  /* a line that lost less is not shown */
    const char *advice[MOST_ADVICE]; /* in the order of their numbers */
} printer;

typedef struct frame_text {
    char text[OB_LOG_MAX_TEXT / 2];
} frame_text;

static const char *shorten(const char *path, bool is_native)
{
    char here[PATH_MAX];
    const char *in_library = ob_python_path_in_library(path);
    if (is_native || in_library != NULL)
        return is_native ? basename(path) : in_library;
    size_t length = getcwd(here, sizeof here) != NULL ? strlen(here) : 0;
    return length > 0 && strncmp(path, here, length) == 0 && path[length] == '/' ? path + length + 1 : path;
}

static frame_text describe(const ob_place *place, const ob_frame *frame)
{
    frame_text result = {"(elsewhere)"};
    const char *file = shorten(frame->file, place->kind == OB_PLACE_NATIVE);
    if (is_known(frame) && place->kind == OB_PLACE_NATIVE)
        snprintf(result.text, sizeof result.text, "%.160s%s(%.200s+0x%" PRIx64 ")", frame->function,
                 frame->function[0] != '\0' ? " " : "", file, frame->position);
    else if (is_known(frame))
        snprintf(result.text, sizeof result.text, "%.300s:%" PRIu64 "  %s%.80s%s", file, frame->position,
                 frame->source[0] != '\0' ? "" : "in ", frame->source[0] != '\0' ? frame->source : frame->function,
                 strlen(frame->source) > 80 ? "..." : "");
    return result;
}

static size_t number_advice(printer *to, const char *advice)
{
    for (size_t i = 0; advice != NULL && i < MOST_ADVICE; i++) {
        if (to->advice[i] == NULL || strcmp(to->advice[i], advice) == 0) {
            to->advice[i] = advice;
            return i + 1;
        }
    }
    return 0;
}

static void print_row(printer *to, ob_job_cost cost, const char *advice, int indent, const char *text)
{
    char mark[24] = "";
    size_t number = number_advice(to, advice);
    if (number > 0)
        snprintf(mark, sizeof mark, "[%zu]", number);
    ob_log("  %9.3f s %12" PRIu64 " %3s %*s%s", seconds(cost.link_nanoseconds), cost.round_trips, mark, indent, "",
           text);
}

static int compare_groups(const void *a, const void *b)
{
    return ob_cost_compare(&((const group *)a)->cost, &((const group *)b)->cost);
}

/* By their own frame, or else those that share the own frame of `within` by their library's. */
static size_t gather(ob_places places, const ob_place *within, group *groups)
{
    size_t count = 0;
    for (const ob_place *each = places.all; each < places.all + places.count; each++) {
        if (within != NULL && !ob_frame_is_same(&each->own, &within->own))
            continue;
        group *same = groups;
        while (same < groups + count && !(within != NULL ? ob_frame_is_same(&same->first->library, &each->library)
                                                         : ob_frame_is_same(&same->first->own, &each->own)))
            same++;
        if (same == groups + count)
            groups[count++] = (group){.first = each};
        ob_job_cost_add(&same->cost, each->cost);
        if (same->advised == NULL && each->advice != NULL && (within != NULL || !is_known(&each->library)))
            same->advised = each;
    }
    qsort(groups, count, sizeof *groups, compare_groups);
    return count;
}

/* None if it would cure little of what the group lost, in time and in round trips. */
static const char *advice_of(const group *of)
{
    const ob_place *advised = of->advised;
    bool matters =
        advised != NULL && (advised->cost.link_nanoseconds >= of->cost.link_nanoseconds / LEAST_CURED_SHARE ||
                            advised->cost.round_trips > of->cost.round_trips / LEAST_CURED_SHARE);
    return matters ? advised->advice : NULL;
}

static void print_library_lines(printer *to, const ob_place *within, group *groups)
{
    size_t count = ob_min(gather(to->places, within, groups), MOST_LIBRARY_LINES);
    for (const group *each = groups; each < groups + count && each->cost.link_nanoseconds >= to->least; each++) {
        if (is_known(&each->first->library))
            print_row(to, each->cost, advice_of(each), 2, describe(each->first, &each->first->library).text);
    }
}

static void print_advice(size_t number, const char *text)
{
    char mark[24];
    snprintf(mark, sizeof mark, "[%zu]", number);
    for (size_t length; *text != '\0'; text += length + (text[length] == ' '), mark[0] = '\0') {
        const char *space = strlen(text) > TEXT_WIDTH ? memrchr(text, ' ', TEXT_WIDTH) : NULL;
        length = space != NULL ? (size_t)(space - text) : strlen(text);
        ob_log("%-3s %.*s", mark, (int)length, text);
    }
}

void ob_places_print(ob_places places)
{
    group *groups = places.count > 0 ? calloc(2 * places.count, sizeof *groups) : NULL;
    if (groups == NULL)
        return;
    printer to = {.places = places};
    for (size_t i = 0; i < places.count; i++)
        to.least += places.all[i].cost.link_nanoseconds / SMALLEST_SHARE;
    ob_log("  %11s %12s     %s", "on the link", "round trips", "at");
    size_t count = gather(places, NULL, groups), shown = 0;
    for (; shown < ob_min(count, MOST_OWN_LINES) && groups[shown].cost.link_nanoseconds >= to.least; shown++) {
        const ob_place *first = groups[shown].first;
        print_row(&to, groups[shown].cost, advice_of(&groups[shown]), 0, describe(first, &first->own).text);
        print_library_lines(&to, first, groups + count);
    }
    ob_job_cost others = {0};
    for (size_t i = shown; i < count; i++)
        ob_job_cost_add(&others, groups[i].cost);
    if (shown < count)
        print_row(&to, others, NULL, 0, "(others)");
    for (size_t i = 0; i < MOST_ADVICE && to.advice[i] != NULL; i++)
        print_advice(i + 1, to.advice[i]);
    free(groups);
}

/* ---- For programs ---- */

static void add_frame(ob_json *json, yyjson_mut_val *to, const char *name, const ob_frame *frame, bool is_native)
{
    if (!is_known(frame)) {
        yyjson_mut_obj_add_null(json->doc, to, name);
        return;
    }
    yyjson_mut_val *added = yyjson_mut_obj_add_obj(json->doc, to, name);
    ob_json_add_text(json, added, "file", frame->file);
    ob_json_add_nonzero(json, added, "line", is_native ? 0 : frame->position);
    ob_json_add_nonzero(json, added, "offset", is_native ? frame->position : 0);
    ob_json_add_text(json, added, "function", frame->function[0] != '\0' ? frame->function : NULL);
    ob_json_add_text(json, added, "source", frame->source[0] != '\0' ? frame->source : NULL);
}

char *ob_place_to_json(const ob_place *place)
{
    ob_json json;
    ob_json_begin(&json);
    yyjson_mut_val *root = yyjson_mut_obj(json.doc);
    ob_json_add_text(&json, root, "call", place->call);
    yyjson_mut_obj_add_uint(json.doc, root, "round_trips", place->cost.round_trips);
    yyjson_mut_obj_add_real(json.doc, root, "wait_seconds", seconds(place->cost.nanoseconds));
    yyjson_mut_obj_add_real(json.doc, root, "link_seconds", seconds(place->cost.link_nanoseconds));
    add_frame(&json, root, "own", &place->own, place->kind == OB_PLACE_NATIVE);
    add_frame(&json, root, "library", &place->library, place->kind == OB_PLACE_NATIVE);
    yyjson_mut_obj_add_bool(json.doc, root, "in_another_thread", place->kind == OB_PLACE_PYTHON_ELSEWHERE);
    ob_json_add_text(&json, root, "advice", place->advice);
    return ob_json_end(&json, root, YYJSON_WRITE_ALLOW_INVALID_UNICODE | YYJSON_WRITE_ESCAPE_UNICODE);
}
