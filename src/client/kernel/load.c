/* A load is posted, under a handle that we pick, if it has succeeded before in any session, or if its cubin is sound
 * and like others that have loaded. */
#include "client/kernel/load.h"

#include <link.h>

#include "client/kernel/lookup.h"
#include "client/kernel/prediction.h"
#include "client/kernel/variable.h"
#include "client/memory/memory.h"
#include "client/model/arena.h"
#include "client/model/capture.h"
#include "client/model/device.h"
#include "client/model/function.h"
#include "client/model/memo.h"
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

typedef struct home {
    uintptr_t image, segment;
} home;

static int find_segment(struct dl_phdr_info *object, size_t size, void *argument)
{
    (void)size;
    home *found = argument;
    for (const ElfW(Phdr) *part = object->dlpi_phdr; part < object->dlpi_phdr + object->dlpi_phnum; part++) {
        uintptr_t start = object->dlpi_addr + part->p_vaddr;
        if (part->p_type == PT_LOAD && !(part->p_flags & PF_W) && found->image - start < part->p_filesz)
            found->segment = start;
    }
    return found->segment != 0;
}

/* Names the loads of the fat binaries in one read-only part of a program or shared library. They are as one toolchain
 * left them, and with a cubin for each GPU and lazy loading, the driver only reads their tables. Zero for any other. */
static uint64_t hash_family(const ob_images *images)
{
    home found = {ob_handle_of(images->sole), 0};
    if (images->is_ready)
        dl_iterate_phdr(find_segment, &found);
    return found.segment != 0 ? ob_hash(OB_OP_obLoad, &found.segment, sizeof found.segment) : 0;
}

static CUresult ask(ob_thread *thread, const ob_images *images, ob_jit *jit, bool is_module, ob_handle *handle,
                    ob_foresight *foresight)
{
    ob_context *context = thread->context;
    if (context != NULL && context->history != 0 &&
        (ob_spares_size(thread, context->facts.device) > 0 || ob_arenas_first() != NULL) &&
        !ob_capture_is_any_active() && !ob_device_has_ample_memory(thread, context))
        ob_spares_make_room(thread);
    CUresult result = ob_call_obLoad(thread, images->list.bytes, images->list.size, images->count, &jit->options,
                                     jit->symbols.bytes, jit->info_log, jit->error_log, is_module ? handle : NULL,
                                     is_module ? NULL : handle, foresight->most, &foresight->size, foresight->list);
    ob_jit_report(jit);
    return result;
}

/* Without lazy loading, a library enters every context at once, and needs a cubin for each. */
static bool is_worth_reading(const ob_thread *thread, const ob_images *images, const ob_jit *jit, bool is_module)
{
    return thread->context != NULL && thread->context->active && jit->options.count == 0 &&
           (is_module ||
            (ob_model_of(thread)->loading_mode == CU_MODULE_LAZY_LOADING && (images->is_ready || !images->is_fat)));
}

static uint64_t key_of_load(const ob_context *context, const ob_jit *jit, uint64_t identity)
{
    return has_outputs(&jit->options) || context == NULL || context->history == 0
               ? 0
               : ob_remembered_key(OB_QUESTION_LOAD, identity, &context->history, sizeof context->history);
}

/* Takes over `cubin`, which may be null. */
static CUresult load(ob_thread *thread, const ob_images *images, ob_jit *jit, bool is_module, uint64_t identity,
                     ob_cubin *cubin, ob_handle *handle)
{
    ob_context *context = thread->context;
    bool ahead = identity != 0 && (is_module ? ob_may_load_ahead : ob_may_find_ahead)(thread, context);
    uint64_t history = context != NULL ? context->history : 0, key = key_of_load(context, jit, identity);
    uint64_t family = is_module || cubin == NULL ? 0 : hash_family(images);
    bool is_remembered = ob_remembered_success(thread, key);
    bool posts = ahead && images->list.size <= OB_COPY_PIECE &&
                 (is_remembered || (family != 0 && ob_memo_is_proven(thread, family)) ||
                  ob_predict_load(thread, context, cubin));
    /* Looking into a library's other fat binaries may compile what the program never uses. */
    bool is_compiled = is_module || !images->is_fat || images->is_ready;
    ob_foresight foresight = ob_foresight_begin(thread, ahead && !posts && is_compiled ? OB_FEW_KERNELS : 0);
    CUresult result;
    if (posts) {
        *handle = ob_session_pick_handle(thread->session);
        bool is_news = !is_remembered && ob_model_of(thread)->remembered.uses_cache;
        result = ob_submit_obLoadAgain(thread, OB_POST, images->list.bytes, images->list.size, images->count,
                                       &jit->options, is_module, *handle, is_news ? key : 0);
    } else if ((result = ask(thread, images, jit, is_module, handle, &foresight)) == CUDA_SUCCESS) {
        ob_remember_success(thread, key);
    }
    ob_memo_note(thread, family, result);
    int kind = is_module ? OB_HANDLE_CUmodule : OB_HANDLE_CUlibrary;
    if (result == CUDA_SUCCESS && !ob_code_record(kind, *handle, is_module ? &context->node : NULL, identity))
        result = CUDA_ERROR_OUT_OF_MEMORY;
    ob_code *code = result == CUDA_SUCCESS ? ob_record_find(kind, ob_pointer_to(*handle)) : NULL;
    bool holds = code != NULL && context != NULL && context->history == history;
    if (holds && is_module && !posts)
        ob_prediction_note_load(thread, context, cubin);
    if (code != NULL && code->cubin == NULL)
        code->cubin = cubin;
    else
        ob_cubin_free(cubin);
    ob_foresight_end(thread, &foresight, holds ? code : NULL, context);
    return result;
}

CUresult ob_load(ob_thread *thread, const ob_images *images, ob_jit *jit, bool is_module, ob_handle *handle)
{
    uint64_t identity = identify(&images->digest, &jit->options, is_module);
    if (is_module && thread->context != NULL && jit->options.count == 0 &&
        ob_module_take_copy(thread, images, identity, handle))
        return CUDA_SUCCESS;
    bool reads = is_worth_reading(thread, images, jit, is_module) &&
                 !ob_remembered_success(thread, key_of_load(thread->context, jit, identity));
    return load(thread, images, jit, is_module, identity, reads ? ob_prediction_read(thread, images) : NULL, handle);
}
