#include "server/core/driver.h"

#include <dlfcn.h>
#include <fcntl.h>
#include <string.h>
#include <sys/file.h>

#include "job/gpus.h"
#include "server/core/worker_config.h"

/* A launch needs its kernel's parameters, and cuFuncGetParamInfo came with this version. Of what is newer, a worker
 * itself calls only what parks a session, and can do without. */
enum { OLDEST_CUDA = 12040, OLDEST_DRIVER = 550 };

ob_driver_functions ob_driver;

static CUresult missing_function(void)
{
    return CUDA_ERROR_NOT_SUPPORTED;
}

static void *find(void *library, const char *name)
{
    void *function = dlsym(library, name);
    return function != NULL ? function : (void *)missing_function;
}

ob_status ob_driver_check_version(int version, ob_error *error)
{
    if (version >= OLDEST_CUDA)
        return OB_OK;
    return ob_error_set(error, OB_NO_GPU,
                        "its driver has CUDA %d.%d, which is too old to launch kernels through Outboard; upgrade "
                        "NVIDIA's driver there to %d (CUDA %d.%d) or newer",
                        version / 1000, version % 1000 / 10, OLDEST_DRIVER, OLDEST_CUDA / 1000,
                        OLDEST_CUDA % 1000 / 10);
}

/* For this process's life. supervisor/cache/jit_cache.c says why. */
static void hold_jit_cache(void)
{
    int folder = open(ob_worker_config_get()->jit_cache, O_RDONLY | O_DIRECTORY | O_CLOEXEC);
    if (folder >= 0)
        flock(folder, LOCK_SH | LOCK_NB);
}

ob_status ob_driver_load(const char *path, ob_error *error)
{
    hold_jit_cache();
    void *library = dlopen(path, RTLD_NOW | RTLD_LOCAL);
    if (library == NULL)
        return ob_error_set(error, OB_NO_GPU, "cannot load the CUDA driver (%s); install it, or name it with --driver",
                            dlerror());
#define OB_FIND(name) ob_driver.name = find(library, #name);
    OB_DRIVER_FUNCTIONS(OB_FIND)
#undef OB_FIND
    int version;
    return ob_driver.cuDriverGetVersion(&version) == CUDA_SUCCESS ? ob_driver_check_version(version, error) : OB_OK;
}

bool ob_device_name(int device, char *name)
{
    CUuuid own, whole;
    if (ob_driver.cuDeviceGetUuid_v2(&own, device) != CUDA_SUCCESS ||
        ob_driver.cuDeviceGetUuid(&whole, device) != CUDA_SUCCESS)
        return false;
    memcpy(name, ob_gpu_name_of(own.bytes, memcmp(&own, &whole, sizeof own) != 0).text, OB_GPU_NAME_SIZE);
    return true;
}

CUstreamCaptureMode ob_driver_relax_mode(void)
{
    CUstreamCaptureMode mode = CU_STREAM_CAPTURE_MODE_RELAXED;
    ob_driver.cuThreadExchangeStreamCaptureMode(&mode);
    return mode;
}

void ob_driver_restore_mode(CUstreamCaptureMode mode)
{
    ob_driver.cuThreadExchangeStreamCaptureMode(&mode);
}
