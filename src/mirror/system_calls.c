#include "mirror/system_calls.h"

#include <dlfcn.h>
#include <errno.h>
#include <limits.h>
#include <link.h>
#include <stdatomic.h>
#include <string.h>
#include <sys/socket.h>
#include <sys/syscall.h>
#include <sys/uio.h>
#include <unistd.h>

#include "base/compiler.h"
#include "memwatch/hooks.h"

enum { SYS_IO_URING_SETUP = 425, SYS_IO_URING_REGISTER = 427 }; /* older headers lack them */

static _Atomic(ob_pager *) pager;
static _Atomic bool has_lost_sight;

/* The paged addresses that one call may use. When there are too many, the last grows. */
typedef struct buffers {
    size_t count;
    struct {
        uintptr_t start, end;
    } each[16];
} buffers;

static void add(buffers *all, uintptr_t start, size_t size)
{
    if (size == 0 || !ob_pager_may_cover(pager, start, size))
        return;
    uintptr_t end = start + ob_min(size, UINTPTR_MAX - start);
    if (all->count == OB_COUNT(all->each)) {
        start = ob_min(start, all->each[--all->count].start);
        end = ob_max(end, all->each[all->count].end);
    }
    all->each[all->count].start = start;
    all->each[all->count++].end = end;
}

/* A bad pointer must give the call's own EFAULT, so the kernel reads it. */
static bool peek(void *to, uintptr_t from, size_t size)
{
    bool is_paged = ob_pager_may_cover(pager, from, size);
    if (is_paged)
        ob_pager_hold(pager, from, size);
    bool is_read = process_vm_readv(getpid(), &(struct iovec){to, size}, 1, &(struct iovec){(void *)from, size}, 1,
                                    0) == (ssize_t)size;
    if (is_paged)
        ob_pager_release(pager, from, size);
    return is_read;
}

static void add_vector(buffers *all, uintptr_t vector, size_t count)
{
    struct iovec parts[16];
    add(all, vector, ob_min(count, IOV_MAX) * sizeof *parts);
    for (size_t done = 0, some; count <= IOV_MAX && done < count; done += some) {
        some = ob_min(count - done, OB_COUNT(parts));
        if (!peek(parts, vector + done * sizeof *parts, some * sizeof *parts))
            return;
        for (size_t i = 0; i < some; i++)
            add(all, (uintptr_t)parts[i].iov_base, parts[i].iov_len);
    }
}

static void add_message(buffers *all, uintptr_t address)
{
    struct msghdr message;
    add(all, address, sizeof(struct mmsghdr));
    if (!peek(&message, address, sizeof message))
        return;
    add(all, (uintptr_t)message.msg_name, message.msg_namelen);
    add(all, (uintptr_t)message.msg_control, message.msg_controllen);
    add_vector(all, (uintptr_t)message.msg_iov, message.msg_iovlen);
}

/* Each returns whether it has made the call. */
static bool forward(ob_hooked_call *call, const buffers *all)
{
    if (all->count == 0)
        return false;
    int error = errno;
    for (size_t i = 0; i < all->count; i++)
        ob_pager_hold(pager, all->each[i].start, all->each[i].end - all->each[i].start);
    errno = error;
    ob_hook_forward(call);
    error = errno;
    for (size_t i = 0; i < all->count; i++)
        ob_pager_release(pager, all->each[i].start, all->each[i].end - all->each[i].start);
    errno = error;
    return true;
}

/* ---- Where the arguments of each kind of call point ---- */

typedef void shape(buffers *all, const uintptr_t *arguments);

static void buffer_first(buffers *all, const uintptr_t *a)
{
    add(all, a[0], a[1]);
}

static void buffer_second(buffers *all, const uintptr_t *a)
{
    add(all, a[1], a[2]);
}

static void items(buffers *all, const uintptr_t *a)
{
    add(all, a[0], a[1] * a[2]);
}

static void checked_items(buffers *all, const uintptr_t *a)
{
    add(all, a[0], a[2] * a[3]);
}

static void vector(buffers *all, const uintptr_t *a)
{
    add_vector(all, a[1], (unsigned)a[2]);
}

static void message(buffers *all, const uintptr_t *a)
{
    add_message(all, a[1]);
}

