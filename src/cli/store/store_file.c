#include "cli/store/store_file.h"

#include <errno.h>
#include <fcntl.h>
#include <signal.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/stat.h>
#include <unistd.h>

#include "base/buffer.h"
#include "base/fd.h"
#include "cli/store/store.h"
#include "cli/system/output_file.h"

enum { PIPE_PIECE = 1 << 20 };

static struct {
    const char *name;
    char target[PATH_MAX], temporary[PATH_MAX + 32]; /* `temporary` is empty for what is written through */
    volatile sig_atomic_t exists;
    int fd;
    uint8_t *bytes;
    size_t size;
} draft;

static _Noreturn void cannot(const char *verb, const char *path)
{
    ob_store_job_fail(EXIT_FAILURE, "cannot %s %.300s (%s)", verb, path, strerror(errno));
}

static void end_by_signal(int number)
{
    static const char message[] =
        "outboard: a file was cut off, or its disk failed or filled up, while it was in use\n";
    ob_draft_discard();
    if (number == SIGBUS)
        _exit(EXIT_FAILURE + (write(STDERR_FILENO, message, sizeof message - 1) < 0));
    signal(number, SIG_DFL);
    raise(number);
}

static void catch_signals(void)
{
    static const int endings[] = {SIGBUS, SIGHUP, SIGINT, SIGTERM};
    for (size_t i = 0; i < OB_COUNT(endings); i++)
        if (signal(endings[i], end_by_signal) == SIG_IGN)
            signal(endings[i], SIG_IGN);
    signal(SIGXFSZ, SIG_IGN);
}

uint8_t *ob_input_map(const char *path, size_t *size)
{
    static ob_buffer piped;
    catch_signals();
    int fd = strcmp(path, "-") == 0 ? STDIN_FILENO : open(path, O_RDONLY | O_CLOEXEC | O_NOCTTY);
    struct stat file;
    if (fd < 0 || fstat(fd, &file) != 0)
        cannot("read", path);
    if (fd != STDIN_FILENO && S_ISREG(file.st_mode) && file.st_size > 0) {
        uint8_t *bytes = mmap(NULL, *size = file.st_size, PROT_READ, MAP_PRIVATE, fd, 0);
        if (bytes == MAP_FAILED)
            cannot("read", path);
        madvise(bytes, *size, MADV_SEQUENTIAL);
        close(fd);
        return bytes;
    }
    for (ptrdiff_t got = PIPE_PIECE; got == PIPE_PIECE; piped.size -= PIPE_PIECE - got) {
        uint8_t *room = ob_buffer_extend(&piped, PIPE_PIECE);
        if (room == NULL || (got = ob_fd_read(fd, room, PIPE_PIECE)) < 0)
            cannot("read", path);
    }
    *size = piped.size;
    return piped.bytes;
}

static void open_beside(const char *path, const struct stat *old)
{
    if (realpath(path, draft.target) == NULL)
        snprintf(draft.target, sizeof draft.target, "%s", path);
    snprintf(draft.temporary, sizeof draft.temporary, "%s.%d.tmp", draft.target, getpid());
    draft.fd = open(draft.temporary, O_RDWR | O_CREAT | O_EXCL | O_CLOEXEC, old != NULL ? old->st_mode & 0777 : 0666);
    draft.exists = draft.fd >= 0;
    if (draft.fd < 0 || (draft.size > 0 && (errno = posix_fallocate(draft.fd, 0, (off_t)draft.size)) != 0))
        cannot("write", path);
}

uint8_t *ob_draft_open(const char *path, size_t size, const char *key_file)
{
    catch_signals();
    draft.name = path;
    draft.size = size;
    draft.fd = STDOUT_FILENO;
    if (strcmp(path, "-") != 0 && strcmp(path, "/dev/stdout") != 0) {
        ob_key key = {0};
        ob_error error;
        ob_key_load(key_file, &key, NULL);
        if (ob_output_file_check(path, &key, &error) != OB_OK)
            ob_store_job_fail(EXIT_FAILURE, "%s", error.message);
        struct stat old;
        bool exists = stat(path, &old) == 0;
        if (!exists || S_ISREG(old.st_mode))
            open_beside(path, exists ? &old : NULL);
        else if ((draft.fd = open(path, O_WRONLY | O_CLOEXEC | O_NOCTTY)) < 0)
            cannot("write", path);
    }
    if (isatty(draft.fd))
        ob_store_job_fail(EXIT_FAILURE, "will not write a tensor's bytes to a terminal; name a file");
    bool is_mapped = draft.exists && size > 0;
    draft.bytes = mmap(NULL, ob_max(size, 1), PROT_READ | PROT_WRITE,
                       is_mapped ? MAP_SHARED : MAP_PRIVATE | MAP_ANONYMOUS, is_mapped ? draft.fd : -1, 0);
    if (draft.bytes == MAP_FAILED)
        cannot("write", path);
    return draft.bytes;
}

void ob_draft_commit(void)
{
    if (draft.exists ? fsync(draft.fd) != 0 || rename(draft.temporary, draft.target) != 0
                     : !ob_fd_write(draft.fd, draft.bytes, draft.size))
        cannot("write", draft.name);
    draft.exists = false;
}

void ob_draft_discard(void)
{
    if (draft.exists)
        unlink(draft.temporary);
}
