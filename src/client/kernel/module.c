#include "client/kernel/module.h"

#include "client/kernel/images.h"
#include "client/kernel/load.h"
#include "client/memory/mirror.h"
#include "client/model/function.h"
#include "client/model/posting.h"
#include "client/session/file.h"
#include "client/session/records.h"
#include "generated/client_calls.h"

static CUresult load(ob_thread *thread, const ob_load_request *request, const void *image, size_t limit)
{
    if (image == NULL || (request->module == NULL && request->library == NULL))
        return CUDA_ERROR_INVALID_VALUE;
    ob_jit jit;
    ob_images images = {0};
    ob_handle handle = 0;
    CUresult result = ob_jit_pack(thread, request->option_count, request->keys, request->values, &jit);
    if (result == CUDA_SUCCESS)
        result = ob_images_send(thread, image, limit, request->module != NULL, &jit.options, &images);
    if (result == CUDA_SUCCESS)
        result = ob_load(thread, &images, &jit, request->module != NULL, &handle);
    ob_buffer_free(&jit.symbols);
    ob_buffer_free(&images.list);
    if (result == CUDA_SUCCESS && request->module != NULL)
        *request->module = ob_pointer_to(handle);
    else if (result == CUDA_SUCCESS)
        *request->library = ob_pointer_to(handle);
    return result;
}

CUresult ob_code_load(ob_thread *thread, const ob_load_request *request)
{
    if (request->path == NULL)
        return load(thread, request, request->image, OB_MAX_COMMAND);
    ob_buffer contents = {0};
    CUresult result = ob_file_read(request->path, &contents);
    if (result == CUDA_SUCCESS)
        result = load(thread, request, contents.bytes, contents.size + 1);
    ob_buffer_free(&contents);
    return result;
}

CUresult ob_cuModuleLoadDataEx(ob_thread *thread, CUmodule *module, const void *image, unsigned int numOptions,
                               CUjit_option *options, void **optionValues)
{
    return ob_code_load(thread, &(ob_load_request){image, NULL, numOptions, options, optionValues, module, NULL});
}

CUresult ob_cuModuleLoad(ob_thread *thread, CUmodule *module, const char *fname)
{
    return ob_code_load(thread, &(ob_load_request){.path = fname, .module = module});
}

CUresult ob_cuModuleUnload(ob_thread *thread, CUmodule hmod)
{
    ob_node *record = ob_record_find(OB_HANDLE_CUmodule, hmod);
    if (record != NULL && (record->owner == NULL || record->owner->kind != OB_HANDLE_CUlibrary)) /* else it stays */
        ob_mirror_close_owned(thread, record);
    CUresult result = ob_submit_cuModuleUnload(thread, ob_how_to_destroy(thread, OB_HANDLE_CUmodule, hmod), hmod);
    if (result == CUDA_SUCCESS)
        ob_record_remove(OB_HANDLE_CUmodule, hmod);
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

CUresult ob_cuModuleGetLoadingMode(ob_thread *thread, CUmoduleLoadingMode *mode)
{
    if (mode == NULL || ob_model_of(thread)->loading_mode == 0)
        return ob_recall_cuModuleGetLoadingMode(thread, 0, mode);
    *mode = ob_model_of(thread)->loading_mode;
    return CUDA_SUCCESS;
}
