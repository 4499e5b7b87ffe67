#include "base/error.h"

#include <stdarg.h>
#include <stdio.h>

ob_status ob_error_set(ob_error *error, ob_status status, const char *format, ...)
{
    if (error == NULL)
        return status;
    va_list values;
    va_start(values, format);
    vsnprintf(error->message, sizeof error->message, format, values);
    va_end(values);
    error->status = status;
    return status;
}

ob_status ob_error_no_memory(ob_error *error)
{
    return ob_error_set(error, OB_NO_MEMORY, "out of memory; raise this process's limit");
}
