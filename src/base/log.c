#include "base/log.h"

#include <errno.h>
#include <stdarg.h>
#include <stdio.h>
#include <string.h>
#include <unistd.h>

#define PREFIX "outboard: "

static void write_plain(ob_log_fields fields, const char *text)
{
    (void)fields;
    char line[sizeof PREFIX + OB_LOG_MAX_TEXT * (sizeof "\\x00" - 1)], *end = stpcpy(line, PREFIX);
    for (const unsigned char *c = (const unsigned char *)text; *c != '\0'; c++)
        end += snprintf(end, sizeof "\\x00", *c < ' ' || *c == 0x7f ? "\\x%02x" : "%c", *c);
    *end++ = '\n';
    ob_log_write(line, (size_t)(end - line));
}

static int log_fd = STDERR_FILENO;
static ob_log_writer *writer = write_plain;

void ob_log_redirect(int fd)
{
    log_fd = fd;
}

void ob_log_set_writer(ob_log_writer *other)
{
    writer = other;
}

void ob_log_write(const char *line, size_t size)
{
    while (write(log_fd, line, size) < 0 && errno == EINTR) {
    }
}

OB_PRINTF(2, 0) static void write_line(ob_log_fields fields, const char *format, va_list values)
{
    int saved_errno = errno;
    char text[OB_LOG_MAX_TEXT];
    vsnprintf(text, sizeof text, format, values);
    writer(fields, text);
    errno = saved_errno;
}

void ob_log(const char *format, ...)
{
    va_list values;
    va_start(values, format);
    write_line((ob_log_fields){0}, format, values);
    va_end(values);
}

void ob_log_with(ob_log_fields fields, const char *format, ...)
{
    va_list values;
    va_start(values, format);
    write_line(fields, format, values);
    va_end(values);
}
