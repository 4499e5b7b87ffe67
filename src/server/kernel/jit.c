#include "server/kernel/jit.h"

#include "server/core/call.h"

static void **read_list(ob_reader *symbols, CUjit_option key, uint32_t length)
{
    void **list = ob_call_scratch(ob_call_current(), NULL, ob_array_size(length, sizeof *list));
    for (uint32_t i = 0; list != NULL && i < length; i++) {
        if (key == CU_JIT_GLOBAL_SYMBOL_ADDRESSES)
            list[i] = ob_pointer_to(ob_get_word(symbols));
        else if ((list[i] = ob_get_string(symbols)) == NULL)
            return NULL;
    }
    return symbols->failed ? NULL : list;
}

CUresult ob_jit_unpack(const ob_jit_options *options, const void *symbols, char *info_log, char *error_log,
                       void *values[OB_MAX_JIT_OPTIONS])
{
    if (options == NULL || options->count > OB_MAX_JIT_OPTIONS)
        return CUDA_ERROR_INVALID_VALUE;
    ob_reader lists = ob_reader_over((void *)symbols, symbols != NULL ? options->symbols_size : 0);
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
            value = info_log != NULL ? options->info_log_size : 0;
            break;
        case CU_JIT_ERROR_LOG_BUFFER_SIZE_BYTES:
            value = error_log != NULL ? options->error_log_size : 0;
            break;
        default:
            if (ob_jit_option_is_list(options->keys[i])) {
                uint32_t length = ob_jit_list_length(options, options->keys[i]);
                value = value != 0 ? ob_handle_of(read_list(&lists, options->keys[i], length)) : 0;
                if (value == 0 && length > 0)
                    return CUDA_ERROR_INVALID_VALUE;
            } else if (!ob_jit_option_is_number(options->keys[i])) {
                return CUDA_ERROR_INVALID_VALUE;
            }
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
