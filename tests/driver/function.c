/* Attributes, names and parameters of functions and kernels. */
#include "module.h"

#define ENTER_HANDLE(handle, kind)                                                                                     \
    TD_ENTER();                                                                                                        \
    TD_REQUIRE(td_object_is(handle, kind), CUDA_ERROR_INVALID_HANDLE)

static int read_attribute(const td_code *code, const td_attributes *attributes, CUfunction_attribute attribute)
{
    static const int defaults[CU_FUNC_ATTRIBUTE_MAX] = {
        [CU_FUNC_ATTRIBUTE_PTX_VERSION] = 90,
        [CU_FUNC_ATTRIBUTE_BINARY_VERSION] = 90,
        [CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES] = 48 << 10,
        [CU_FUNC_ATTRIBUTE_PREFERRED_SHARED_MEMORY_CARVEOUT] = -1,
    };
    if (attributes->set[attribute])
        return attributes->values[attribute];
    return attribute == CU_FUNC_ATTRIBUTE_MAX_THREADS_PER_BLOCK ? code->max_threads : defaults[attribute];
}

static CUresult write_attribute(td_attributes *attributes, const td_device *device, CUfunction_attribute attribute,
                                int value)
{
    if (attribute == CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES)
        TD_VALID(value >= 0 &&
                 value <= td_device_attribute(device, CU_DEVICE_ATTRIBUTE_MAX_SHARED_MEMORY_PER_BLOCK_OPTIN));
    else if (attribute == CU_FUNC_ATTRIBUTE_PREFERRED_SHARED_MEMORY_CARVEOUT)
        TD_VALID(value >= -1 && value <= 100);
    else
        TD_VALID(attribute >= CU_FUNC_ATTRIBUTE_REQUIRED_CLUSTER_WIDTH && attribute < CU_FUNC_ATTRIBUTE_MAX &&
                 value >= 0);
    attributes->values[attribute] = value;
    attributes->set[attribute] = true;
    return CUDA_SUCCESS;
}

int td_function_attribute(CUfunction function, CUfunction_attribute attribute)
{
    if (attribute == CU_FUNC_ATTRIBUTE_CLUSTER_SIZE_MUST_BE_SET)
        return function->module->entries.need_clusters;
    if (attribute == CU_FUNC_ATTRIBUTE_NUM_REGS)
        return function->registers;
    const td_attributes *attributes = &function->attributes;
    if (!attributes->set[attribute] && function->kernel != NULL)
        attributes = &function->kernel->attributes[function->module->context->device->ordinal];
    return read_attribute(function->code, attributes, attribute);
}

CUresult cuFuncGetAttribute(int *value, CUfunction_attribute attribute, CUfunction function)
{
    ENTER_HANDLE(function, &td_function_kind);
    TD_VALID(value != NULL && (unsigned)attribute < CU_FUNC_ATTRIBUTE_MAX);
    *value = td_function_attribute(function, attribute);
    return CUDA_SUCCESS;
}

CUresult cuFuncSetAttribute(CUfunction function, CUfunction_attribute attribute, int value)
{
    ENTER_HANDLE(function, &td_function_kind);
    return write_attribute(&function->attributes, function->module->context->device, attribute, value);
}

CUresult cuKernelGetAttribute(int *value, CUfunction_attribute attribute, CUkernel kernel, CUdevice ordinal)
{
    TD_ENTER_DEVICE(device, ordinal);
    TD_REQUIRE(td_object_is(kernel, &td_kernel_kind), CUDA_ERROR_INVALID_HANDLE);
    TD_VALID(value != NULL && (unsigned)attribute < CU_FUNC_ATTRIBUTE_MAX);
    *value = attribute == CU_FUNC_ATTRIBUTE_NUM_REGS
                 ? kernel->registers
                 : read_attribute(kernel->code, &kernel->attributes[ordinal], attribute);
    return CUDA_SUCCESS;
}

CUresult cuKernelSetAttribute(CUfunction_attribute attribute, int value, CUkernel kernel, CUdevice ordinal)
{
    TD_ENTER_DEVICE(device, ordinal);
    TD_REQUIRE(td_object_is(kernel, &td_kernel_kind), CUDA_ERROR_INVALID_HANDLE);
    return write_attribute(&kernel->attributes[ordinal], device, attribute, value);
}

/* A preference, which the driver is free to ignore. */
CUresult cuFuncSetCacheConfig(CUfunction function, CUfunc_cache config)
{
    ENTER_HANDLE(function, &td_function_kind);
    return (unsigned)config <= CU_FUNC_CACHE_PREFER_EQUAL ? CUDA_SUCCESS : CUDA_ERROR_INVALID_VALUE;
}

CUresult cuKernelSetCacheConfig(CUkernel kernel, CUfunc_cache config, CUdevice ordinal)
{
    TD_ENTER_DEVICE(device, ordinal);
    TD_REQUIRE(td_object_is(kernel, &td_kernel_kind), CUDA_ERROR_INVALID_HANDLE);
    return (unsigned)config <= CU_FUNC_CACHE_PREFER_EQUAL ? CUDA_SUCCESS : CUDA_ERROR_INVALID_VALUE;
}

CUresult cuFuncGetName(const char **name, CUfunction function)
{
    ENTER_HANDLE(function, &td_function_kind);
    TD_VALID(name != NULL);
    *name = function->name;
    return CUDA_SUCCESS;
}

CUresult cuKernelGetName(const char **name, CUkernel kernel)
{
    ENTER_HANDLE(kernel, &td_kernel_kind);
    TD_VALID(name != NULL);
    *name = kernel->name;
    return CUDA_SUCCESS;
}

CUresult cuFuncGetModule(CUmodule *module, CUfunction function)
{
    ENTER_HANDLE(function, &td_function_kind);
    TD_VALID(module != NULL);
    *module = function->module;
    return CUDA_SUCCESS;
}

CUresult cuKernelGetLibrary(CUlibrary *library, CUkernel kernel)
{
    ENTER_HANDLE(kernel, &td_kernel_kind);
    TD_VALID(library != NULL);
    *library = (CUlibrary)kernel->object.owner;
    return CUDA_SUCCESS;
}

/* Handing out a function loads it. */
CUresult cuFuncLoad(CUfunction function)
{
    ENTER_HANDLE(function, &td_function_kind);
    return CUDA_SUCCESS;
}

CUresult cuFuncIsLoaded(CUfunctionLoadingState *state, CUfunction function)
{
    ENTER_HANDLE(function, &td_function_kind);
    TD_VALID(state != NULL);
    *state = CU_FUNCTION_LOADING_STATE_LOADED;
    return CUDA_SUCCESS;
}

static CUresult describe_parameter(const td_code *code, size_t index, size_t *offset, size_t *size)
{
    TD_VALID(index < code->parameter_count && offset != NULL);
    *offset = code->parameters[index].offset;
    if (size != NULL)
        *size = code->parameters[index].size;
    return CUDA_SUCCESS;
}

CUresult cuFuncGetParamInfo(CUfunction function, size_t index, size_t *offset, size_t *size)
{
    ENTER_HANDLE(function, &td_function_kind);
    return describe_parameter(function->code, index, offset, size);
}

CUresult cuKernelGetParamInfo(CUkernel kernel, size_t index, size_t *offset, size_t *size)
{
    ENTER_HANDLE(kernel, &td_kernel_kind);
    return describe_parameter(kernel->code, index, offset, size);
}
