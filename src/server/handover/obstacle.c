#include "server/handover/obstacle.h"

#include <pthread.h>
#include <stdarg.h>
#include <stdio.h>

static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;
static char reason[160];

void ob_move_forbid(const char *format, ...)
{
    va_list values;
    va_start(values, format);
    pthread_mutex_lock(&lock);
    if (reason[0] == '\0')
        vsnprintf(reason, sizeof reason, format, values);
    pthread_mutex_unlock(&lock);
    va_end(values);
}

ob_status ob_move_check_forbidden(ob_error *error)
{
    pthread_mutex_lock(&lock);
    ob_status status = reason[0] != '\0' ? ob_error_set(error, OB_INVALID, "%s", reason) : OB_OK;
    pthread_mutex_unlock(&lock);
    return status;
}
