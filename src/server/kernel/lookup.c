/* Finding a kernel or function by name, and describing it in the same step; and repeating a load or a look-up whose
 * answer the client knows. */
#include "server/kernel/lookup.h"

#include <stdlib.h>

#include "base/table.h"
#include "server/core/call.h"
#include "server/core/driver.h"
#include "server/core/handles.h"
#include "server/core/outbox.h"
#include "server/kernel/function.h"
#include "server/kernel/remembered.h"

/* The driver's handles. `kernel` is null in a module. */
typedef struct finding {
    CUkernel kernel;
    CUfunction function;
} finding;

static CUresult find(ob_handle code, const char *name, finding *real)
{
    void *library, *module;
    *real = (finding){0};
    if (code == 0 || name == NULL)
        return CUDA_ERROR_INVALID_VALUE;
    if (ob_handles_import(OB_HANDLE_CUlibrary, code, &library))
        return ob_driver.cuLibraryGetKernel(&real->kernel, library, name);
    return ob_handles_import(OB_HANDLE_CUmodule, code, &module)
               ? ob_driver.cuModuleGetFunction(&real->function, module, name)
               : CUDA_ERROR_INVALID_HANDLE;
}

/* Fills in all but the handles. */
static CUresult describe(finding *real, const char *name, ob_found *found, ob_parameter *parameters)
{
    CUdevice device;
    CUresult result = ob_driver.cuCtxGetDevice(&device);
    if (result == CUDA_SUCCESS && real->kernel != NULL)
        result = ob_driver.cuKernelGetFunction(&real->function, real->kernel);
    if (result == CUDA_SUCCESS)
        result = ob_function_describe(real->function, &found->of_function, &found->count, parameters,
                                      OB_MAX_FOUND_PARAMETERS);
    if (result != CUDA_SUCCESS)
        return result;
    if (real->kernel != NULL) /* if this fails, none of them is known, and the client asks */
        ob_serve_obDescribeKernel(real->kernel, device, &found->of_kernel);
    const char *own_name;
    result = real->kernel != NULL ? ob_driver.cuKernelGetName(&own_name, real->kernel)
                                  : ob_driver.cuFuncGetName(&own_name, real->function);
    found->has_that_name = result == CUDA_SUCCESS && strcmp(own_name, name) == 0;
    return CUDA_SUCCESS;
}

/* Fills `names`, which has room for `most`, unless there are more. Returns how many. */
static unsigned list_names(ob_handle code, const char **names, unsigned most)
{
    void *real, **listed = (void **)names;
    unsigned count = 0;
    bool is_library = ob_handles_import(OB_HANDLE_CUlibrary, code, &real);
    if (!is_library && !ob_handles_import(OB_HANDLE_CUmodule, code, &real))
        return 0;
    CUresult result =
        is_library ? ob_driver.cuLibraryGetKernelCount(&count, real) : ob_driver.cuModuleGetFunctionCount(&count, real);
    if (result != CUDA_SUCCESS || count == 0 || count > most)
        return 0;
    result = is_library ? ob_driver.cuLibraryEnumerateKernels((CUkernel *)listed, count, real)
                        : ob_driver.cuModuleEnumerateFunctions((CUfunction *)listed, count, real);
    for (unsigned i = 0; result == CUDA_SUCCESS && i < count; i++)
        result = is_library ? ob_driver.cuKernelGetName(&names[i], listed[i])
                            : ob_driver.cuFuncGetName(&names[i], listed[i]);
    return result == CUDA_SUCCESS ? count : 0;
}

void ob_foresee_kernels(ob_handle code, unsigned most, size_t *size, uint8_t *list)
{
    most = ob_min(most, OB_MAX_FORESEEN_BYTES / sizeof(ob_foreseen));
    const char **names = most > 0 && size != NULL && list != NULL ? calloc(most, sizeof *names) : NULL;
    unsigned count = names != NULL ? list_names(code, names, most) : 0;
    uint8_t *at = list;
    for (unsigned i = 0; i < count; i++) {
        finding real;
        ob_foreseen kernel = {0};
        ob_parameter parameters[OB_MAX_FOUND_PARAMETERS];
        if (find(code, names[i], &real) != CUDA_SUCCESS ||
            describe(&real, names[i], &kernel.found, parameters) != CUDA_SUCCESS)
            continue;
        kernel.name_hash = ob_hash(0, names[i], strlen(names[i]));
        size_t bytes = kernel.found.count * sizeof *parameters;
        if (*size + ob_value_wire_size(sizeof kernel) + ob_block_wire_size(parameters, bytes) > OB_MAX_FORESEEN_BYTES)
            break;
        ob_put_value(&at, &kernel, sizeof kernel);
        ob_put_block(&at, parameters, bytes);
        *size = (size_t)(at - list);
    }
    free(names);
}

