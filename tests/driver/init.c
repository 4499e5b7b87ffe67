/* Start-up, settings and fork. */
#include "base/log.h"
#include "driver.h"

_Thread_local bool td_in_host_function;
_Thread_local bool td_per_thread_default;
bool td_any_kernel;
int td_launch_microseconds;

static bool started;
static CUresult start_result = CUDA_ERROR_NOT_INITIALIZED;

int td_setting(const char *name, int fallback, int highest)
{
    const char *text = getenv(name);
    if (text == NULL || *text == '\0')
        return fallback;
    char *end;
    long value = strtol(text, &end, 10);
    if (*end == '\0' && value >= 0 && value <= highest)
        return (int)value;
    ob_log("test driver: %s is '%s'; set it to a number from 0 to %d", name, text, highest);
    return -1;
}

int td_driver_version(void)
{
    return td_setting("OUTBOARD_TEST_DRIVER_VERSION", 13000, 99990);
}

CUresult td_check_started(void)
{
    return start_result == CUDA_SUCCESS ? CUDA_SUCCESS : CUDA_ERROR_NOT_INITIALIZED;
}

CUresult td_check_ready(void)
{
    TD_TRY(td_check_started());
    td_checkpoint_await_unlock();
    return td_in_host_function ? CUDA_ERROR_NOT_PERMITTED : CUDA_SUCCESS;
}

static void before_fork(void)
{
    td_lock();
}

static void in_child(void)
{
    start_result = CUDA_ERROR_NOT_INITIALIZED;
    td_unlock();
}

CUresult cuInit(unsigned flags)
{
    TD_LOCKED();
    TD_VALID(flags == 0);
    if (!started) {
        started = true;
        int any_kernel = td_setting("OUTBOARD_TEST_ANY_KERNEL", 0, 1);
        td_any_kernel = any_kernel == 1;
        td_launch_microseconds = td_setting("OUTBOARD_TEST_LAUNCH_MICROSECONDS", 0, 1000000);
        start_result = any_kernel < 0 || td_launch_microseconds < 0 || td_driver_version() < 0
                           ? CUDA_ERROR_INVALID_VALUE
                           : td_devices_discover();
        pthread_atfork(before_fork, td_unlock, in_child);
    }
    return start_result;
}

CUresult cuDriverGetVersion(int *version)
{
    int configured = td_driver_version();
    TD_VALID(version != NULL && configured >= 0);
    *version = configured;
    return CUDA_SUCCESS;
}
