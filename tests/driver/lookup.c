/* Finding error texts and entry points. These work before cuInit. */
#include "tables.h"

static CUresult describe(CUresult code, bool by_name, const char **text)
{
    TD_VALID(text != NULL);
    const td_error *error = td_errors;
    while (error->name != NULL && error->code != code)
        error++;
    *text = by_name ? error->name : error->text;
    return *text != NULL ? CUDA_SUCCESS : CUDA_ERROR_INVALID_VALUE;
}

CUresult cuGetErrorName(CUresult code, const char **name)
{
    return describe(code, true, name);
}

CUresult cuGetErrorString(CUresult code, const char **text)
{
    return describe(code, false, text);
}

CUresult cuGetProcAddress_v2(const char *name, void **address, int version, cuuint64_t flags,
                             CUdriverProcAddressQueryResult *status)
{
    TD_VALID(name != NULL && address != NULL && version <= td_driver_version());
    TD_VALID(flags <= CU_GET_PROC_ADDRESS_PER_THREAD_DEFAULT_STREAM);
    CUdriverProcAddressQueryResult result = CU_GET_PROC_ADDRESS_SYMBOL_NOT_FOUND;
    const td_entry_point *best = NULL;
    for (const td_entry_point *entry = td_entry_points; entry->name != NULL; entry++) {
        if (strcmp(entry->name, name) != 0)
            continue;
        if (entry->version > version)
            result = CU_GET_PROC_ADDRESS_VERSION_NOT_SUFFICIENT;
        else if (!entry->per_thread || flags == CU_GET_PROC_ADDRESS_PER_THREAD_DEFAULT_STREAM)
            best = entry;
    }
    *address = best != NULL ? best->address : NULL;
    if (best != NULL)
        result = *address != NULL ? CU_GET_PROC_ADDRESS_SUCCESS : CU_GET_PROC_ADDRESS_SYMBOL_NOT_FOUND;
    if (status != NULL)
        *status = result;
    return CUDA_SUCCESS;
}

#undef cuGetProcAddress
CUresult cuGetProcAddress(const char *name, void **address, int version, cuuint64_t flags)
{
    return cuGetProcAddress_v2(name, address, version, flags, NULL);
}
