#include "job/trace_spool.h"

#include <errno.h>
#include <fcntl.h>
#include <limits.h>
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/stat.h>
#include <unistd.h>

#include "base/fd.h"
#include "job/environment.h"

enum { MAX_VALUE = 128 };

/* The file's own numbers follow its path, which may lead to another file once `outboard run` has gone. */
static bool describe(const char *path, char value[MAX_VALUE])
{
    struct stat file;
    return stat(path, &file) == 0 && S_ISREG(file.st_mode) &&
           snprintf(value, MAX_VALUE, "%s:%ju:%ju", path, (uintmax_t)file.st_dev, (uintmax_t)file.st_ino) < MAX_VALUE;
}

ob_status ob_trace_spool_create(int *fd, ob_error *error)
{
    const char *folder = ob_environment_get("TMPDIR") != NULL ? getenv("TMPDIR") : "/tmp";
    char path[PATH_MAX], value[MAX_VALUE];
    snprintf(path, sizeof path, "%s/outboard-trace-XXXXXX", folder);
    if ((*fd = ob_fd_above_stdio(mkostemp(path, O_CLOEXEC))) >= 0 && unlink(path) == 0) {
        snprintf(path, sizeof path, "/proc/%d/fd/%d", getpid(), *fd);
        if (describe(path, value) && setenv(OB_ENV_TRACE_SPOOL, value, 1) == 0)
            return OB_OK;
    }
    return ob_error_set(error, OB_SYSTEM, "cannot gather a trace in %.300s (%s); set TMPDIR to another folder", folder,
                        strerror(errno));
}

int ob_trace_spool_join(void)
{
    const char *wanted = ob_environment_get(OB_ENV_TRACE_SPOOL);
    if (wanted == NULL)
        return -1;
    char path[MAX_VALUE], found[MAX_VALUE];
    snprintf(path, sizeof path, "%.*s", (int)strcspn(wanted, ":"), wanted);
    if (!describe(path, found) || strcmp(found, wanted) != 0)
        return -1;
    return ob_fd_above_stdio(open(path, O_WRONLY | O_APPEND | O_CLOEXEC));
}
