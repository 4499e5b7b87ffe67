#include "client/kernel/jit.h"

#include "client/memory/host_memory.h"
#include "protocol/wire.h"

static CUresult add_symbol(ob_buffer *symbols, bool is_address, const void *entry)
{
    size_t size = is_address ? 0 : ob_string_size(entry);
    if (!is_address && (entry == NULL || symbols->size + size > OB_MAX_MESSAGE_BODY))
        return CUDA_ERROR_INVALID_VALUE;
    uint8_t *at = ob_buffer_extend(symbols, OB_WORD + ob_value_wire_size(size));
    if (at == NULL)
        return CUDA_ERROR_OUT_OF_MEMORY;
    if (is_address)
        ob_put_word(&at, ob_handle_of(entry));
    else
        ob_put_block(&at, entry, size);
    return CUDA_SUCCESS;
}

static CUresult add_list(ob_thread *thread, ob_jit *jit, CUjit_option key, void *const *list)
{
    uint32_t length = ob_jit_list_length(&jit->options, key);
    bool of_addresses = key == CU_JIT_GLOBAL_SYMBOL_ADDRESSES;
    CUresult result = of_addresses ? ob_host_memory_scan(thread, list, length * sizeof *list) : CUDA_SUCCESS;
    for (uint32_t i = 0; i < length && result == CUDA_SUCCESS; i++)
        result = add_symbol(&jit->symbols, of_addresses, list[i]);
    return result;
}

CUresult ob_jit_pack(ob_thread *thread, unsigned count, const CUjit_option *keys, void **values, ob_jit *jit)
{
    *jit = (ob_jit){.options.count = count, .values = values};
    if (count > OB_MAX_JIT_OPTIONS || (count > 0 && (keys == NULL || values == NULL)))
        return CUDA_ERROR_INVALID_VALUE;
    for (unsigned i = 0; i < count; i++) {
        uint32_t log_size = (uint32_t)ob_min((uint32_t)ob_handle_of(values[i]), OB_MAX_JIT_LOG);
        jit->options.keys[i] = keys[i];
        jit->options.values[i] = ob_jit_option_is_number(keys[i]) ? ob_handle_of(values[i]) : values[i] != NULL;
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
    }
    CUresult result = CUDA_SUCCESS;
    for (unsigned i = 0; i < count && result == CUDA_SUCCESS; i++)
        if (ob_jit_option_is_list(keys[i]) && values[i] != NULL)
            result = add_list(thread, jit, keys[i], values[i]);
    jit->options.symbols_size = (uint32_t)jit->symbols.size;
    jit->shown = jit->options;
    return result;
}

void ob_jit_report(ob_jit *jit)
{
    /* Only what changed, because an array of inputs alone may be constant, or gone by a link's later steps. */
    for (unsigned i = 0; i < ob_min(jit->shown.count, jit->options.count); i++) {
        if (ob_jit_option_is_number(jit->shown.keys[i]) && jit->shown.values[i] != jit->options.values[i]) {
            jit->shown.values[i] = jit->options.values[i];
            jit->values[i] = ob_pointer_to(jit->options.values[i]);
        }
    }
}
