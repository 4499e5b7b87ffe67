/* Attributes of kernels and functions. Libraries read and set them around every launch, so a repeated setting is
 * dropped, and one that has succeeded before is posted. */
#include "client/model/device.h"
#include "client/model/function_record.h"
#include "client/model/memo.h"
#include "client/model/remembered.h"
#include "client/session/records.h"
#include "generated/client_calls.h"

static uint32_t bit_of(CUfunction_attribute attribute)
{
    return (unsigned)attribute < CU_FUNC_ATTRIBUTE_MAX ? 1U << attribute : 0;
}

/* What says that a setting has succeeded before: in this session, and in any. */
typedef struct proof {
    uint64_t hash, key;
} proof;

/* Every function of an architecture takes the same values of these. */
static bool is_hint(CUfunction_attribute attribute)
{
    return attribute == CU_FUNC_ATTRIBUTE_PREFERRED_SHARED_MEMORY_CARVEOUT ||
           attribute == CU_FUNC_ATTRIBUTE_NON_PORTABLE_CLUSTER_SIZE_ALLOWED ||
           attribute == CU_FUNC_ATTRIBUTE_CLUSTER_SCHEDULING_POLICY_PREFERENCE;
}

static proof proof_of_setting(ob_question question, const void *handle, CUdevice device, uint64_t identity,
                              const ob_attributes *now, CUfunction_attribute attribute, int value)
{
    int setting[] = {device, (int)attribute, value};
    if (is_hint(attribute)) {
        uint64_t hash =
            ob_hash((uint64_t)now->values[CU_FUNC_ATTRIBUTE_BINARY_VERSION] << 8 | question, setting, sizeof setting);
        return (proof){hash, hash};
    }
    uint64_t state = ob_remembered_key(question, identity, now, sizeof *now);
    return (proof){ob_hash(ob_handle_of(handle), setting, sizeof setting),
                   ob_remembered_key(question, state, setting, sizeof setting)};
}

/* cuda.h allows as much dynamic shared memory as the device has beside the static. */
static ob_how how_to_set(const ob_thread *thread, const ob_attributes *now, CUdevice device,
                         CUfunction_attribute attribute, int value, proof p)
{
    int room = ob_device_attribute(device, CU_DEVICE_ATTRIBUTE_MAX_SHARED_MEMORY_PER_BLOCK_OPTIN) -
               now->values[CU_FUNC_ATTRIBUTE_SHARED_SIZE_BYTES];
    bool fits = attribute == CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES && value >= 0 && value <= room;
    return ob_post_if(fits || ob_memo_is_proven(thread, p.hash) || ob_remembered_success(thread, p.key));
}

static CUresult note_success(ob_thread *thread, ob_how how, proof p)
{
    ob_memo_prove(thread, p.hash);
    if (how == OB_WAIT)
        ob_remember_success(thread, p.key);
    return CUDA_SUCCESS;
}

static CUresult find_kernel(ob_thread *thread, CUkernel handle, CUdevice device, ob_kernel **kernel)
{
    for (;;) {
        if ((*kernel = ob_record_find(OB_HANDLE_CUkernel, handle)) == NULL)
            return CUDA_ERROR_INVALID_HANDLE;
        if (!ob_device_exists(device))
            return CUDA_ERROR_INVALID_DEVICE;
        if (ob_likely((*kernel)->devices[device].described))
            return CUDA_SUCCESS;
        ob_attributes attributes;
        uint64_t changes = ob_attribute_changes;
        CUresult result = ob_call_obDescribeKernel(thread, handle, device, &attributes);
        if (result != CUDA_SUCCESS)
            return result;
        if (changes == ob_attribute_changes && ob_record_find(OB_HANDLE_CUkernel, handle) != NULL) {
            (*kernel)->devices[device].attributes = attributes;
            (*kernel)->devices[device].described = true;
        }
    }
}

CUresult ob_cuKernelGetAttribute(ob_thread *thread, int *pi, CUfunction_attribute attrib, CUkernel kernel, CUdevice dev)
{
    ob_kernel *record;
    CUresult result = find_kernel(thread, kernel, dev, &record);
    if (result != CUDA_SUCCESS)
        return result;
    if (pi == NULL || !(record->devices[dev].attributes.known & bit_of(attrib)))
        return ob_recall_cuKernelGetAttribute(thread, ob_attribute_changes, pi, attrib, kernel, dev);
    *pi = record->devices[dev].attributes.values[attrib];
    return CUDA_SUCCESS;
}

/* Functions that were found through a library's module may be this kernel's, unknown to us. */
static void doubt_functions_of_modules(const ob_kernel *kernel)
{
    const ob_node *library = kernel->node.owner;
    if (library == NULL || !((const ob_code *)library)->has_modules)
        return;
    for (const ob_node *module = library->first_owned; module != NULL; module = module->next)
        for (ob_node *node = module->first_owned; module->kind == OB_HANDLE_CUmodule && node != NULL; node = node->next)
            if (node->kind == OB_HANDLE_CUfunction)
                ((ob_function *)node)->described = false;
}

