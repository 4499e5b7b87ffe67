#include "cli/system/output_file.h"

#include <errno.h>
#include <fcntl.h>
#include <libgen.h>
#include <stdio.h>
#include <string.h>
#include <sys/stat.h>
#include <unistd.h>

static ob_status refuse(const char *path, int cause, ob_error *error)
{
    return ob_error_set(error, OB_SYSTEM, "cannot write %.300s (%s); choose another path", path, strerror(cause));
}

ob_status ob_output_file_check(const char *path, const ob_key *key, ob_error *error)
{
    struct stat file, key_file;
    if (stat(path, &file) != 0) {
        char copy[PATH_MAX];
        snprintf(copy, sizeof copy, "%s", path);
        bool creatable = errno == ENOENT && path[strlen(path) - 1] != '/' && access(dirname(copy), W_OK | X_OK) == 0;
        return creatable ? OB_OK : refuse(path, errno, error);
    }
    if (S_ISREG(file.st_mode) && stat(key->path, &key_file) == 0 && file.st_dev == key_file.st_dev &&
        file.st_ino == key_file.st_ino)
        return ob_error_set(error, OB_INVALID, "%.300s is the key file, which would be lost; choose another path",
                            path);
    if (S_ISDIR(file.st_mode))
        return refuse(path, EISDIR, error);
    return access(path, W_OK) == 0 ? OB_OK : refuse(path, errno, error);
}

static bool print_to(const char *path, int flags, bool (*print)(FILE *, void *), void *argument)
{
    int fd = open(path, O_WRONLY | O_CREAT | O_CLOEXEC | O_NOCTTY | flags, 0666);
    FILE *file = fd >= 0 ? fdopen(fd, "w") : NULL;
    if (file == NULL) {
        if (fd >= 0)
            close(fd);
        return false;
    }
    bool printed = print(file, argument) && !ferror(file);
    return fclose(file) == 0 && printed;
}

/* /dev/stdout may lead to a file that already holds the command's output. */
static bool is_own_output(const char *path)
{
    struct stat file, output;
    for (int fd = STDOUT_FILENO; fd <= STDERR_FILENO; fd++) {
        if (stat(path, &file) == 0 && fstat(fd, &output) == 0 && file.st_dev == output.st_dev &&
            file.st_ino == output.st_ino)
            return true;
    }
    return false;
}

/* Writing in place would meet it too, after the old contents had gone. */
static bool is_shortage(int cause)
{
    return cause == ENOSPC || cause == EDQUOT || cause == ENOMEM || cause == EIO;
}

ob_status ob_output_file_print(const char *path, bool (*print)(FILE *to, void *argument), void *argument,
                               ob_error *error)
{
    struct stat file;
    bool exists = lstat(path, &file) == 0;
    if (!exists && is_shortage(errno))
        return refuse(path, errno, error);
    if (!exists || S_ISREG(file.st_mode)) {
        char draft[PATH_MAX];
        snprintf(draft, sizeof draft, "%s.%d.tmp", path, getpid());
        bool written = print_to(draft, O_EXCL, print, argument);
        if (written && rename(draft, path) == 0)
            return OB_OK;
        int cause = errno;
        if (cause != EEXIST)
            unlink(draft);
        if (is_shortage(cause))
            return refuse(path, cause, error);
        /* The folder may be closed to us, or the file a mount point. */
    }
    return print_to(path, is_own_output(path) ? O_APPEND : O_TRUNC, print, argument) ? OB_OK
                                                                                     : refuse(path, errno, error);
}

static bool print_text(FILE *to, void *text)
{
    return fputs(text, to) >= 0;
}

ob_status ob_output_file_write(const char *path, const char *text, ob_error *error)
{
    return ob_output_file_print(path, print_text, (void *)text, error);
}

void ob_output_file_remove(const char *path)
{
    struct stat file;
    if (lstat(path, &file) == 0 && S_ISREG(file.st_mode))
        unlink(path);
}
