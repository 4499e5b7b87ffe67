/* The functions that can be made to fail, each with an error that its manual page lists. */
#include <dlfcn.h>
#include <errno.h>
#include <fcntl.h>
#include <netdb.h>
#include <pthread.h>
#include <stdarg.h>
#include <stdatomic.h>
#include <stdio.h>
#include <sys/stat.h>
#include <sys/syscall.h>
#include <unistd.h>

#include "injector.h"

#define EXPORTED __attribute__((visibility("default")))

/* All of them take up to seven integers or pointers and return one, so on x86-64 and AArch64 one signature serves. */
typedef long any_function(long, long, long, long, long, long, long);

/* `applies` may look at the arguments, `a` to `g`. */
#define INTERPOSE_IF(applies, name, needed, error, failure)                                                            \
    EXPORTED any_function interposed_##name __asm__(#name);                                                            \
    long interposed_##name(long a, long b, long c, long d, long e, long f, long g)                                     \
    {                                                                                                                  \
        static any_function *_Atomic real;                                                                             \
        if ((applies) && injector_strikes(#name, needed, __builtin_return_address(0))) {                               \
            errno = error;                                                                                             \
            return failure;                                                                                            \
        }                                                                                                              \
        if (real == NULL)                                                                                              \
            real = (any_function *)dlsym(RTLD_NEXT, #name);                                                            \
        return real(a, b, c, d, e, f, g);                                                                              \
    }

#define INTERPOSE(name, needed, error, failure) INTERPOSE_IF(true, name, needed, error, failure)

/* A pipe has no disk to fail. Standard error is spared, because the tests read the reasons there. */
static bool is_file(long fd)
{
    struct stat file;
    return (int)fd > STDERR_FILENO && fstat((int)fd, &file) == 0 && S_ISREG(file.st_mode);
}

/* clang-format off */
INTERPOSE(malloc,          MEMORY,      ENOMEM,  0)
INTERPOSE(calloc,          MEMORY,      ENOMEM,  0)
INTERPOSE(realloc,         MEMORY,      ENOMEM,  0)
INTERPOSE(reallocarray,    MEMORY,      ENOMEM,  0)
INTERPOSE(aligned_alloc,   MEMORY,      ENOMEM,  0)
INTERPOSE(posix_memalign,  MEMORY,      ENOMEM,  ENOMEM)
INTERPOSE(strdup,          MEMORY,      ENOMEM,  0)
INTERPOSE(strndup,         MEMORY,      ENOMEM,  0)
INTERPOSE(tsearch,         MEMORY,      ENOMEM,  0)
INTERPOSE(setenv,          MEMORY,      ENOMEM,  -1)
INTERPOSE(realpath,        MEMORY,      ENOMEM,  0)
INTERPOSE(open_memstream,  MEMORY,      ENOMEM,  0)
INTERPOSE(fmemopen,        MEMORY,      ENOMEM,  0)
INTERPOSE(fdopen,          MEMORY,      ENOMEM,  0)
INTERPOSE(fdopendir,       MEMORY,      ENOMEM,  0)
INTERPOSE(getaddrinfo,     MEMORY,      ENOMEM,  EAI_MEMORY)
INTERPOSE(getifaddrs,      MEMORY,      ENOMEM,  -1)
INTERPOSE(mmap,            MEMORY,      ENOMEM,  -1)
INTERPOSE(mprotect,        MEMORY,      ENOMEM,  -1)
INTERPOSE(madvise,         MEMORY,      ENOMEM,  -1)
/* Only a first value needs memory. */
INTERPOSE_IF(b != 0 && pthread_getspecific((pthread_key_t)a) == NULL, pthread_setspecific, MEMORY, ENOMEM, ENOMEM)
INTERPOSE(execv,           MEMORY,      ENOMEM,  -1)
INTERPOSE(execvp,          MEMORY,      ENOMEM,  -1)

INTERPOSE(pthread_create,  PROCESSES,   EAGAIN,  EAGAIN)
INTERPOSE(fork,            PROCESSES,   EAGAIN,  -1)
INTERPOSE(posix_spawn,     PROCESSES,   EAGAIN,  EAGAIN)

INTERPOSE(open,            DESCRIPTORS, EMFILE,  -1)
INTERPOSE(openat,          DESCRIPTORS, EMFILE,  -1)
INTERPOSE(opendir,         DESCRIPTORS, EMFILE,  0)
INTERPOSE(fopen,           DESCRIPTORS, EMFILE,  0)
INTERPOSE(mkostemp,        DESCRIPTORS, EMFILE,  -1)
INTERPOSE(memfd_create,    DESCRIPTORS, EMFILE,  -1)
INTERPOSE(socket,          DESCRIPTORS, EMFILE,  -1)
INTERPOSE(socketpair,      DESCRIPTORS, EMFILE,  -1)
INTERPOSE(accept4,         DESCRIPTORS, EMFILE,  -1)
INTERPOSE(pipe,            DESCRIPTORS, EMFILE,  -1)
INTERPOSE(pipe2,           DESCRIPTORS, EMFILE,  -1)
INTERPOSE(eventfd,         DESCRIPTORS, EMFILE,  -1)
INTERPOSE(epoll_create1,   DESCRIPTORS, EMFILE,  -1)
INTERPOSE(timerfd_create,  DESCRIPTORS, EMFILE,  -1)
INTERPOSE_IF((int)b == F_DUPFD || (int)b == F_DUPFD_CLOEXEC, fcntl, DESCRIPTORS, EMFILE, -1)
INTERPOSE_IF(a == SYS_pidfd_open || a == SYS_userfaultfd, syscall, DESCRIPTORS, EMFILE, -1)

INTERPOSE_IF(is_file(a), write,  DISK,  ENOSPC,  -1)
INTERPOSE_IF(is_file(a), writev, DISK,  ENOSPC,  -1)
INTERPOSE_IF(is_file(a), pwrite, DISK,  ENOSPC,  -1)
INTERPOSE(ftruncate,       DISK,        EIO,     -1)
INTERPOSE(posix_fallocate, DISK,        ENOSPC,  ENOSPC)
INTERPOSE(fsync,           DISK,        ENOSPC,  -1)
INTERPOSE(mkdir,           DISK,        ENOSPC,  -1)
INTERPOSE(mkdirat,         DISK,        ENOSPC,  -1)
INTERPOSE(link,            DISK,        ENOSPC,  -1)
INTERPOSE(rename,          DISK,        ENOSPC,  -1)
INTERPOSE(renameat,        DISK,        ENOSPC,  -1)
INTERPOSE(renameat2,       DISK,        ENOSPC,  -1)

INTERPOSE_IF(is_file(a), read, NOTHING,     EIO,     -1)
INTERPOSE(pread,           NOTHING,     EIO,     -1)
INTERPOSE(readdir,         NOTHING,     EIO,     0)
INTERPOSE(unlink,          NOTHING,     EIO,     -1)
INTERPOSE(unlinkat,        NOTHING,     EIO,     -1)
INTERPOSE(fchmod,          NOTHING,     EIO,     -1)
INTERPOSE(futimens,        NOTHING,     EIO,     -1)
INTERPOSE(utimensat,       NOTHING,     EIO,     -1)
INTERPOSE(fstatvfs,        NOTHING,     EIO,     -1)
INTERPOSE(stat,            NOTHING,     ENOMEM,  -1)
INTERPOSE(lstat,           NOTHING,     ENOMEM,  -1)
INTERPOSE(fstat,           NOTHING,     ENOMEM,  -1)
INTERPOSE(fstatat,         NOTHING,     ENOMEM,  -1)
INTERPOSE(access,          NOTHING,     ENOMEM,  -1)
INTERPOSE(faccessat,       NOTHING,     ENOMEM,  -1)
INTERPOSE(flock,           NOTHING,     ENOLCK,  -1)
INTERPOSE(ioctl,           NOTHING,     ENOMEM,  -1)
INTERPOSE(getrandom,       NOTHING,     ENOSYS,  -1)
INTERPOSE(getentropy,      NOTHING,     EIO,     -1)
INTERPOSE(bind,            NOTHING,     ENOMEM,  -1)
INTERPOSE(listen,          NOTHING,     EADDRINUSE, -1)
INTERPOSE(connect,         NOTHING,     EADDRNOTAVAIL, -1)
INTERPOSE(send,            NOTHING,     ENOBUFS, -1)
INTERPOSE(sendmsg,         NOTHING,     ENOBUFS, -1)
INTERPOSE(recv,            NOTHING,     ENOMEM,  -1)
INTERPOSE(recvmsg,         NOTHING,     ENOMEM,  -1)
INTERPOSE(setsockopt,      NOTHING,     ENOMEM,  -1)
INTERPOSE(getsockopt,      NOTHING,     ENOBUFS, -1)
INTERPOSE(getsockname,     NOTHING,     ENOBUFS, -1)
INTERPOSE(getpeername,     NOTHING,     ENOBUFS, -1)
INTERPOSE(poll,            NOTHING,     ENOMEM,  -1)
INTERPOSE(ppoll,           NOTHING,     ENOMEM,  -1)
INTERPOSE(epoll_ctl,       NOTHING,     ENOMEM,  -1)
/* clang-format on */

EXPORTED int asprintf(char **restrict text, const char *restrict format, ...)
{
    if (injector_strikes("asprintf", MEMORY, __builtin_return_address(0))) {
        errno = ENOMEM;
        return -1;
    }
    va_list values;
    va_start(values, format);
    int length = vasprintf(text, format, values);
    va_end(values);
    return length;
}
