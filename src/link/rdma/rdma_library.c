#include "link/rdma/rdma_library.h"

#include <dlfcn.h>
#include <pthread.h>
#include <stdbool.h>
#include <stdio.h>
#include <string.h>

struct ob_rdma_library ob_rdma;

enum { FORK_UNNEEDED = 2 }; /* IBV_FORK_UNNEEDED, which older headers lack */

static char load_failure[256];
static int guard_failure;

/* Before Linux 5.13, a parent that writes after a fork may get a new page while the device keeps the old one. The cure
 * of libibverbs is to keep registered pages from the child. That suits its queues, but a child needs the program's
 * memory, which is therefore copied instead. */
int ob_rdma_guard_against_forks(void)
{
    ob_rdma.may_pin_programs_pages =
        ob_rdma.ibv_is_fork_initialized != NULL && ob_rdma.ibv_is_fork_initialized() == FORK_UNNEEDED;
    return ob_rdma.may_pin_programs_pages ? 0 : ob_rdma.ibv_fork_init();
}

static void load(void)
{
    /* Its dependency, libibverbs, is searched through the same handle. */
    void *library = dlopen("librdmacm.so.1", RTLD_NOW | RTLD_LOCAL);
    bool complete = library != NULL;
#define FIND(name) complete = complete && (ob_rdma.name = dlsym(library, #name)) != NULL;
    OB_RDMA_FUNCTIONS(FIND)
    if (!complete) {
        snprintf(load_failure, sizeof load_failure, "%s", dlerror());
        return;
    }
    ob_rdma.ibv_is_fork_initialized = dlsym(library, "ibv_is_fork_initialized");
    guard_failure = ob_rdma_guard_against_forks();
}

ob_status ob_rdma_load(ob_error *error)
{
    static pthread_once_t once = PTHREAD_ONCE_INIT;
    pthread_once(&once, load);
    if (load_failure[0] != '\0')
        return ob_error_set(error, OB_SYSTEM,
                            "rdma:// needs rdma-core (%s); install librdmacm1 and ibverbs-providers, or use tcp://",
                            load_failure);
    int count = 0;
    struct ibv_device **devices = ob_rdma.ibv_get_device_list(&count);
    if (devices != NULL)
        ob_rdma.ibv_free_device_list(devices);
    if (devices == NULL || count == 0)
        return ob_error_set(error, OB_SYSTEM,
                            "this machine has no RDMA device; check `rdma link` (a container also needs "
                            "/dev/infiniband), or use tcp://");
    if (guard_failure != 0) /* the program has registered memory already */
        return ob_error_set(error, OB_SYSTEM,
                            "cannot protect RDMA from a fork (%s); set RDMAV_FORK_SAFE=1, or use Linux 5.13 or later",
                            strerror(guard_failure));
    return OB_OK;
}
