/* Finding functions and error texts, and what works before cuInit. */
#include <cudaTypedefs.h>
#include <dlfcn.h>

#include "contract.h"

static const struct {
    const char *name;
    int version;
    bool per_thread;
    const char *symbol;
} entry_points[] = {
#include "entry_points.inc"
};

static void *found(const char *name, int version, cuuint64_t flags)
{
    void *address = (void *)1;
    OK(cuGetProcAddress(name, &address, version, flags, NULL));
    return address;
}

static void *exported(const char *symbol)
{
    return dlsym(dlopen("libcuda.so.1", RTLD_NOW | RTLD_NOLOAD), symbol);
}

static const char *symbol_at(void *address)
{
    Dl_info place;
    return address != NULL && dladdr(address, &place) != 0 && place.dli_sname != NULL ? place.dli_sname : "no symbol";
}

CONTRACT_BEFORE_INIT(every_version_of_a_function_is_its_exported_symbol)
{
    int present = 0;
    for (size_t i = 0; i < OB_COUNT(entry_points); i++) {
        cuuint64_t flags = entry_points[i].per_thread ? CU_GET_PROC_ADDRESS_PER_THREAD_DEFAULT_STREAM
                                                      : CU_GET_PROC_ADDRESS_LEGACY_STREAM;
        void *address = found(entry_points[i].name, entry_points[i].version, flags);
        note("at %d, %s, not %s", entry_points[i].version, symbol_at(address), entry_points[i].symbol);
        HOLDS(address == exported(entry_points[i].symbol));
        present += address != NULL;
    }
    WITHIN(present, 150, OB_COUNT(entry_points));
}

CONTRACT_OF_OUTBOARD(every_function_is_exported)
{
    for (size_t i = 0; i < OB_COUNT(entry_points); i++) {
        note("%s", entry_points[i].symbol);
        if (entry_points[i].version >= 3020) /* older ones may have 32-bit addresses */
            HOLDS(exported(entry_points[i].symbol) != NULL);
    }
}

CONTRACT_BEFORE_INIT(lookup_picks_by_version_and_flag)
{
    const cuuint64_t per_thread = CU_GET_PROC_ADDRESS_PER_THREAD_DEFAULT_STREAM;
    EQUAL(found("cuMemAlloc", 13000, 0), exported("cuMemAlloc_v2"));
    EQUAL(found("cuCtxGetDevice", 12090, 0), exported("cuCtxGetDevice"));
    EQUAL(found("cuCtxGetDevice", 13000, 0), exported("cuCtxGetDevice_v2"));
    EQUAL(found("cuCtxSynchronize", 13000, 0), exported("cuCtxSynchronize_v2"));
    EQUAL(found("cuGetProcAddress", 11030, 0), exported("cuGetProcAddress"));
    EQUAL(found("cuGetProcAddress", 12000, 0), exported("cuGetProcAddress_v2"));
    EQUAL(found("cuLaunchKernel", 13000, 0), exported("cuLaunchKernel"));
    EQUAL(found("cuLaunchKernel", 13000, per_thread), exported("cuLaunchKernel_ptsz"));
    EQUAL(found("cuMemcpyHtoD", 13000, per_thread), exported("cuMemcpyHtoD_v2_ptds"));
    EQUAL(found("cuMemAlloc", 13000, per_thread), exported("cuMemAlloc_v2"));

    void *address = &address;
    CUdriverProcAddressQueryResult status;
    OK(cuGetProcAddress("cuNoSuchFunction", &address, 13000, 0, &status));
    EQUAL(address, NULL);
    EQUAL(status, CU_GET_PROC_ADDRESS_SYMBOL_NOT_FOUND);
    address = &address;
    OK(cuGetProcAddress("cuLibraryLoadData", &address, 11080, 0, &status));
    EQUAL(address, NULL);
    EQUAL(status, CU_GET_PROC_ADDRESS_VERSION_NOT_SUFFICIENT);
    OK(cuGetProcAddress("cuInit", &address, 2000, 0, &status));
    EQUAL(status, CU_GET_PROC_ADDRESS_SUCCESS);
    RETURNS(cuGetProcAddress("cuInit", &address, 99000, 0, &status), CUDA_ERROR_INVALID_VALUE);
}

CONTRACT_BEFORE_INIT(little_works_before_init)
{
    int number = 0;
    CUcontext context;
    CUdeviceptr address;
    RETURNS(cuDeviceGetCount(&number), CUDA_ERROR_NOT_INITIALIZED);
    RETURNS(cuCtxGetCurrent(&context), CUDA_ERROR_NOT_INITIALIZED);
    RETURNS(cuMemAlloc(&address, 4), CUDA_ERROR_NOT_INITIALIZED);
    OK(cuDriverGetVersion(&number));
    WITHIN(number, 13000, 98000);

    const char *text = NULL;
    OK(cuGetErrorName(CUDA_ERROR_ILLEGAL_ADDRESS, &text));
    SAME_TEXT(text, "CUDA_ERROR_ILLEGAL_ADDRESS");
    OK(cuGetErrorString(CUDA_ERROR_OUT_OF_MEMORY, &text));
    SAME_TEXT(text, "out of memory");
    RETURNS(cuGetErrorString((CUresult)12345, &text), CUDA_ERROR_INVALID_VALUE);
    EQUAL(text, NULL);

    RETURNS(cuInit(1), CUDA_ERROR_INVALID_VALUE);
    OK(cuInit(0));
    OK(cuInit(0));
    RETURNS(cuMemAlloc(&address, 4), CUDA_ERROR_INVALID_CONTEXT);
    RETURNS(cuStreamSynchronize(NULL), CUDA_ERROR_INVALID_CONTEXT);
}

CONTRACT(per_thread_variants_use_the_threads_stream)
{
    const cuuint64_t per_thread = CU_GET_PROC_ADDRESS_PER_THREAD_DEFAULT_STREAM;
    PFN_cuStreamGetId_v12000_ptsz get_id = found("cuStreamGetId", 13000, per_thread);
    PFN_cuMemsetD32_v7000_ptds set = found("cuMemsetD32", 13000, per_thread);
    PFN_cuMemcpyDtoH_v7000_ptds download = found("cuMemcpyDtoH", 13000, per_thread);
    unsigned long long legacy = 0, own = 0, id = 0;
    OK(cuStreamGetId(NULL, &legacy));
    OK(cuStreamGetId(CU_STREAM_PER_THREAD, &own));
    HOLDS(legacy != own);
    OK(get_id(NULL, &id));
    EQUAL(id, own);
    OK(get_id(CU_STREAM_LEGACY, &id));
    EQUAL(id, legacy);

    /* The legacy stream would wait for this blocking one; the thread's own does not. */
    CUdeviceptr word = device_words(1);
    uint32_t got = 0;
    close_gate(new_stream(CU_STREAM_DEFAULT));
    OK(set(word, 7, 1));
    OK(download(&got, word, sizeof got));
    open_gate();
    EQUAL(got, 7);
    OK(cuCtxSynchronize());
}
