#include "server/nvml/library.h"

#include <dlfcn.h>
#include <limits.h>
#include <stdio.h>
#include <string.h>

#include "base/log.h"

static void *library;
static long initializations;

void ob_nvml_library_open(const char *driver_path)
{
    const char *slash = strrchr(driver_path, '/');
    char path[PATH_MAX];
    snprintf(path, sizeof path, "%.*slibnvidia-ml.so.1", slash == NULL ? 0 : (int)(slash + 1 - driver_path),
             driver_path);
    library = dlopen(path, RTLD_NOW | RTLD_LOCAL);
    if (library == NULL)
        ob_log("cannot load NVML (%s); install it with NVIDIA's driver, beside libcuda.so.1", dlerror());
}

bool ob_nvml_library_is_open(void)
{
    return library != NULL;
}

void ob_nvml_library_count(int change)
{
    if (initializations + change >= 0)
        initializations += change;
}

bool ob_nvml_library_is_initialized(void)
{
    return initializations > 0;
}

void *ob_nvml_library_find(const char *name)
{
    return dlsym(library, name);
}
