/* Hooks on the calls that take pages away. */
#include <sys/mman.h>
#include <sys/shm.h>
#include <sys/syscall.h>
#include <unistd.h>

#include "base/compiler.h"
#include "memwatch/events.h"
#include "memwatch/hooks.h"
#include "memwatch/mappings.h"

enum { ADVICE_DONTNEED_LOCKED = 24, ADVICE_GUARD_INSTALL = 102 }; /* Older headers lack them. */

static bool report(const ob_hooked_call *call, uintptr_t address, size_t size)
{
    ob_events_publish(OB_MEMORY_UNMAPPING, address, size, call->hook->name);
    return false;
}

static bool on_munmap(ob_hooked_call *call)
{
    return report(call, call->arguments[0], ob_align_up(call->arguments[1], ob_page_size()));
}

static bool on_mmap(ob_hooked_call *call)
{
    return (call->arguments[3] & MAP_FIXED) && on_munmap(call);
}

static bool on_madvise(ob_hooked_call *call)
{
    int advice = (int)call->arguments[2];
    return (advice == MADV_DONTNEED || advice == MADV_FREE || advice == MADV_REMOVE ||
            advice == ADVICE_DONTNEED_LOCKED || advice == ADVICE_GUARD_INSTALL) &&
           on_munmap(call);
}

static bool on_mremap(ob_hooked_call *call)
{
    uintptr_t address = call->arguments[0], flags = call->arguments[3];
    size_t before = ob_align_up(call->arguments[1], ob_page_size());
    size_t after = ob_align_up(call->arguments[2], ob_page_size());
    if (flags & MREMAP_FIXED)
        report(call, call->arguments[4], after);
    if (flags & MREMAP_MAYMOVE)
        return report(call, address, before);
    return after < before && report(call, address + after, before - after);
}

static bool on_brk(ob_hooked_call *call)
{
    uintptr_t wanted = call->arguments[0], now = (uintptr_t)sbrk(0);
    return wanted != 0 && wanted < now && report(call, wanted, now - wanted);
}

static bool on_sbrk(ob_hooked_call *call)
{
    uintptr_t change = call->arguments[0];
    return (intptr_t)change < 0 && report(call, (uintptr_t)sbrk(0) + change, -change);
}

static bool on_shmdt(ob_hooked_call *call)
{
    uintptr_t address = call->arguments[0];
    ob_mappings segment;
    return address != UINTPTR_MAX && ob_mappings_find(address, address + 1, &segment) && !segment.unshared &&
           report(call, address, segment.end - address);
}

static bool on_shmat(ob_hooked_call *call)
{
    struct shmid_ds segment;
    return (call->arguments[2] & SHM_REMAP) && shmctl((int)call->arguments[0], IPC_STAT, &segment) == 0 &&
           report(call, call->arguments[1] & ~(ob_page_size() - 1), ob_align_up(segment.shm_segsz, ob_page_size()));
}

/* The way to a call or an advice that the C library does not know yet. */
static bool on_syscall(ob_hooked_call *call)
{
    const uintptr_t *a = call->arguments;
    ob_hooked_call inner = {.arguments = {a[1], a[2], a[3]}, .hook = call->hook};
    return a[0] == SYS_madvise ? on_madvise(&inner) : a[0] == SYS_shmat && on_shmat(&inner);
}

const ob_hook ob_unmap_hooks[] = {
    {"munmap", OB_HOOK_LIBC, on_munmap},
    {"mmap", OB_HOOK_LIBC, on_mmap},
    {"mmap64", OB_HOOK_LIBC, on_mmap},
    {"madvise", OB_HOOK_LIBC, on_madvise},
    {"mremap", OB_HOOK_LIBC, on_mremap},
    {"brk", OB_HOOK_LIBC, on_brk},
    {"sbrk", OB_HOOK_LIBC, on_sbrk},
    {"shmat", OB_HOOK_LIBC, on_shmat},
    {"shmdt", OB_HOOK_LIBC, on_shmdt},
    {"syscall", OB_HOOK_LIBC, on_syscall},
    {0},
};

bool ob_memory_install_hooks(void)
{
    static const ob_hook *const tables[] = {ob_dlopen_hooks, ob_dlsym_hooks, ob_unmap_hooks, ob_cuda_hooks, NULL};
    return ob_hooks_install(tables);
}
