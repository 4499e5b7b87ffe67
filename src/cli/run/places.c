#include "cli/run/places.h"

#include <ctype.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/stat.h>

#include "cli/run/advice.h"
#include "cli/run/symbols.h"
#include "job/python_path.h"

enum { MOST_FRAMES = 16, MOST_SOURCE_LINES = 6 };

static int count_open_brackets(const char *text)
{
    int open = 0;
    for (; *text != '\0'; text++)
        open += (strchr("([{", *text) != NULL) - (strchr(")]}", *text) != NULL);
    return open;
}

/* With the lines that continue it, since a bare `if (` says nothing. */
static void read_source(ob_frame *frame)
{
    struct stat status;
    FILE *file = stat(frame->file, &status) == 0 && S_ISREG(status.st_mode) ? fopen(frame->file, "re") : NULL;
    if (file == NULL)
        return;
    char *line = NULL, *text = frame->source;
    size_t capacity = 0;
    for (uint64_t number = 1; number < frame->position + MOST_SOURCE_LINES && getline(&line, &capacity, file) >= 0;
         number++) {
        if (number < frame->position)
            continue;
        const char *start = line + strspn(line, " \t");
        size_t used = strlen(text);
        bool needs_space = used > 0 && strchr("([{", text[used - 1]) == NULL && strchr(")]}", *start) == NULL;
        snprintf(text + used, sizeof frame->source - used, "%s%.*s", needs_space ? " " : "",
                 (int)strcspn(start, "\r\n"), start);
        if (count_open_brackets(text) <= 0)
            break;
    }
    free(line);
    fclose(file);
}

/* The text lay in memory that the program could have overwritten. */
static size_t parse_frames(const ob_job_place *from, ob_frame frames[MOST_FRAMES])
{
    char text[sizeof from->frames], *rest = text;
    snprintf(text, sizeof text, "%.*s", (int)sizeof text - 1, from->frames);
    size_t count = 0;
    for (char *line; count < MOST_FRAMES && (line = strsep(&rest, "\n")) != NULL; count++) {
        const char *file = strsep(&line, "\t"), *position = strsep(&line, "\t");
        if (line == NULL)
            break;
        ob_frame frame = {.position = strtoull(position, NULL, 10)};
        snprintf(frame.file, sizeof frame.file, "%s", file[0] == '\0' && count > 0 ? frames[count - 1].file : file);
        snprintf(frame.function, sizeof frame.function, "%s", line);
        frames[count] = frame;
    }
    return count;
}

static void choose_python_frames(ob_frame *frames, size_t count, ob_place *place)
{
    for (size_t i = 0; i < count; i++) {
        read_source(&frames[i]);
        bool is_own = ob_python_path_in_library(frames[i].file) == NULL;
        *(is_own ? &place->own : i == 0 ? &place->library : &place->caller) = frames[i];
    }
}

static bool starts_with(const char *text, const char *start)
{
    return strncmp(text, start, strlen(start)) == 0;
}

/* The runtime is often linked into the program itself. */
static bool is_in_cuda_runtime(const ob_frame *frame)
{
    const char *name = frame->function;
    return strstr(frame->file, "/libcudart") != NULL || starts_with(name, "libcudart_static_") ||
           starts_with(name, "__cuda") || starts_with(name, "__device_stub_") || starts_with(name, "cudart::") ||
           (starts_with(name, "cuda") && isupper((unsigned char)name[strlen("cuda")]));
}

static void choose_native_frames(ob_frame *frames, size_t count, ob_place *place)
{
    for (ob_frame *each = frames; each < frames + count; each++) {
        bool is_own = strcmp(each->function, OB_PLACE_OWN) == 0;
        ob_symbol_find(each->file, each->position, each->function, sizeof each->function);
        if (is_in_cuda_runtime(each)) {
            place->library = (ob_frame){0}; /* the runtime called that one */
            continue;
        }
        if (is_own || count == 1) {
            place->own = *each;
            return;
        }
        if (place->library.file[0] == '\0' || (place->library.function[0] == '\0' && each->function[0] != '\0'))
            place->library = *each;
    }
}

bool ob_frame_is_same(const ob_frame *a, const ob_frame *b)
{
    return a->position == b->position && strcmp(a->file, b->file) == 0;
}

static bool is_same_place(const ob_place *a, const ob_place *b)
{
    return a->kind == b->kind && strcmp(a->call, b->call) == 0 && ob_frame_is_same(&a->own, &b->own) &&
           ob_frame_is_same(&a->library, &b->library) && ob_frame_is_same(&a->caller, &b->caller);
}

int ob_cost_compare(const ob_job_cost *a, const ob_job_cost *b)
{
    return (a->link_nanoseconds < b->link_nanoseconds) - (a->link_nanoseconds > b->link_nanoseconds);
}

static int compare_places(const void *a, const void *b)
{
    return ob_cost_compare(&((const ob_place *)a)->cost, &((const ob_place *)b)->cost);
}

ob_places ob_places_read(const ob_job_counters *total)
{
    static ob_frame frames[MOST_FRAMES];
    size_t count = ob_min(total->place_count, OB_JOB_MAX_PLACES);
    ob_places places = {.all = calloc(count + 1, sizeof(ob_place))};
    for (const ob_job_place *each = total->places; places.all != NULL && each < total->places + count; each++) {
        ob_place *place = &places.all[places.count], *same = places.all;
        *place = (ob_place){.kind = each->kind};
        memcpy(place->call, each->call, sizeof place->call - 1);
        (each->kind == OB_PLACE_NATIVE ? choose_native_frames
                                       : choose_python_frames)(frames, parse_frames(each, frames), place);
        while (!is_same_place(same, place))
            same++;
        ob_job_cost_add(&same->cost, each->cost);
        places.count += same == place;
    }
    for (size_t i = 0; i < places.count; i++)
        places.all[i].advice = ob_advice_for(&places.all[i]);
    if (places.count > 0)
        qsort(places.all, places.count, sizeof(ob_place), compare_places);
    return places;
}