static void messages(buffers *all, const uintptr_t *a)
{
    for (size_t i = 0; i < ob_min((unsigned)a[2], IOV_MAX); i++)
        add_message(all, a[1] + i * sizeof(struct mmsghdr));
}

/* For paths and structs. */
static void small_first(buffers *all, const uintptr_t *a)
{
    add(all, a[0], PATH_MAX);
}

static void small_second(buffers *all, const uintptr_t *a)
{
    add(all, a[1], PATH_MAX);
}

static void small_third(buffers *all, const uintptr_t *a)
{
    add(all, a[2], PATH_MAX);
}

static void small_two(buffers *all, const uintptr_t *a)
{
    small_first(all, a);
    small_second(all, a);
}

static void small_three(buffers *all, const uintptr_t *a)
{
    small_two(all, a);
    small_third(all, a);
}

/* The kernel uses these buffers later, or the call does not name them. */
static void unseen(buffers *all, const uintptr_t *a)
{
    (void)all, (void)a;
    if (!atomic_exchange(&has_lost_sight, true) && ob_pager_may_cover(pager, 0, SIZE_MAX))
        ob_pager_keep(pager, 0, SIZE_MAX);
}

static shape *shape_of(long number)
{
    switch (number) {
    case SYS_read:
    case SYS_write:
    case SYS_pread64:
    case SYS_pwrite64:
    case SYS_recvfrom:
    case SYS_sendto:
    case SYS_getdents64:
        return buffer_second;
    case SYS_readv:
    case SYS_writev:
    case SYS_preadv:
    case SYS_pwritev:
    case SYS_preadv2:
    case SYS_pwritev2:
    case SYS_vmsplice:
    case SYS_process_vm_readv:
    case SYS_process_vm_writev:
        return vector;
    case SYS_recvmsg:
    case SYS_sendmsg:
        return message;
    case SYS_recvmmsg:
    case SYS_sendmmsg:
        return messages;
    case SYS_getrandom:
    case SYS_mlock:
        return buffer_first;
    case SYS_io_submit:
    case SYS_IO_URING_SETUP ... SYS_IO_URING_REGISTER:
        return unseen;
    default:
        return small_three;
    }
}

static void numbered(buffers *all, const uintptr_t *a)
{
    shape_of((long)a[0])(all, a + 1);
}

/* ---- The hooks ---- */

/* The bounds of this library's code, which the linker defines. */
extern const char own_start[] __asm__("__ehdr_start") __attribute__((visibility("hidden")));
extern const char own_end[] __asm__("__etext") __attribute__((visibility("hidden")));

/* Our own calls use no paged memory, and may hold the pager's locks. */
static bool is_own(const ob_hooked_call *call)
{
    return (uintptr_t)call->caller - (uintptr_t)own_start < (uintptr_t)own_end - (uintptr_t)own_start;
}

/* The C library aborts if it cannot wait on a lock's word, which it may do at any time. The condition variables that go
 * with a mutex mostly lie beside it; their own functions have two versions, which a hook could confuse. */
static bool on_lock(ob_hooked_call *call)
{
    enum { NEARBY = 512 };
    if (ob_unlikely(ob_pager_may_cover(pager, call->arguments[0], 1)) && !is_own(call))
        ob_pager_keep_pages(pager, call->arguments[0] - NEARBY, 2 * (size_t)NEARBY);
    return false;
}

static bool follow(ob_hooked_call *call, shape *find_buffers)
{
    if (is_own(call))
        return false;
    buffers all = {0};
    find_buffers(&all, call->arguments);
    return forward(call, &all);
}

// clang-format off
#define SHAPES(EACH) \
    EACH(buffer_first) EACH(buffer_second) EACH(items) EACH(checked_items) EACH(vector) EACH(message) EACH(messages) \
    EACH(small_first) EACH(small_second) EACH(small_third) EACH(small_two) EACH(small_three) EACH(unseen) EACH(numbered)
// clang-format on
#define DEFINE_HOOK(shape)                                                                                             \
    static bool on_##shape(ob_hooked_call *call)                                                                       \
    {                                                                                                                  \
        return follow(call, shape);                                                                                    \
    }
SHAPES(DEFINE_HOOK)

#define HOOK(name, shape)                                                                                              \
    {                                                                                                                  \
        name, OB_HOOK_LIBC, on_##shape                                                                                 \
    }
