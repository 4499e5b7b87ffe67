/* Modules and libraries: loading them, and finding what is in them. */
#include "client/kernel/images.h"
#include "client/kernel/load.h"
#include "client/memory/managed.h"
#include "client/memory/mirror.h"
#include "client/model/function.h"
#include "client/session/file.h"
#include "client/session/records.h"
#include "generated/client_calls.h"

typedef struct load_request {
    unsigned option_count;
    CUjit_option *keys;
    void **values;
    CUmodule *module; /* or, if null: */
    CUlibrary *library;
} load_request;

static CUresult load(ob_thread *thread, const load_request *request, const void *image, size_t limit)
{
    if (image == NULL || (request->module == NULL && request->library == NULL))
        return CUDA_ERROR_INVALID_VALUE;
    ob_jit jit;
    ob_images images = {0};
    ob_handle handle = 0;
    CUresult result = ob_jit_pack(thread, request->option_count, request->keys, request->values, &jit);
    if (result == CUDA_SUCCESS)
        result = ob_images_send(thread, image, limit, &images);
    if (result == CUDA_SUCCESS)
        result = ob_load(thread, &images.list, images.count, &images.digest, &jit, request->module != NULL, &handle);
    ob_buffer_free(&jit.symbols);
    ob_buffer_free(&images.list);
    if (result == CUDA_SUCCESS && request->module != NULL)
        *request->module = ob_pointer_to(handle);
    else if (result == CUDA_SUCCESS)
        *request->library = ob_pointer_to(handle);
    return result;
}

static CUresult load_file(ob_thread *thread, const load_request *request, const char *path)
{
    ob_buffer contents = {0};
    CUresult result = ob_file_read(path, &contents);
    if (result == CUDA_SUCCESS)
        result = load(thread, request, contents.bytes, contents.size + 1);
    ob_buffer_free(&contents);
    return result;
}

CUresult ob_cuModuleLoadDataEx(ob_thread *thread, CUmodule *module, const void *image, unsigned int numOptions,
                               CUjit_option *options, void **optionValues)
{
    return load(thread, &(load_request){numOptions, options, optionValues, module, NULL}, image, OB_MAX_COMMAND);
}

CUresult ob_cuModuleLoad(ob_thread *thread, CUmodule *module, const char *fname)
{
    return load_file(thread, &(load_request){.module = module}, fname);
}

/* Library options are left behind: each speaks of this process's memory. */
static bool are_library_options(const CUlibraryOption *options, void *const *values, unsigned count)
{
    (void)values; /* may be null: cuBLAS gives none */
    for (unsigned i = 0; i < count; i++)
        if (options == NULL || (unsigned)options[i] >= CU_LIBRARY_NUM_OPTIONS)
            return false;
    return true;
}

CUresult ob_cuLibraryLoadData(ob_thread *thread, CUlibrary *library, const void *code, CUjit_option *jitOptions,
                              void **jitOptionsValues, unsigned int numJitOptions, CUlibraryOption *libraryOptions,
                              void **libraryOptionValues, unsigned int numLibraryOptions)
{
    if (!are_library_options(libraryOptions, libraryOptionValues, numLibraryOptions))
        return CUDA_ERROR_INVALID_VALUE;
    return load(thread, &(load_request){numJitOptions, jitOptions, jitOptionsValues, NULL, library}, code,
                OB_MAX_COMMAND);
}

CUresult ob_cuLibraryLoadFromFile(ob_thread *thread, CUlibrary *library, const char *fileName, CUjit_option *jitOptions,
                                  void **jitOptionsValues, unsigned int numJitOptions, CUlibraryOption *libraryOptions,
                                  void **libraryOptionValues, unsigned int numLibraryOptions)
{
    if (!are_library_options(libraryOptions, libraryOptionValues, numLibraryOptions))
        return CUDA_ERROR_INVALID_VALUE;
    return load_file(thread, &(load_request){numJitOptions, jitOptions, jitOptionsValues, NULL, library}, fileName);
}

