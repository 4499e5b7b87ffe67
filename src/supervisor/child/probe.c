/* The child that tries the driver. Its messages follow the words "no GPU on the server:". */
#include <cuda.h>
#include <dlfcn.h>
#include <stdlib.h>
#include <unistd.h>

#include "base/fd.h"
#include "server/core/driver.h"
#include "server/core/gauge.h"
#include "supervisor/child/child.h"
#include "supervisor/process/own_shims.h"
#include "supervisor/process/spawn.h"

#define FIND(driver, function) ((__typeof__(&(function)))dlsym(driver, #function))
#define DRIVER_CURE "install NVIDIA's driver there, or name it with `outboard serve --driver PATH`"

static const char *error_name(void *driver, CUresult result)
{
    const char *name = NULL;
    if (FIND(driver, cuGetErrorName) != NULL)
        FIND(driver, cuGetErrorName)(result, &name);
    return name != NULL ? name : "an unknown error";
}

static ob_status describe_gpus(void *driver, int count, int version, ob_error *answer)
{
    char name[256] = "unnamed";
    if (FIND(driver, cuDeviceGetName) != NULL)
        FIND(driver, cuDeviceGetName)(name, sizeof name - 1, 0);
    return ob_error_set(answer, OB_OK, "%d GPU%s (%s%s), CUDA %d.%d", count, count == 1 ? "" : "s", name,
                        count == 1 ? "" : ", ...", version / 1000, version % 1000 / 10);
}

static ob_status try_driver(const char *driver_path, ob_error *answer)
{
    void *driver = dlopen(driver_path, RTLD_NOW | RTLD_LOCAL);
    if (driver == NULL)
        return ob_error_set(answer, OB_NO_GPU, "its driver does not load (%.250s); " DRIVER_CURE, dlerror());
    Dl_info found;
    if (FIND(driver, cuDeviceGetCount) == NULL || dladdr(dlsym(driver, "cuInit"), &found) == 0)
        return ob_error_set(answer, OB_NO_GPU, "%.250s is not a CUDA driver; " DRIVER_CURE, driver_path);
    if (ob_own_shims_include(found.dli_fname))
        return ob_error_set(answer, OB_NO_GPU, "%.200s is Outboard's own client, not a driver; " DRIVER_CURE,
                            found.dli_fname);

    int count = 0, version = 0;
    if (FIND(driver, cuDriverGetVersion) != NULL && FIND(driver, cuDriverGetVersion)(&version) == CUDA_SUCCESS &&
        ob_driver_check_version(version, answer) != OB_OK)
        return answer->status;
    CUresult result = FIND(driver, cuInit)(0);
    if (result == CUDA_SUCCESS)
        result = FIND(driver, cuDeviceGetCount)(&count);
    if (result == CUDA_ERROR_NO_DEVICE || (result == CUDA_SUCCESS && count == 0))
        return ob_error_set(answer, OB_NO_GPU,
                            "its driver finds no device; check `nvidia-smi` and CUDA_VISIBLE_DEVICES there");
    if (result != CUDA_SUCCESS)
        return ob_error_set(answer, OB_NO_GPU, "its driver fails to start with %s (%d); check `nvidia-smi` there",
                            error_name(driver, result), result);
    return describe_gpus(driver, count, version, answer);
}

/* nvidia-smi numbers all GPUs in the order of the bus, so NVML's slow start is needed only when some are hidden. */
static void list_gpus(const char *driver_path, ob_gpu_list *list)
{
    ob_gauge_locate(driver_path);
    if (ob_driver_load(driver_path, NULL) != OB_OK)
        return;
    for (; list->count < OB_MAX_GPUS && ob_device_name((int)list->count, list->gpus[list->count].name); list->count++) {
        ob_gpu *gpu = &list->gpus[list->count];
        bool is_whole_list = getenv("CUDA_VISIBLE_DEVICES") == NULL && gpu->name[0] == 'G';
        if (is_whole_list || !ob_gauge_number(gpu->name, &gpu->number))
            gpu->number = (unsigned)list->count;
    }
}

void ob_child_probe(const char *driver_path)
{
    ob_probe_answer answer = {0};
    if (getenv("CUDA_VISIBLE_DEVICES") == NULL)
        setenv("CUDA_DEVICE_ORDER", "PCI_BUS_ID", 1);
    if (try_driver(driver_path, &answer.result) == OB_OK)
        list_gpus(driver_path, &answer.gpus);
    _exit(ob_fd_send(OB_CHILD_CHANNEL_FD, &answer, sizeof answer, OB_NO_DEADLINE) == OB_OK ? EXIT_SUCCESS
                                                                                           : EXIT_FAILURE);
}
