#include "server/jit.h"

CUresult ob_jit_unpack(const ob_jit_options *options, char *info_log, char *error_log, void *values[OB_MAX_JIT_OPTIONS])
{
    if (options == NULL || options->count > OB_MAX_JIT_OPTIONS)
        return CUDA_ERROR_INVALID_VALUE;
    for (uint32_t i = 0; i < options->count; i++) {
        uint64_t value = options->values[i];
        switch (options->keys[i]) {
        case CU_JIT_INFO_LOG_BUFFER:
            value = ob_handle_of(info_log);
            break;
        case CU_JIT_ERROR_LOG_BUFFER:
            value = ob_handle_of(error_log);
            break;
        case CU_JIT_INFO_LOG_BUFFER_SIZE_BYTES:
            value = options->info_log_size;
            break;
        case CU_JIT_ERROR_LOG_BUFFER_SIZE_BYTES:
            value = options->error_log_size;
            break;
        default:
            if (!ob_jit_option_is_number(options->keys[i]))
                return CUDA_ERROR_INVALID_VALUE;
        }
        values[i] = ob_pointer_to(value);
    }
    return CUDA_SUCCESS;
}

void ob_jit_repack(ob_jit_options *options, void *const values[OB_MAX_JIT_OPTIONS])
{
    for (uint32_t i = 0; i < options->count; i++)
        if (ob_jit_option_is_number(options->keys[i]))
            options->values[i] = ob_handle_of(values[i]);
}