CUresult ob_cuModuleUnload(ob_thread *thread, CUmodule hmod)
{
    ob_node *record = ob_record_find(OB_HANDLE_CUmodule, hmod);
    if (record != NULL && (record->owner == NULL || record->owner->kind != OB_HANDLE_CUlibrary)) /* else it stays */
        ob_mirror_close_owned(thread, record);
    CUresult result = ob_call_cuModuleUnload(thread, hmod);
    if (result == CUDA_SUCCESS)
        ob_record_remove(OB_HANDLE_CUmodule, hmod);
    return result;
}

CUresult ob_cuLibraryUnload(ob_thread *thread, CUlibrary library)
{
    ob_mirror_close_owned(thread, ob_record_find(OB_HANDLE_CUlibrary, library));
    CUresult result = ob_call_cuLibraryUnload(thread, library);
    if (result == CUDA_SUCCESS)
        ob_record_remove(OB_HANDLE_CUlibrary, library);
    return result;
}

/* Look-ups are remembered, under a salt that changes when what they looked in is unloaded. */
static uint64_t while_loaded(int kind, const void *handle)
{
    return ob_record_find(kind, handle) != NULL;
}

CUresult ob_cuLibraryGetModule(ob_thread *thread, CUmodule *pMod, CUlibrary library)
{
    ob_code_admit_strangers(ob_record_find(OB_HANDLE_CUlibrary, library));
    CUresult result = ob_recall_cuLibraryGetModule(thread, while_loaded(OB_HANDLE_CUlibrary, library), pMod, library);
    ob_code *record = ob_record_find(OB_HANDLE_CUlibrary, library);
    if (result != CUDA_SUCCESS || record == NULL)
        return result;
    record->has_modules = true;
    return ob_module_record(*pMod, &record->node) ? CUDA_SUCCESS : CUDA_ERROR_OUT_OF_MEMORY;
}

static CUresult report_global(ob_thread *thread, ob_node *owner, CUdeviceptr address, size_t size, CUdeviceptr *dptr,
                              size_t *bytes)
{
    CUresult result = ob_variable_record(thread, owner, address, size);
    if (result != CUDA_SUCCESS)
        return result;
    if (dptr != NULL)
        *dptr = address;
    if (bytes != NULL)
        *bytes = size;
    return dptr != NULL || bytes != NULL ? CUDA_SUCCESS : CUDA_ERROR_INVALID_VALUE;
}

CUresult ob_cuModuleGetGlobal_v2(ob_thread *thread, CUdeviceptr *dptr, size_t *bytes, CUmodule hmod, const char *name)
{
    CUdeviceptr address;
    size_t size;
    CUresult result =
        ob_recall_cuModuleGetGlobal_v2(thread, while_loaded(OB_HANDLE_CUmodule, hmod), &address, &size, hmod, name);
    return result == CUDA_SUCCESS
               ? report_global(thread, ob_record_find(OB_HANDLE_CUmodule, hmod), address, size, dptr, bytes)
               : result;
}

static CUresult find_in_library(ob_thread *thread, __typeof__(ob_recall_cuLibraryGetGlobal) *recall, CUdeviceptr *dptr,
                                size_t *bytes, CUlibrary library, const char *name)
{
    CUdeviceptr address;
    size_t size;
    CUresult result = recall(thread, while_loaded(OB_HANDLE_CUlibrary, library), &address, &size, library, name);
    return result == CUDA_SUCCESS
               ? report_global(thread, ob_record_find(OB_HANDLE_CUlibrary, library), address, size, dptr, bytes)
               : result;
}

CUresult ob_cuLibraryGetManaged(ob_thread *thread, CUdeviceptr *dptr, size_t *bytes, CUlibrary library,
                                const char *name)
{
    return find_in_library(thread, ob_recall_cuLibraryGetManaged, dptr, bytes, library, name);
}

CUresult ob_cuLibraryGetGlobal(ob_thread *thread, CUdeviceptr *dptr, size_t *bytes, CUlibrary library, const char *name)
{
    return find_in_library(thread, ob_recall_cuLibraryGetGlobal, dptr, bytes, library, name);
}
