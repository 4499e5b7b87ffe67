/* The log as one JSON object a line. */
#include <stdio.h>
#include <string.h>
#include <time.h>
#include <unistd.h>
#include <yyjson.h>

#include "base/log.h"

#define WARNING "warning: "

/* A byte may become a six-byte escape, and yyjson grows its output by half at a time. */
enum { MAX_FIELD = 100, POOL_SIZE = 4096 + (OB_LOG_MAX_TEXT + 3 * MAX_FIELD) * 6 * 3 / 2 };

static ob_log_fields usual_fields;

static void add_field(yyjson_mut_doc *doc, yyjson_mut_val *line, const char *name, const char *text)
{
    if (text != NULL)
        yyjson_mut_obj_add_strn(doc, line, name, text, strnlen(text, MAX_FIELD));
}

/* On the stack, because running out of memory is among the things to log. */
static void write_json(ob_log_fields fields, const char *text)
{
    struct timespec now;
    clock_gettime(CLOCK_REALTIME, &now);
    char time[64], memory[POOL_SIZE];
    size_t size = strftime(time, sizeof time, "%FT%T", gmtime_r(&now.tv_sec, &(struct tm){0}));
    snprintf(time + size, sizeof time - size, ".%03ldZ", now.tv_nsec / 1000000);
    bool is_warning = strncmp(text, WARNING, strlen(WARNING)) == 0;
    uint64_t session = fields.session != 0 ? fields.session : usual_fields.session;

    yyjson_alc pool;
    yyjson_alc_pool_init(&pool, memory, sizeof memory);
    yyjson_mut_doc *doc = yyjson_mut_doc_new(&pool);
    yyjson_mut_val *line = yyjson_mut_obj(doc);
    add_field(doc, line, "time", time);
    add_field(doc, line, "level", is_warning ? "warning" : "info");
    yyjson_mut_obj_add_int(doc, line, "pid", getpid());
    add_field(doc, line, "event", fields.event);
    add_field(doc, line, "key", fields.key != NULL ? fields.key : usual_fields.key);
    add_field(doc, line, "client", fields.client);
    if (session != 0)
        yyjson_mut_obj_add_uint(doc, line, "session", session);
    yyjson_mut_obj_add_str(doc, line, "message", text + (is_warning ? strlen(WARNING) : 0));

    /* Together, the first two make U+FFFD of a byte that is not UTF-8. */
    yyjson_write_flag flags =
        YYJSON_WRITE_ALLOW_INVALID_UNICODE | YYJSON_WRITE_ESCAPE_UNICODE | YYJSON_WRITE_NEWLINE_AT_END;
    const char *written = yyjson_mut_val_write_opts(line, flags, &pool, &size, NULL);
    ob_log_write(written, size);
}

void ob_log_as_json(ob_log_fields usual)
{
    usual_fields = usual;
    ob_log_set_writer(write_json);
}
