/* Loading code. */
#include "protocol/image.h"
#include "server/core/call.h"
#include "server/core/driver.h"
#include "server/core/handles.h"
#include "server/kernel/images.h"
#include "server/kernel/jit.h"
#include "server/kernel/lookup.h"

static CUresult load(const void **list, unsigned count, ob_jit_options *options, const void *symbols, char *info_log,
                     char *error_log, ob_handle *module, ob_handle *library)
{
    void *values[OB_MAX_JIT_OPTIONS];
    CUresult result = ob_jit_unpack(options, symbols, info_log, error_log, values);
    if (result != CUDA_SUCCESS || (module == NULL) == (library == NULL))
        return CUDA_ERROR_INVALID_VALUE;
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

CUresult ob_serve_obLoad(const void *images, size_t size, unsigned count, ob_jit_options *options, const void *symbols,
                         char *info_log, char *error_log, ob_handle *module, ob_handle *library, unsigned most,
                         size_t *foreseen_size, uint8_t *foreseen)
{
    ob_images taken = ob_images_take(images, size, count);
    CUresult result = load(taken.list, count, options, symbols, info_log, error_log, module, library);
    if (result == CUDA_SUCCESS)
        ob_foresee_kernels(module != NULL ? *module : *library, most, foreseen_size, foreseen);
    ob_images_free(&taken);
    return result;
}
