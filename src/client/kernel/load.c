/* A load that has succeeded before, in any session, is posted under a handle that we pick. */
#include "client/kernel/load.h"

#include "client/kernel/lookup.h"
#include "client/memory/memory.h"
#include "client/model/capture.h"
#include "client/model/device.h"
#include "client/model/function.h"
#include "client/model/remembered.h"
#include "client/model/spares.h"
#include "generated/client_calls.h"

static uint64_t identify(const ob_digest *digest, const ob_jit_options *options, bool is_module)
{
    if (options->symbols_size > 0) /* they may be addresses */
        return 0;
    uint64_t identity = ob_hash(is_module, digest, sizeof *digest);
    for (uint32_t i = 0; i < options->count; i++) {
        bool is_input = ob_jit_option_is_number(options->keys[i]) && options->keys[i] != CU_JIT_WALL_TIME;
        uint32_t option[] = {options->keys[i], is_input ? (uint32_t)options->values[i] : 0};
        identity = ob_hash(identity, option, sizeof option);
    }
    return identity;
}

static bool has_outputs(const ob_jit_options *options)
{
    for (uint32_t i = 0; i < options->count; i++) {
        CUjit_option key = options->keys[i];
        if (!ob_jit_option_is_number(key) || key == CU_JIT_THREADS_PER_BLOCK || key == CU_JIT_WALL_TIME ||
            key == CU_JIT_INFO_LOG_BUFFER_SIZE_BYTES || key == CU_JIT_ERROR_LOG_BUFFER_SIZE_BYTES)
            return true;
    }
    return false;
}

CUresult ob_load(ob_thread *thread, const ob_buffer *images, unsigned count, const ob_digest *digest, ob_jit *jit,
                 bool is_module, ob_handle *handle)
{
    ob_context *context = thread->context;
    uint64_t identity = identify(digest, &jit->options, is_module);
    uint64_t history = context != NULL ? context->history : 0;
    uint64_t key = has_outputs(&jit->options) || history == 0
                       ? 0
                       : ob_remembered_key(OB_QUESTION_LOAD, identity, &history, sizeof history);
    CUresult result;
    ob_sole_kernel sole = {0};
    ob_parameter parameters[OB_MAX_FOUND_PARAMETERS];
    bool ahead = identity != 0 && ob_may_load_ahead(thread, context);
    if (images->size <= OB_COPY_PIECE && ob_remembered_success(thread, key) && ahead) {
        *handle = ob_session_pick_handle(thread->session);
        result = ob_submit_obLoadAgain(thread, OB_POST, images->bytes, images->size, count, &jit->options, is_module,
                                       *handle);
    } else {
        if (history != 0 && ob_spares_size(thread, context->facts.device) > 0 && !ob_capture_is_any_active() &&
            !ob_device_has_ample_memory(thread, context))
            ob_spares_make_room(thread);
        result = ob_call_obLoad(thread, images->bytes, images->size, count, &jit->options, jit->symbols.bytes,
                                jit->info_log, jit->error_log, is_module ? handle : NULL, is_module ? NULL : handle,
                                ahead ? &sole : NULL, ahead ? parameters : NULL);
        ob_jit_report(jit);
    }
    if (result != CUDA_SUCCESS)
        return result;
    if (!ob_code_record(is_module ? OB_HANDLE_CUmodule : OB_HANDLE_CUlibrary, *handle,
                        is_module ? &context->node : NULL, identity))
        return CUDA_ERROR_OUT_OF_MEMORY;
    ob_remember_success(thread, key);
    if (ahead && context != NULL && context->history == history)
        ob_lookup_foresee(thread, identity, history, &sole, parameters);
    return CUDA_SUCCESS;
}