static CUresult keep_layouts(const ob_found *found, const ob_parameter *parameters)
{
    CUresult result = ob_function_keep_layout(found->function, parameters, found->count);
    return result == CUDA_SUCCESS ? ob_function_keep_layout(found->handle, parameters, found->count) : result;
}

CUresult ob_serve_obLookUp(ob_handle code, const char *name, int describe_it, ob_found *found, ob_parameter *parameters,
                           unsigned most, size_t *foreseen_size, uint8_t *foreseen)
{
    finding real;
    CUresult result = found != NULL && parameters != NULL ? find(code, name, &real) : CUDA_ERROR_INVALID_VALUE;
    if (result != CUDA_SUCCESS)
        return result;
    found->handle = real.kernel != NULL ? ob_handles_export(OB_HANDLE_CUkernel, real.kernel, code, false)
                                        : ob_handles_export(OB_HANDLE_CUfunction, real.function, code, false);
    if (found->handle == 0)
        return CUDA_ERROR_OUT_OF_MEMORY;

    /* A failure to describe is not the look-up's: the call that needs the description will meet it. */
    if (!describe_it || describe(&real, name, found, parameters) != CUDA_SUCCESS) {
        *found = (ob_found){.handle = found->handle};
        return CUDA_SUCCESS;
    }
    found->function = real.kernel != NULL ? ob_handles_export(OB_HANDLE_CUfunction, real.function, found->handle, false)
                                          : found->handle;
    ob_foresee_kernels(code, most, foreseen_size, foreseen);
    return keep_layouts(found, parameters);
}

static CUresult adopt(ob_handle_kind kind, ob_handle handle, void *real, ob_handle owner)
{
    return ob_handles_is_free(handle) ? ob_handles_adopt(kind, handle, real, owner) : CUDA_ERROR_INVALID_HANDLE;
}

CUresult ob_serve_obLoadAgain(const void *images, size_t size, unsigned count, const ob_jit_options *options,
                              int is_module, ob_handle handle, uint64_t key)
{
    if (options == NULL || options->symbols_size > 0 || options->info_log_size > 0 || options->error_log_size > 0)
        return CUDA_ERROR_INVALID_VALUE;
    ob_jit_options writable = *options;
    ob_handle loaded;
    CUresult result = ob_serve_obNameNext(handle);
    if (result == CUDA_SUCCESS)
        result = ob_serve_obLoad(images, size, count, &writable, NULL, NULL, NULL, is_module ? &loaded : NULL,
                                 is_module ? NULL : &loaded, 0, NULL, NULL);
    return result == CUDA_SUCCESS && key != 0 ? ob_serve_obRemember(key, "", 0) : result;
}

/* The client has laid out its launches by what it expected, so none may run if that was wrong. */
static void confirm(const char *name, const ob_found *remembered, const ob_parameter *remembered_parameters,
                    const ob_found *found, const ob_parameter *parameters, uint64_t doubt)
{
    if (memcmp(remembered, found, sizeof *found) == 0 &&
        memcmp(remembered_parameters, parameters, found->count * sizeof *parameters) == 0)
        return;
    if (doubt != 0) {
        ob_serve_obRemember(doubt, "", 0);
        ob_outbox_give_up(
            "the driver describes %.200s otherwise than Outboard read in its code; run the program again, "
            "with --strict-sync if either end has --no-cache",
            name);
    }
    ob_remembered_forget_all();
    ob_outbox_give_up("the driver no longer describes %.200s as it did; what the server remembered of it is now "
                      "forgotten, so run the program again",
                      name);
}

CUresult ob_serve_obLookUpAgain(ob_handle code, const char *name, const ob_found *remembered,
                                const ob_parameter *remembered_parameters, unsigned count, uint64_t doubt)
{
    if (remembered == NULL || remembered_parameters == NULL || remembered->count != count)
        return CUDA_ERROR_INVALID_VALUE;
    finding real;
    ob_found found = {.handle = remembered->handle, .function = remembered->function};
    ob_parameter parameters[OB_MAX_FOUND_PARAMETERS];
    CUresult result = find(code, name, &real);
    if (result == CUDA_SUCCESS)
        result = describe(&real, name, &found, parameters);
    if (result != CUDA_SUCCESS)
        return result;
    confirm(name, remembered, remembered_parameters, &found, parameters, doubt);
    if (real.kernel != NULL)
        result = adopt(OB_HANDLE_CUkernel, found.handle, real.kernel, code);
    if (result == CUDA_SUCCESS)
        result = adopt(OB_HANDLE_CUfunction, found.function, real.function, real.kernel != NULL ? found.handle : code);
    return result == CUDA_SUCCESS ? keep_layouts(&found, parameters) : result;
}
