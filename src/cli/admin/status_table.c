#include "cli/admin/status_table.h"

#include <inttypes.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "base/clock.h"
#include "base/compiler.h"
#include "base/quantity.h"
#include "server/core/worker_config.h"

enum { MAX_CELL = 80 };

enum { SESSION, KEY, CLIENT, GPU, MEMORY, HOST, RECEIVED, SENT, AGE, IDLE, STATE, COLUMNS };

typedef struct row {
    char cells[COLUMNS][MAX_CELL];
} row;

static uint64_t number_in(yyjson_val *of, const char *name)
{
    return yyjson_get_uint(yyjson_obj_get(of, name));
}

static bool is_set(yyjson_val *of, const char *name)
{
    return yyjson_get_bool(yyjson_obj_get(of, name));
}

/* Nothing that a server sends may steer the terminal. */
static void copy_text(char *cell, const char *text)
{
    snprintf(cell, MAX_CELL, "%s", text != NULL ? text : "");
    for (; *cell != '\0'; cell++)
        *cell = (char)(*cell >= ' ' && *cell <= '~' ? *cell : '?');
}

static void copy_time(char *cell, uint64_t seconds)
{
    copy_text(cell, ob_format_duration((int64_t)ob_min(seconds, INT32_MAX) * OB_SECOND).text);
}

static void fill(row *made, yyjson_val *session)
{
    snprintf(made->cells[SESSION], MAX_CELL, "%" PRIu64, number_in(session, "session"));
    copy_text(made->cells[KEY], yyjson_get_str(yyjson_obj_get(session, "key")));
    copy_text(made->cells[CLIENT], yyjson_get_str(yyjson_obj_get(session, "client")));
    yyjson_arr_iter gpus = yyjson_arr_iter_with(yyjson_obj_get(session, "gpus"));
    copy_text(made->cells[GPU], "-");
    for (size_t at = 0; at < MAX_CELL && yyjson_arr_iter_has_next(&gpus);)
        at += (size_t)snprintf(made->cells[GPU] + at, MAX_CELL - at, "%s%d", at > 0 ? "," : "",
                               yyjson_get_int(yyjson_arr_iter_next(&gpus)));
    copy_text(made->cells[MEMORY], ob_format_size(number_in(session, "memory_bytes")).text);
    copy_text(made->cells[HOST], ob_format_size(number_in(session, "host_memory_bytes")).text);
    copy_text(made->cells[RECEIVED], ob_format_size(number_in(session, "received_bytes")).text);
    copy_text(made->cells[SENT], ob_format_size(number_in(session, "sent_bytes")).text);
    copy_time(made->cells[AGE], number_in(session, "age_seconds"));
    copy_time(made->cells[IDLE], number_in(session, "idle_seconds"));
    snprintf(made->cells[STATE], MAX_CELL, "%s%s",
             is_set(session, "waiting_for_memory")  ? "waiting for memory"
             : is_set(session, "waiting_for_place") ? "waiting for a place"
             : is_set(session, "moving")            ? "moving"
             : is_set(session, "parked")            ? "parked"
                                                    : "running",
             is_set(session, "cut") ? ", cut" : "");
}

static void print_sessions(yyjson_val *sessions)
{
    size_t count = 1 + yyjson_arr_size(sessions);
    row *rows = count > 1 ? calloc(count, sizeof *rows) : NULL;
    if (rows == NULL) {
        puts(count > 1 ? "too many sessions to show" : "no sessions");
        return;
    }
    rows[0] = (row){{"SESSION", "KEY", "CLIENT", "GPU", "MEMORY", "HOST", "RECEIVED", "SENT", "AGE", "IDLE", "STATE"}};
    size_t widths[COLUMNS] = {0};
    yyjson_arr_iter each = yyjson_arr_iter_with(sessions);
    for (size_t i = 0; i < count; i++) {
        if (i > 0)
            fill(&rows[i], yyjson_arr_iter_next(&each));
        for (size_t column = 0; column < STATE; column++)
            widths[column] = ob_max(widths[column], strlen(rows[i].cells[column]));
    }
    for (size_t i = 0; i < count; i++) {
        for (size_t column = 0; column < COLUMNS; column++)
            printf("%-*s%s", (int)widths[column], rows[i].cells[column], column == STATE ? "\n" : "  ");
    }
    free(rows);
}

static void print_obstacles(yyjson_val *sessions)
{
    for (yyjson_arr_iter each = yyjson_arr_iter_with(sessions); yyjson_arr_iter_has_next(&each);) {
        yyjson_val *session = yyjson_arr_iter_next(&each);
        char why[MAX_CELL];
        copy_text(why, yyjson_get_str(yyjson_obj_get(session, "cannot_move")));
        if (why[0] != '\0')
            printf("session %" PRIu64 " cannot move: %s\n", number_in(session, "session"), why);
    }
}

/* A key that holds nothing is left out, unless it is the only one and has limits. */
static void print_key(yyjson_val *key, bool is_alone)
{
    static const struct {
        const char *used, *limit, *what;
    } figures[] = {{"memory_bytes", "memory_limit_bytes", "GPU memory"},
                   {"host_memory_bytes", "host_memory_limit_bytes", "host memory"},
                   {"store_bytes", "store_limit_bytes", "the store"}};
    char name[MAX_CELL];
    copy_text(name, yyjson_get_str(yyjson_obj_get(key, "name")));
    bool is_shown = is_alone && strcmp(name, OB_OWNER_NAME) != 0;
    for (size_t i = 0; i < OB_COUNT(figures); i++)
        is_shown |= number_in(key, figures[i].used) != 0 && number_in(key, figures[i].limit) != 0;
    size_t count = 0;
    for (size_t i = 0; is_shown && i < OB_COUNT(figures); i++) {
        uint64_t used = number_in(key, figures[i].used), limit = number_in(key, figures[i].limit);
        if (limit != 0)
            printf("%s%s %s of %s in %s", count == 0 ? name : "", count == 0 ? " uses" : ",", ob_format_size(used).text,
                   ob_format_size(limit).text, figures[i].what);
        count += limit != 0;
    }
    if (count > 0)
        putchar('\n');
}

void ob_status_print_table(yyjson_val *answer)
{
    print_sessions(yyjson_obj_get(answer, "sessions"));
    print_obstacles(yyjson_obj_get(answer, "sessions"));
    yyjson_val *keys = yyjson_obj_get(answer, "keys");
    for (yyjson_arr_iter each = yyjson_arr_iter_with(keys); yyjson_arr_iter_has_next(&each);)
        print_key(yyjson_arr_iter_next(&each), yyjson_arr_size(keys) == 1);
    if (is_set(answer, "draining"))
        puts("the server is stopping, and takes no new sessions");
}
