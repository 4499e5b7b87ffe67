/* Loading code. */
#include "protocol/image.h"
#include "server/call.h"
#include "server/driver.h"
#include "server/handles.h"
#include "server/jit.h"

/* A list of the images, ending in null, or null if one is cut short. */
static const void **list_images(const void *images, size_t size, unsigned count)
{
    ob_call *call = ob_call_current();
    const void **list = ob_call_scratch(call, NULL, ob_array_size((uint64_t)count + 1, sizeof *list));
    ob_reader reader = ob_reader_over((void *)images, images != NULL ? size : 0);
    for (unsigned i = 0; list != NULL && i < count; i++) {
        size_t length;
        list[i] = ob_get_block(&reader, &length);
        if (list[i] == NULL || ob_image_size(list[i], length) == 0)
            return NULL;
    }
    return count > 0 ? list : NULL;
}

CUresult ob_serve_obLoad(const void *images, size_t size, unsigned count, ob_jit_options *options, const void *symbols,
                         char *info_log, char *error_log, ob_handle *module, ob_handle *library)
{
    void *values[OB_MAX_JIT_OPTIONS];
    CUresult result = ob_jit_unpack(options, symbols, info_log, error_log, values);
    if (result != CUDA_SUCCESS || (module == NULL) == (library == NULL))
        return CUDA_ERROR_INVALID_VALUE;
    const void **list = list_images(images, size, count);
    if (list == NULL)
        return CUDA_ERROR_INVALID_IMAGE;
    ob_image_wrapper wrapper = {OB_WRAPPER_MAGIC, OB_WRAPPER_LINKED, list[0], list + 1};
    const void *image = count > 1 ? &wrapper : list[0];

    CUmodule real_module = NULL;
    CUlibrary real_library = NULL;
    if (module != NULL)
        result = ob_driver.cuModuleLoadDataEx(&real_module, image, options->count, options->keys, values);
    else
        result =
            ob_driver.cuLibraryLoadData(&real_library, image, options->keys, values, options->count, NULL, NULL, 0);
    ob_jit_repack(options, values);
    if (result != CUDA_SUCCESS)
        return result;
    if (module != NULL)
        *module = ob_handles_export(OB_HANDLE_CUmodule, real_module, ob_call_current()->context, true);
    else
        *library = ob_handles_export(OB_HANDLE_CUlibrary, real_library, 0, true);
    return CUDA_SUCCESS;
}
