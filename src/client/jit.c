#include "client/jit.h"

#include "client/entry.h"

CUresult ob_jit_pack(unsigned count, const CUjit_option *keys, void *const *values, ob_jit *jit)
{
    *jit = (ob_jit){.options.count = count};
    if (count > OB_MAX_JIT_OPTIONS || (count > 0 && (keys == NULL || values == NULL)))
        return CUDA_ERROR_INVALID_VALUE;
    for (unsigned i = 0; i < count; i++) {
        uint32_t log_size = (uint32_t)ob_min((uint32_t)ob_handle_of(values[i]), OB_MAX_JIT_LOG);
        jit->options.keys[i] = keys[i];
        if (ob_jit_option_is_number(keys[i]))
            jit->options.values[i] = ob_handle_of(values[i]);
        if (keys[i] == CU_JIT_INFO_LOG_BUFFER)
            jit->info_log = values[i];
        else if (keys[i] == CU_JIT_ERROR_LOG_BUFFER)
            jit->error_log = values[i];
        else if (keys[i] == CU_JIT_INFO_LOG_BUFFER_SIZE_BYTES)
            jit->options.info_log_size = log_size;
        else if (keys[i] == CU_JIT_ERROR_LOG_BUFFER_SIZE_BYTES)
            jit->options.error_log_size = log_size;
        else if ((unsigned)keys[i] >= CU_JIT_NUM_OPTIONS)
            return CUDA_ERROR_INVALID_VALUE;
        else if (!ob_jit_option_is_number(keys[i]))
            return ob_unsupported("a JIT option that lists symbols");
    }
    return CUDA_SUCCESS;
}

void ob_jit_report(const ob_jit *jit, void **values)
{
    /* Only what changed, because an array of inputs alone may be constant. */
    for (unsigned i = 0; i < jit->options.count; i++)
        if (ob_jit_option_is_number(jit->options.keys[i]) && ob_handle_of(values[i]) != jit->options.values[i])
            values[i] = ob_pointer_to(jit->options.values[i]);
}
