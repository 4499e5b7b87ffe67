/* Finding the variables of modules and libraries. */
#include "protocol/cubin.h"
#include "server/core/call.h"
#include "server/core/driver.h"
#include "server/core/handles.h"

/* The driver takes memory in pages of 2 MiB, so even the smallest module may start one. */
enum { MOST_FOR_COPIES = 2 << 20 };

CUresult ob_serve_obFindVariable(CUmodule module, CUlibrary library, unsigned place, const char *name,
                                 ob_variable *found)
{
    if (found == NULL)
        return CUDA_ERROR_INVALID_VALUE;
    *found = (ob_variable){0};
    CUresult result =
        place == OB_VARIABLE_IN_MODULE ? ob_driver.cuModuleGetGlobal_v2(&found->address, &found->size, module, name)
        : place == OB_VARIABLE_MANAGED ? ob_driver.cuLibraryGetManaged(&found->address, &found->size, library, name)
                                       : ob_driver.cuLibraryGetGlobal(&found->address, &found->size, library, name);
    found->exists = result == CUDA_SUCCESS;
    if (result != CUDA_SUCCESS || found->size == 0)
        return result == CUDA_ERROR_NOT_FOUND ? CUDA_SUCCESS : result;
    const CUpointer_attribute attribute = CU_POINTER_ATTRIBUTE_IS_MANAGED;
    ob_pointer_answer managed = {0};
    result = ob_serve_obPointerAttributes(found->address, &attribute, 1, true, &managed);
    found->is_managed = managed.value[0] != 0;
    return result;
}

static size_t free_memory(void)
{
    size_t available = 0;
    ob_driver.cuMemGetInfo_v2(&available, &(size_t){0});
    return available;
}

/* Free memory also moves with the GPU's other users, so it is watched only if the image does not say what it needs. */
static bool surely_fit(const void *images, size_t size, unsigned count)
{
    ob_reader list = ob_reader_over((void *)images, images != NULL ? size : 0);
    const void *image = ob_get_block(&list, &size);
    ob_cubin *cubin = image != NULL ? ob_cubin_read(image, size) : NULL;
    bool fit = cubin != NULL && (size + cubin->data_bytes) * count <= MOST_FOR_COPIES;
    ob_cubin_free(cubin);
    return fit;
}

static CUresult load_copy(const void *images, size_t size, const char *name, ob_module_copy *copy)
{
    void *real;
    CUresult result =
        ob_serve_obLoad(images, size, 1, &(ob_jit_options){0}, NULL, NULL, NULL, &copy->module, NULL, 0, NULL, NULL);
    if (result != CUDA_SUCCESS || !ob_handles_import(OB_HANDLE_CUmodule, copy->module, &real))
        return result != CUDA_SUCCESS ? result : CUDA_ERROR_OUT_OF_MEMORY;
    if ((result = ob_serve_obFindVariable(real, NULL, OB_VARIABLE_IN_MODULE, name, &copy->variable)) != CUDA_SUCCESS) {
        ob_handles_remove(copy->module);
        ob_driver.cuModuleUnload(real);
    }
    return result;
}

CUresult ob_serve_obLoadCopies(const void *images, size_t size, const char *name, unsigned *count,
                               ob_module_copy *copies)
{
    if (count == NULL || copies == NULL || *count > OB_MAX_MODULE_COPIES)
        return CUDA_ERROR_INVALID_VALUE;
    bool fit = surely_fit(images, size, *count);
    size_t at_first = fit ? 0 : free_memory();
    unsigned made = 0;
    while (made < *count && (fit || free_memory() + MOST_FOR_COPIES >= at_first) &&
           load_copy(images, size, name, &copies[made]) == CUDA_SUCCESS)
        made++;
    *count = made;
    return CUDA_SUCCESS;
}
