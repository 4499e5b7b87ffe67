#include <stdlib.h>

#include "client/model/device.h"
#include "client/model/function_record.h"
#include "client/session/records.h"
#include "generated/client_calls.h"
#include "protocol/cubin.h"

uint64_t ob_attribute_changes;

static void release_function(ob_node *node)
{
    ob_function *function = (ob_function *)node;
    free(function->name);
    free(function->parameters);
    free(function->old_launch);
}

static const ob_record_hooks function_hooks = {.free_members = release_function};

static void release_kernel(ob_node *node)
{
    free(((ob_kernel *)node)->name);
}

static const ob_record_hooks kernel_hooks = {.free_members = release_kernel};

static ob_function *record_function(ob_handle handle, ob_node *owner)
{
    return ob_record_ensure(OB_HANDLE_CUfunction, handle, sizeof(ob_function), owner, &function_hooks);
}

static void release_code(ob_node *node)
{
    ob_table_clear(&((ob_code *)node)->names, free);
    ob_cubin_free(((ob_code *)node)->cubin);
    free(((ob_code *)node)->copies);
}

static const ob_record_hooks code_hooks = {.free_members = release_code};

void ob_code_admit_strangers(ob_code *code)
{
    if (code != NULL)
        code->has_strangers = true;
}

bool ob_code_record(int kind, ob_handle handle, ob_node *owner, uint64_t identity)
{
    ob_code *code = ob_record_ensure(kind, handle, sizeof *code, owner, &code_hooks);
    if (code != NULL)
        code->identity = identity;
    return code != NULL;
}

bool ob_module_record(CUmodule module, ob_node *owner)
{
    if (ob_record_find(OB_HANDLE_CUmodule, module) != NULL)
        return true;
    ob_code *code = ob_record_ensure(OB_HANDLE_CUmodule, ob_handle_of(module), sizeof *code, owner, &code_hooks);
    ob_code_admit_strangers(code);
    return code != NULL;
}

CUresult ob_function_record_all(const CUfunction *functions, size_t count, ob_node *module)
{
    for (size_t i = 0; i < count; i++)
        if (functions[i] != NULL && record_function(ob_handle_of(functions[i]), module) == NULL)
            return CUDA_ERROR_OUT_OF_MEMORY;
    return CUDA_SUCCESS;
}

CUresult ob_kernel_record_all(const CUkernel *kernels, size_t count, ob_node *library)
{
    size_t size = sizeof(ob_kernel) + (size_t)ob_device_count * sizeof(ob_kernel_on_device);
    for (size_t i = 0; i < count; i++)
        if (kernels[i] != NULL &&
            !ob_record_ensure(OB_HANDLE_CUkernel, ob_handle_of(kernels[i]), size, library, &kernel_hooks))
            return CUDA_ERROR_OUT_OF_MEMORY;
    return CUDA_SUCCESS;
}

void ob_function_rehash(ob_function *function)
{
    function->settings = ob_hash(function->preference, &function->attributes, sizeof function->attributes);
}

static CUresult keep_description(const ob_thread *thread, ob_function *function, const ob_attributes *attributes,
                                 const ob_parameter *parameters, unsigned count)
{
    size_t size = count <= OB_MAX_PARAMETER_BYTES ? ob_parameters_size(parameters, count) : SIZE_MAX;
    if (size > OB_MAX_PARAMETER_BYTES)
        return ob_session_refuse_reply(thread->session);
    ob_parameter *kept = malloc(ob_max(count, 1) * sizeof *kept);
    if (kept == NULL)
        return CUDA_ERROR_OUT_OF_MEMORY;
    free(function->parameters);
    function->parameters = memcpy(kept, parameters, count * sizeof *kept);
    function->parameter_count = count;
    function->parameters_size = size;
    function->attributes = *attributes;
    function->described = true;
    ob_function_rehash(function);
    return CUDA_SUCCESS;
}

static void link_to_kernel(ob_function *function, ob_kernel *kernel, const ob_context *context)
{
    if (function->life != 0 && function->life != context->life) { /* a new function at a dead one's address */
        function->overridden = 0;
        function->has_own_preference = false;
        function->launched_in = function->identity = 0;
    }
    ob_registry_set_owner(&function->node, &kernel->node);
    function->life = context->life;
    function->device = context->facts.device;
    if (!function->has_own_preference)
        function->preference = kernel->devices[function->device].preference;
}

