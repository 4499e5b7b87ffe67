#include "link/rdma_library.h"

#include <dlfcn.h>
#include <pthread.h>
#include <stdbool.h>
#include <stdio.h>

struct ob_rdma_library ob_rdma;

static char load_failure[256];

static void load(void)
{
    /* Its dependency, libibverbs, is searched through the same handle. */
    void *library = dlopen("librdmacm.so.1", RTLD_NOW | RTLD_LOCAL);
    bool complete = library != NULL;
#define FIND(name) complete = complete && (ob_rdma.name = dlsym(library, #name)) != NULL;
    OB_RDMA_FUNCTIONS(FIND)
    if (!complete)
        snprintf(load_failure, sizeof load_failure, "%s", dlerror());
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
    return OB_OK;
}
