/* What tools use. No profiler is ever attached. */
#include "driver.h"

CUresult cuProfilerStart(void);
CUresult cuProfilerStop(void);

CUresult cuProfilerStart(void)
{
    TD_ENTER_CONTEXT(context);
    return CUDA_SUCCESS;
}

CUresult cuProfilerStop(void)
{
    return cuProfilerStart();
}
