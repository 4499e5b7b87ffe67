#include "client/process/proc_address.h"

#include "base/log.h"
#include "client/process/start.h"
#include "generated/client_calls.h"

enum { VERSION_MAJOR = 1000, VERSION_MINOR = 10 };

static size_t first_form_of(const char *name)
{
    size_t low = 0, high = ob_procedure_count;
    while (low < high) {
        size_t middle = (low + high) / 2;
        if (strcmp(ob_procedures[middle].name, name) < 0)
            low = middle + 1;
        else
            high = middle;
    }
    return low;
}

/* A runtime works with any driver of its own major version, and finds out by asking for functions that it can do
 * without. Only a later major version is the end of it. */
static void explain_newer_runtime(int version)
{
    static atomic_flag said = ATOMIC_FLAG_INIT;
    int driver = ob_driver.version;
    if (version / VERSION_MAJOR <= driver / VERSION_MAJOR || atomic_flag_test_and_set(&said))
        return;
    if (driver == CUDA_VERSION)
        ob_log("this program needs CUDA %d, but this Outboard supports only %d.%d; upgrade Outboard, or use a build of "
               "the program for CUDA %d",
               version / VERSION_MAJOR, driver / VERSION_MAJOR, driver % VERSION_MAJOR / VERSION_MINOR,
               driver / VERSION_MAJOR);
    else
        ob_log(
            "this program needs CUDA %d, but the driver on %s supports only %d.%d; upgrade that driver, or use a build "
            "of the program for CUDA %d",
            version / VERSION_MAJOR, ob_driver.oldest_server, driver / VERSION_MAJOR,
            driver % VERSION_MAJOR / VERSION_MINOR, driver / VERSION_MAJOR);
}

CUresult ob_cuGetProcAddress_v2(ob_thread *thread, const char *symbol, void **pfn, int cudaVersion, cuuint64_t flags,
                                CUdriverProcAddressQueryResult *symbolStatus)
{
    if (symbol == NULL || pfn == NULL || flags > CU_GET_PROC_ADDRESS_PER_THREAD_DEFAULT_STREAM)
        return CUDA_ERROR_INVALID_VALUE;
    *pfn = NULL;
    /* Without a server the functions are still handed out, so that cuInit can report what is wrong. */
    if (ob_connect(thread) == CUDA_SUCCESS && cudaVersion > ob_driver.version) {
        explain_newer_runtime(cudaVersion);
        return CUDA_ERROR_INVALID_VALUE;
    }

    CUdriverProcAddressQueryResult status = CU_GET_PROC_ADDRESS_SYMBOL_NOT_FOUND;
    for (size_t i = first_form_of(symbol); i < ob_procedure_count && strcmp(ob_procedures[i].name, symbol) == 0; i++) {
        const ob_procedure *form = &ob_procedures[i];
        if (form->since <= cudaVersion)
            *pfn = flags == CU_GET_PROC_ADDRESS_PER_THREAD_DEFAULT_STREAM ? form->per_thread : form->plain;
        status = *pfn != NULL ? CU_GET_PROC_ADDRESS_SUCCESS : CU_GET_PROC_ADDRESS_VERSION_NOT_SUFFICIENT;
    }
    if (symbolStatus != NULL)
        *symbolStatus = status;
    return CUDA_SUCCESS;
}

CUresult ob_cuGetProcAddress(ob_thread *thread, const char *symbol, void **pfn, int cudaVersion, cuuint64_t flags)
{
    /* Having no status to give, this form reports a missing function as an error. */
    CUresult result = ob_cuGetProcAddress_v2(thread, symbol, pfn, cudaVersion, flags, NULL);
    return result == CUDA_SUCCESS && *pfn == NULL ? CUDA_ERROR_NOT_FOUND : result;
}