CUresult ob_function_record_found(const ob_thread *thread, const ob_found *found, const ob_parameter *parameters,
                                  const char *name, const ob_context *context, uint64_t identity)
{
    ob_kernel *kernel = ob_record_find(OB_HANDLE_CUkernel, ob_pointer_to(found->handle));
    ob_function *function = record_function(found->function, NULL);
    if (function == NULL)
        return CUDA_ERROR_OUT_OF_MEMORY;
    if (kernel != NULL) {
        kernel->devices[context->facts.device] = (ob_kernel_on_device){
            .described = found->of_kernel.known != 0, .identity = identity, .attributes = found->of_kernel};
        link_to_kernel(function, kernel, context);
    }
    char **own_name = kernel != NULL ? &kernel->name : &function->name;
    if (found->has_that_name && *own_name == NULL)
        *own_name = strdup(name);
    function->life = context->life;
    function->device = context->facts.device;
    function->identity = identity;
    return keep_description(thread, function, &found->of_function, parameters, found->count);
}

static CUresult describe(ob_thread *thread, CUfunction handle, const ob_context *context, ob_function **function)
{
    ob_parameter *parameters = malloc(OB_MAX_PARAMETER_BYTES * sizeof *parameters);
    if (parameters == NULL)
        return CUDA_ERROR_OUT_OF_MEMORY;
    ob_handle found;
    ob_attributes attributes;
    unsigned count;
    CUresult result;
    uint64_t changes;
    do {
        changes = ob_attribute_changes;
        result = ob_call_obDescribeFunction(thread, ob_handle_of(handle), &found, &attributes, &count, parameters);
    } while (result == CUDA_SUCCESS && changes != ob_attribute_changes);

    if (result == CUDA_SUCCESS && (*function = record_function(found, NULL)) == NULL)
        result = CUDA_ERROR_OUT_OF_MEMORY;
    ob_kernel *kernel = ob_record_find(OB_HANDLE_CUkernel, handle);
    if (result == CUDA_SUCCESS && kernel != NULL && context != NULL)
        link_to_kernel(*function, kernel, context);
    else if (result == CUDA_SUCCESS && context != NULL && (*function)->life == 0)
        (*function)->device = context->facts.device;
    if (result == CUDA_SUCCESS)
        result = keep_description(thread, *function, &attributes, parameters, count);
    free(parameters);
    return result;
}

CUresult ob_function_resolve_record(ob_thread *thread, CUfunction handle, ob_node *node, ob_function **function)
{
    const ob_context *context = ob_context_root(ob_thread_call_context(thread));
    if (node != NULL && node->kind == OB_HANDLE_CUkernel) {
        if (ob_unlikely(context == NULL || !context->active))
            return context == NULL ? CUDA_ERROR_INVALID_CONTEXT : CUDA_ERROR_CONTEXT_IS_DESTROYED;
        for (node = node->first_owned; node != NULL && ((ob_function *)node)->life != context->life;)
            node = node->next;
    }
    *function = (ob_function *)node;
    if (ob_likely(ob_function_is_described(node)))
        return CUDA_SUCCESS;
    /* Without a record it may still be good: a graph's node can return a function that was never looked up. */
    return handle != NULL ? describe(thread, handle, context, function) : CUDA_ERROR_INVALID_HANDLE;
}

static __attribute__((noinline)) CUresult find_packed(void *const *extra, const void **bytes, size_t *size)
{
    const size_t *given = NULL;
    *bytes = NULL;
    for (; extra[0] != CU_LAUNCH_PARAM_END; extra += 2) {
        if (extra[0] == CU_LAUNCH_PARAM_BUFFER_POINTER)
            *bytes = extra[1];
        else if (extra[0] == CU_LAUNCH_PARAM_BUFFER_SIZE)
            given = extra[1];
        else
            return CUDA_ERROR_INVALID_VALUE;
    }
    *size = given != NULL ? *given : 0;
    return *size <= OB_MAX_PARAMETER_BYTES && (*bytes != NULL || *size == 0) ? CUDA_SUCCESS : CUDA_ERROR_INVALID_VALUE;
}

/* Most are a pointer or an int, which need no call. */
static void copy_parameter(void *to, const void *from, size_t size)
{
    if (size == sizeof(uint64_t))
        memcpy(to, from, sizeof(uint64_t));
    else if (size == sizeof(uint32_t))
        memcpy(to, from, sizeof(uint32_t));
    else
        memcpy(to, from, size);
}