#define WITH_64(name, shape) HOOK(name, shape), HOOK(name "64", shape)

// clang-format off
static const ob_hook hooks[] = {
    HOOK("read", buffer_second), HOOK("write", buffer_second), WITH_64("pread", buffer_second),
    WITH_64("pwrite", buffer_second), HOOK("recv", buffer_second), HOOK("recvfrom", buffer_second),
    HOOK("send", buffer_second), HOOK("sendto", buffer_second), HOOK("__read_chk", buffer_second),
    HOOK("__pread_chk", buffer_second), HOOK("__pread64_chk", buffer_second), HOOK("__recv_chk", buffer_second),
    HOOK("__recvfrom_chk", buffer_second), HOOK("mq_send", buffer_second), HOOK("mq_receive", buffer_second),

    HOOK("fread", items), HOOK("fwrite", items), HOOK("fread_unlocked", items), HOOK("fwrite_unlocked", items),
    HOOK("__fread_chk", checked_items), HOOK("__fread_unlocked_chk", checked_items),

    HOOK("readv", vector), HOOK("writev", vector), WITH_64("preadv", vector), WITH_64("pwritev", vector),
    HOOK("preadv2", vector), HOOK("pwritev2", vector), HOOK("preadv64v2", vector), HOOK("pwritev64v2", vector),
    HOOK("vmsplice", vector), HOOK("process_vm_readv", vector), HOOK("process_vm_writev", vector),
    HOOK("recvmsg", message), HOOK("sendmsg", message), HOOK("recvmmsg", messages), HOOK("sendmmsg", messages),

    HOOK("getrandom", buffer_first), HOOK("getentropy", buffer_first), HOOK("mlock", buffer_first),
    HOOK("getcwd", buffer_first),

    WITH_64("open", small_first), WITH_64("fopen", small_first), WITH_64("openat", small_second),
    WITH_64("stat", small_two), WITH_64("lstat", small_two), WITH_64("fstat", small_second),
    WITH_64("fstatat", small_three), HOOK("access", small_first), HOOK("unlink", small_first),
    HOOK("mkdir", small_first), HOOK("rename", small_two), HOOK("readlink", small_two), HOOK("pipe", small_first),
    HOOK("pipe2", small_first), HOOK("poll", small_first), HOOK("nanosleep", small_two), HOOK("uname", small_first),
    HOOK("getrusage", small_second), HOOK("waitpid", small_second), HOOK("ioctl", small_third),

    HOOK("pthread_mutex_lock", lock), HOOK("pthread_mutex_timedlock", lock), HOOK("pthread_mutex_clocklock", lock),
    HOOK("pthread_rwlock_rdlock", lock), HOOK("pthread_rwlock_wrlock", lock), HOOK("pthread_barrier_wait", lock),
    HOOK("sem_wait", lock), HOOK("sem_timedwait", lock), HOOK("sem_clockwait", lock), HOOK("mtx_lock", lock),

    WITH_64("aio_read", unseen), WITH_64("aio_write", unseen), WITH_64("lio_listio", unseen),
    HOOK("syscall", numbered),
    {0},
};
// clang-format on
_Static_assert(OB_COUNT(hooks) < OB_MAX_HOOKS, "and one for dlsym");

/* Go makes its system calls itself. Every program of its that calls C exports this function. */
static bool is_go_program(void)
{
    return ob_hook_lookup(RTLD_DEFAULT, "crosscall2") != NULL;
}

/* Not dlopen, whose search depends on who calls it. A library that is opened is hooked at the dlsym that follows. */
bool ob_system_calls_follow(ob_pager *followed)
{
    static const ob_hook *const tables[] = {ob_dlsym_hooks, hooks, NULL};
    pager = followed;
    return !is_go_program() && ob_hooks_install(tables) && !has_lost_sight;
}

static int is_bypassing(struct dl_phdr_info *library, size_t size, void *unused)
{
    (void)size, (void)unused;
    const char *path = library->dlpi_name;
    return strstr(path, "/liburing") != NULL || strstr(path, "/libaio") != NULL || strstr(path, "/libibverbs") != NULL;
}

bool ob_system_calls_may_bypass(void)
{
    return dl_iterate_phdr(is_bypassing, NULL) != 0;
}
