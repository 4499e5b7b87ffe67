/* Starts as NVIDIA's cuFile does. */
#include <dlfcn.h>

#include "base/compiler.h"

OB_EXPORT int cuFileDriverOpen(void)
{
    int (*start)(unsigned) = dlsym(dlopen("libcuda.so.1", RTLD_NOW), "cuInit");
    return start(0) != 0;
}
