/* libnvoptix.so.1. This is all that optixInit calls. */
#include "client/absent/absent.h"

enum { NOT_SUPPORTED = 7800 /* OPTIX_ERROR_NOT_SUPPORTED */ };

static void explain(void)
{
    ob_absent_explain("OptiX", "choose a renderer's CUDA or CPU back end");
}

OB_ABSENT(optixQueryFunctionTable, NOT_SUPPORTED)
