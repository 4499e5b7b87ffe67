#include "base/log.h"

#include <errno.h>
#include <stdarg.h>
#include <stdio.h>
#include <unistd.h>

enum { MAX_TEXT = 1024, MAX_ESCAPE = sizeof "\\xff" - 1 };

static int log_fd = STDERR_FILENO;

void ob_log_redirect(int fd)
{
    log_fd = fd;
}

void ob_log(const char *format, ...)
{
    int saved_errno = errno;
    char text[MAX_TEXT];
    va_list values;
    va_start(values, format);
    vsnprintf(text, sizeof text, format, values);
    va_end(values);

    char line[sizeof "outboard: \n" + (size_t)MAX_TEXT * MAX_ESCAPE] = "outboard: ";
    size_t length = sizeof "outboard: " - 1;
    for (const unsigned char *c = (const unsigned char *)text; *c != '\0'; c++) {
        if (*c < ' ' || *c == 0x7f)
            length += (size_t)snprintf(line + length, MAX_ESCAPE + 1, "\\x%02x", *c);
        else
            line[length++] = (char)*c;
    }
    line[length++] = '\n';
    while (write(log_fd, line, length) < 0 && errno == EINTR) {
    }
    errno = saved_errno;
}