CUresult ob_function_pack(ob_thread *thread, const ob_function *function, void *const *parameters, void *const *extra,
                          const void **bytes, size_t *size, bool *packed)
{
    *packed = extra != NULL && extra[0] != CU_LAUNCH_PARAM_END;
    if (*packed)
        return parameters == NULL ? find_packed(extra, bytes, size) : CUDA_ERROR_INVALID_VALUE;
    if (ob_unlikely(parameters == NULL && function->parameter_count > 0))
        return CUDA_ERROR_INVALID_VALUE;
    uint8_t *buffer = ob_buffer_refill(&thread->scratch, function->parameters_size);
    if (ob_unlikely(buffer == NULL))
        return CUDA_ERROR_OUT_OF_MEMORY;
    size_t end = 0;
    const ob_parameter *layout = function->parameters;
    for (size_t i = 0, count = function->parameter_count; i < count; i++) {
        ob_parameter parameter = layout[i];
        if (ob_unlikely(parameters[i] == NULL))
            return CUDA_ERROR_INVALID_VALUE;
        if (parameter.offset > end) /* an old pointer in the padding would pass for an escape */
            memset(buffer + end, 0, parameter.offset - end);
        copy_parameter(buffer + parameter.offset, parameters[i], parameter.size);
        end = ob_max(end, (size_t)parameter.offset + parameter.size);
    }
    *bytes = buffer;
    *size = function->parameters_size;
    return CUDA_SUCCESS;
}

CUresult ob_cuKernelGetFunction(ob_thread *thread, CUfunction *pFunc, CUkernel kernel)
{
    if (pFunc == NULL || ob_record_find(OB_HANDLE_CUkernel, kernel) == NULL)
        return pFunc == NULL ? CUDA_ERROR_INVALID_VALUE : CUDA_ERROR_INVALID_HANDLE;
    ob_function *function;
    CUresult result = ob_function_resolve(thread, (CUfunction)kernel, &function);
    if (result == CUDA_SUCCESS)
        *pFunc = ob_pointer_to(function->node.id);
    return result;
}

CUresult ob_cuFuncGetParamInfo(ob_thread *thread, CUfunction func, size_t paramIndex, size_t *paramOffset,
                               size_t *paramSize)
{
    ob_function *function;
    CUresult result = ob_function_resolve(thread, func, &function);
    if (result != CUDA_SUCCESS || paramIndex >= function->parameter_count || paramOffset == NULL)
        return result != CUDA_SUCCESS ? result : CUDA_ERROR_INVALID_VALUE;
    *paramOffset = function->parameters[paramIndex].offset;
    if (paramSize != NULL)
        *paramSize = function->parameters[paramIndex].size;
    return CUDA_SUCCESS;
}

CUresult ob_cuFuncGetModule(ob_thread *thread, CUmodule *hmod, CUfunction hfunc)
{
    for (ob_node *node = ob_registry_find(&ob_records, ob_handle_of(hfunc)); node != NULL; node = node->owner)
        if (node->kind == OB_HANDLE_CUlibrary)
            ob_code_admit_strangers((ob_code *)node);
    CUresult result =
        ob_recall_cuFuncGetModule(thread, ob_record_find(OB_HANDLE_CUfunction, hfunc) != NULL, hmod, hfunc);
    return result == CUDA_SUCCESS && !ob_module_record(*hmod, NULL) ? CUDA_ERROR_OUT_OF_MEMORY : result;
}

static CUresult get_name(ob_thread *thread, CUfunction handle, bool is_kernel, char **kept, const char **name)
{
    if (name == NULL || kept == NULL)
        return CUDA_ERROR_INVALID_VALUE;
    if (*kept == NULL) {
        ob_buffer_reset(&thread->scratch);
        char *text = (char *)ob_buffer_extend(&thread->scratch, OB_MAX_NAME);
        CUresult result =
            text != NULL ? ob_call_obFunctionName(thread, handle, is_kernel, text) : CUDA_ERROR_OUT_OF_MEMORY;
        if (result != CUDA_SUCCESS)
            return result;
        if (*kept == NULL && (*kept = strndup(text, OB_MAX_NAME)) == NULL)
            return CUDA_ERROR_OUT_OF_MEMORY;
    }
    *name = *kept;
    return CUDA_SUCCESS;
}

CUresult ob_cuKernelGetName(ob_thread *thread, const char **name, CUkernel hfunc)
{
    ob_kernel *kernel = ob_record_find(OB_HANDLE_CUkernel, hfunc);
    return get_name(thread, (CUfunction)hfunc, true, kernel != NULL ? &kernel->name : NULL, name);
}

CUresult ob_cuFuncGetName(ob_thread *thread, const char **name, CUfunction hfunc)
{
    ob_function *function;
    CUresult result = hfunc != NULL ? ob_function_resolve(thread, hfunc, &function) : CUDA_ERROR_INVALID_VALUE;
    if (result != CUDA_SUCCESS)
        return result;
    ob_node *owner = function->node.owner;
    bool is_named = owner != NULL && owner->kind == OB_HANDLE_CUkernel && ((ob_kernel *)owner)->name != NULL;
    return get_name(thread, ob_pointer_to(function->node.id), false,
                    is_named ? &((ob_kernel *)owner)->name : &function->name, name);
}