static void pass_on_to_functions(ob_kernel *kernel, CUdevice device, CUfunction_attribute attribute)
{
    const ob_kernel_on_device *settings = &kernel->devices[device];
    for (ob_node *node = kernel->node.first_owned; node != NULL; node = node->next) {
        ob_function *function = (ob_function *)node;
        if (function->device != device)
            continue;
        if (bit_of(attribute) & ~function->overridden)
            function->attributes.values[attribute] = settings->attributes.values[attribute];
        if (!function->has_own_preference)
            function->preference = settings->preference;
        ob_function_rehash(function);
    }
    doubt_functions_of_modules(kernel);
    ob_attribute_changes++;
}

CUresult ob_cuKernelSetAttribute(ob_thread *thread, CUfunction_attribute attrib, int val, CUkernel kernel, CUdevice dev)
{
    ob_kernel *record;
    CUresult result = find_kernel(thread, kernel, dev, &record);
    if (result != CUDA_SUCCESS)
        return result;
    ob_kernel_on_device *now = &record->devices[dev];
    if ((now->set & bit_of(attrib)) && now->attributes.values[attrib] == val)
        return CUDA_SUCCESS;
    proof p = proof_of_setting(OB_QUESTION_KERNEL_SETTING, kernel, ob_devices[dev].on_wire, now->identity,
                               &now->attributes, attrib, val);
    ob_how how = how_to_set(thread, &now->attributes, dev, attrib, val, p);
    if ((result = ob_submit_cuKernelSetAttribute(thread, how, attrib, val, kernel, dev)) != CUDA_SUCCESS)
        return result;
    if (bit_of(attrib))
        now->attributes.values[attrib] = val;
    now->set |= bit_of(attrib);
    pass_on_to_functions(record, dev, attrib);
    return note_success(thread, how, p);
}

static ob_how how_to_prefer(CUfunc_cache config)
{
    return ob_post_if((unsigned)config <= CU_FUNC_CACHE_PREFER_EQUAL);
}

CUresult ob_cuKernelSetCacheConfig(ob_thread *thread, CUkernel kernel, CUfunc_cache config, CUdevice dev)
{
    ob_kernel *record;
    CUresult result = find_kernel(thread, kernel, dev, &record);
    if (result != CUDA_SUCCESS || record->devices[dev].preference == (uint64_t)config + 1)
        return result;
    result = ob_submit_cuKernelSetCacheConfig(thread, how_to_prefer(config), kernel, config, dev);
    if (result == CUDA_SUCCESS) {
        record->devices[dev].preference = (uint64_t)config + 1;
        pass_on_to_functions(record, dev, CU_FUNC_ATTRIBUTE_MAX);
    }
    return result;
}

CUresult ob_cuFuncGetAttribute(ob_thread *thread, int *pi, CUfunction_attribute attrib, CUfunction hfunc)
{
    ob_function *function;
    CUresult result = ob_function_resolve(thread, hfunc, &function);
    if (result != CUDA_SUCCESS)
        return result;
    if (pi == NULL || !(function->attributes.known & bit_of(attrib)))
        return ob_recall_cuFuncGetAttribute(thread, ob_attribute_changes, pi, attrib, hfunc);
    *pi = function->attributes.values[attrib];
    return CUDA_SUCCESS;
}

CUresult ob_cuFuncSetAttribute(ob_thread *thread, CUfunction hfunc, CUfunction_attribute attrib, int value)
{
    ob_function *function;
    CUresult result = ob_function_resolve(thread, hfunc, &function);
    if (result != CUDA_SUCCESS ||
        ((function->overridden & bit_of(attrib)) && function->attributes.values[attrib] == value))
        return result;
    CUfunction handle = ob_pointer_to(function->node.id);
    proof p = proof_of_setting(OB_QUESTION_FUNCTION_SETTING, handle, ob_devices[function->device].on_wire,
                               function->identity, &function->attributes, attrib, value);
    ob_how how = how_to_set(thread, &function->attributes, function->device, attrib, value, p);
    if ((result = ob_submit_cuFuncSetAttribute(thread, how, handle, attrib, value)) != CUDA_SUCCESS)
        return result;
    if (bit_of(attrib))
        function->attributes.values[attrib] = value;
    function->overridden |= bit_of(attrib);
    ob_function_rehash(function);
    ob_attribute_changes++;
    return note_success(thread, how, p);
}

CUresult ob_cuFuncSetCacheConfig(ob_thread *thread, CUfunction hfunc, CUfunc_cache config)
{
    ob_function *function;
    CUresult result = ob_function_resolve(thread, hfunc, &function);
    if (result != CUDA_SUCCESS || (function->has_own_preference && function->preference == (uint64_t)config + 1))
        return result;
    result = ob_submit_cuFuncSetCacheConfig(thread, how_to_prefer(config), ob_pointer_to(function->node.id), config);
    if (result == CUDA_SUCCESS) {
        function->preference = (uint64_t)config + 1;
        function->has_own_preference = true;
        ob_function_rehash(function);
        ob_attribute_changes++;
    }
    return result;
}
