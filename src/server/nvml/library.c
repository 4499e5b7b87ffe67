#include "server/nvml/library.h"

#include <dlfcn.h>

#include "base/log.h"
#include "server/core/gauge.h"
#include "server/nvml/view.h"

static void *library;
static long initializations;

void ob_nvml_library_open(const char *driver_path)
{
    library = ob_gauge_open_library(driver_path);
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

void *ob_nvml_library_find_real(const char *name)
{
    return dlsym(library, name);
}

void *ob_nvml_library_find(const char *name)
{
    void *real = ob_nvml_library_find_real(name);
    return real != NULL ? ob_nvml_view_substitute(name, real) : NULL;
}
