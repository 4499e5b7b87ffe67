/* Failures, as the public calls state them. */
#include <stdarg.h>
#include <stdio.h>
#include <string.h>

#include "library/library.h"

static _Thread_local ob_error last;

const char *ob_last_error(void)
{
    return last.message;
}

ob_result ob_result_fail(ob_result result, const char *format, ...)
{
    char line[sizeof last.message];
    va_list arguments;
    va_start(arguments, format);
    vsnprintf(line, sizeof line, format, arguments);
    va_end(arguments);
    ob_error_set(&last, OB_INVALID, "%s", line);
    return result;
}

ob_result ob_result_exhausted(void)
{
    return ob_result_fail(OB_RESULT_SYSTEM, "out of memory, threads or descriptors; raise this process's limits");
}

ob_result ob_result_missing(const char *function)
{
    return ob_result_fail(OB_RESULT_INVALID, "%s was given a null pointer", function);
}

ob_result ob_result_adopt(ob_result result, const ob_error *error, const char *cure)
{
    const char *text = error->message, *own_cure = strrchr(text, ';');
    if (own_cure == NULL || (strstr(own_cure, "`outboard ") == NULL && strstr(own_cure, " --") == NULL))
        return ob_result_fail(result, "%s", text);
    if (strstr(own_cure, "--unencrypted") != NULL)
        cure = "if you trust the path, set \"tls\" to \"off\" at both ends; else use tcp:// with TLS at both";
    return ob_result_fail(result, "%.*s; %s", (int)(own_cure - text), text, cure);
}

ob_result ob_result_parse_address(const char *text, ob_address *address)
{
    if (ob_address_parse(text, 0, address))
        return OB_RESULT_OK;
    return ob_result_fail(OB_RESULT_INVALID, "\"%.100s\" is not an address; write HOST:PORT or [IPV6]:PORT", text);
}
