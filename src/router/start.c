/* cuInit, and what a program may ask before it. */
#include <pthread.h>
#include <string.h>

#include "cudart/cufile.h"
#include "router/devices.h"
#include "router/shims.h"

_Atomic bool ob_router_ready;

static pthread_mutex_t starting = PTHREAD_MUTEX_INITIALIZER;
static _Atomic CUresult failure;

CUresult ob_router_refusal(void)
{
    return failure == CUDA_ERROR_DEVICE_UNAVAILABLE ? failure : CUDA_ERROR_NOT_INITIALIZED;
}

/* As with the real driver, a child cannot use CUDA once its parent has. */
static void after_fork_in_child(void)
{
    pthread_mutex_init(&starting, NULL);
    failure = atomic_exchange(&ob_router_ready, false) || failure == CUDA_ERROR_NOT_INITIALIZED
                  ? CUDA_ERROR_NOT_INITIALIZED
                  : CUDA_SUCCESS;
}

__attribute__((constructor)) static void watch_forks(void)
{
    pthread_atfork(NULL, NULL, after_fork_in_child);
}

static void *start_one(void *shim)
{
    return ob_pointer_to(((const ob_shim *)shim)->cuInit(0));
}

/* Side by side, since a driver takes a tenth of a second or more to start. */
static CUresult start_all(void)
{
    pthread_t threads[OB_MAX_SERVERS];
    bool has_thread[OB_MAX_SERVERS] = {false};
    for (int server = 1; server < ob_server_count; server++)
        has_thread[server] = pthread_create(&threads[server], NULL, start_one, &ob_shims[server]) == 0;
    CUresult result = CUDA_SUCCESS;
    for (int server = 0; server < ob_server_count; server++) {
        void *outcome = NULL;
        if (has_thread[server])
            pthread_join(threads[server], &outcome);
        else
            outcome = start_one(&ob_shims[server]);
        result = result != CUDA_SUCCESS ? result : (CUresult)ob_handle_of(outcome);
    }
    return result == CUDA_SUCCESS ? ob_devices_join() : result;
}

CUresult ob_router_cuInit(unsigned int Flags)
{
    ob_cufile_explain_if_caller();
    if (Flags != 0)
        return CUDA_ERROR_INVALID_VALUE;
    pthread_mutex_lock(&starting);
    if (!ob_router_ready && failure == CUDA_SUCCESS) {
        failure = start_all();
        ob_router_ready = failure == CUDA_SUCCESS;
    }
    pthread_mutex_unlock(&starting);
    return failure;
}

/* The oldest driver decides what the program may use. After a failure `*oldest` is still a server to ask. */
static CUresult find_oldest(int *oldest, int *version)
{
    static _Atomic int known_oldest, known_version; /* the runtime asks often, and a lost server must not matter then */
    *version = known_version;
    *oldest = known_oldest;
    if (*version != 0)
        return CUDA_SUCCESS;
    for (int server = 0; server < ob_server_count; server++) {
        int own;
        CUresult result = ob_shims[server].cuDriverGetVersion(&own);
        if (result != CUDA_SUCCESS) {
            *oldest = server;
            return result;
        }
        if (server == 0 || own < *version) {
            *oldest = server;
            *version = own;
        }
    }
    known_oldest = *oldest;
    known_version = *version;
    return CUDA_SUCCESS;
}

CUresult ob_router_cuDriverGetVersion(int *driverVersion)
{
    int oldest, version;
    CUresult result = driverVersion != NULL ? find_oldest(&oldest, &version) : CUDA_ERROR_INVALID_VALUE;
    if (result == CUDA_SUCCESS)
        *driverVersion = version;
    return result;
}

static void *routed_twin(const ob_shim *shim, const void *function)
{
    for (size_t i = 0; i < OB_SHIM_SYMBOLS; i++)
        if (memcmp((const char *)shim + i * sizeof function, &function, sizeof function) == 0)
            return ob_symbols[i].routed;
    return NULL;
}

CUresult ob_router_cuGetProcAddress_v2(const char *symbol, void **pfn, int cudaVersion, cuuint64_t flags,
                                       CUdriverProcAddressQueryResult *symbolStatus)
{
    int oldest, version;
    find_oldest(&oldest, &version);
    CUresult result = ob_shims[oldest].cuGetProcAddress_v2(symbol, pfn, cudaVersion, flags, symbolStatus);
    if (result == CUDA_SUCCESS)
        *pfn = routed_twin(&ob_shims[oldest], *pfn);
    return result;
}

CUresult ob_router_cuGetProcAddress(const char *symbol, void **pfn, int cudaVersion, cuuint64_t flags)
{
    CUresult result = ob_router_cuGetProcAddress_v2(symbol, pfn, cudaVersion, flags, NULL);
    return result == CUDA_SUCCESS && *pfn == NULL ? CUDA_ERROR_NOT_FOUND : result;
}
