/* The JIT linker. It runs on the server; its inputs, logs and image are the program's. */
#include <stdlib.h>

#include "client/kernel/images.h"
#include "client/kernel/jit.h"
#include "client/model/context.h"
#include "client/session/file.h"
#include "client/session/records.h"
#include "generated/client_calls.h"

enum { PIECE = OB_MAX_MESSAGE_BODY / 2 };

typedef struct link_state {
    ob_node node;
    ob_jit jit;
    ob_buffer image;
    unsigned long long context_id;
} link_state;

/* Under the client's lock. The worker destroys no link during one, and must not stop its dispatcher for that long. */
static unsigned steps_under_way;

/* The last arguments of each step. */
#define REPORT_TO(jit)                                                                                                 \
    &(jit).options, (jit).info_log, (jit).shown.info_log_size, (jit).error_log, (jit).shown.error_log_size

static void release_link(ob_node *node)
{
    ob_buffer_free(&((link_state *)node)->image);
}

static const ob_record_hooks link_hooks = {.free_members = release_link};

CUresult ob_cuLinkCreate_v2(ob_thread *thread, unsigned int numOptions, CUjit_option *options, void **optionValues,
                            CUlinkState *stateOut)
{
    if (stateOut == NULL)
        return CUDA_ERROR_INVALID_VALUE;
    ob_handle handle = ob_session_pick_handle(thread->session);
    link_state *link = ob_record_ensure(OB_HANDLE_CUlinkState, handle, sizeof *link, NULL, &link_hooks);
    if (link == NULL)
        return CUDA_ERROR_OUT_OF_MEMORY;
    link->context_id = thread->context != NULL ? thread->context->facts.id : 0;
    ob_jit *jit = &link->jit;
    CUresult result = ob_jit_pack(thread, numOptions, options, optionValues, jit);
    if (result == CUDA_SUCCESS) {
        result = ob_call_obLinkCreate(thread, handle, &jit->options, jit->symbols.bytes, jit->info_log, jit->error_log);
        ob_jit_report(jit);
    }
    ob_buffer_free(&jit->symbols);
    if (result == CUDA_SUCCESS)
        *stateOut = ob_pointer_to(handle);
    else
        ob_record_remove(OB_HANDLE_CUlinkState, ob_pointer_to(handle));
    return result;
}

CUresult ob_cuLinkAddData_v2(ob_thread *thread, CUlinkState state, CUjitInputType type, void *data, size_t size,
                             const char *name, unsigned int numOptions, CUjit_option *options, void **optionValues)
{
    link_state *link = ob_record_find(OB_HANDLE_CUlinkState, state);
    if (link == NULL)
        return CUDA_ERROR_INVALID_HANDLE;
    ob_jit own;
    ob_images input = {0};
    CUresult result = ob_jit_pack(thread, numOptions, options, optionValues, &own);
    if (result == CUDA_SUCCESS)
        result = ob_images_send_input(thread, type, data, size, &own.options, &link->jit.shown, &input);
    if (result == CUDA_SUCCESS) {
        steps_under_way++;
        result = ob_call_obLinkAdd(thread, link->node.id, type, input.list.bytes, input.list.size, name, &own.options,
                                   own.symbols.bytes, REPORT_TO(link->jit));
        steps_under_way--;
        ob_jit_report(&own);
        ob_jit_report(&link->jit);
    }
    ob_buffer_free(&own.symbols);
    ob_buffer_free(&input.list);
    return result;
}

CUresult ob_cuLinkAddFile_v2(ob_thread *thread, CUlinkState state, CUjitInputType type, const char *path,
                             unsigned int numOptions, CUjit_option *options, void **optionValues)
{
    if (ob_record_find(OB_HANDLE_CUlinkState, state) == NULL)
        return CUDA_ERROR_INVALID_HANDLE;
    ob_buffer contents = {0};
    CUresult result = ob_file_read(path, &contents);
    if (result == CUDA_ERROR_FILE_NOT_FOUND) /* as NVIDIA's driver answers, whatever its header says */
        result = CUDA_ERROR_INVALID_VALUE;
    if (result == CUDA_SUCCESS)
        result = ob_cuLinkAddData_v2(thread, state, type, contents.bytes, contents.size + (type == CU_JIT_INPUT_PTX),
                                     path, numOptions, options, optionValues);
    ob_buffer_free(&contents);
    return result;
}

static CUresult fetch_rest(ob_thread *thread, link_state *link, size_t size)
{
    if (size > OB_MAX_COMMAND ||
        (size > link->image.size && ob_buffer_extend(&link->image, size - link->image.size) == NULL))
        return CUDA_ERROR_OUT_OF_MEMORY;
    CUresult result = CUDA_SUCCESS;
    for (size_t at = OB_LINK_IMAGE_START; at < size && result == CUDA_SUCCESS; at += PIECE)
        result = ob_call_obLinkRead(thread, link->node.id, at, link->image.bytes + at, ob_min(size - at, PIECE));
    return result;
}

CUresult ob_cuLinkComplete(ob_thread *thread, CUlinkState state, void **cubinOut, size_t *sizeOut)
{
    link_state *link = ob_record_find(OB_HANDLE_CUlinkState, state);
    if (link == NULL || cubinOut == NULL)
        return link == NULL ? CUDA_ERROR_INVALID_HANDLE : CUDA_ERROR_INVALID_VALUE;
    size_t size = 0;
    link->image.size = 0;
    if (ob_buffer_extend(&link->image, OB_LINK_IMAGE_START) == NULL)
        return CUDA_ERROR_OUT_OF_MEMORY;
    steps_under_way++;
    CUresult result = ob_call_obLinkComplete(thread, link->node.id, &size, link->image.bytes, REPORT_TO(link->jit));
    steps_under_way--;
    ob_jit_report(&link->jit);
    if (result == CUDA_SUCCESS)
        result = fetch_rest(thread, link, size);
    if (result != CUDA_SUCCESS)
        return result;
    *cubinOut = link->image.bytes;
    if (sizeOut != NULL)
        *sizeOut = size;
    return CUDA_SUCCESS;
}

CUresult ob_cuLinkDestroy(ob_thread *thread, CUlinkState state)
{
    const link_state *link = ob_record_find(OB_HANDLE_CUlinkState, state);
    if (link == NULL)
        return CUDA_ERROR_INVALID_HANDLE;
    unsigned long long made_in = link->context_id;
    ob_record_remove(OB_HANDLE_CUlinkState, state);
    bool is_sure = steps_under_way == 0 && thread->context != NULL && thread->context->fault == CUDA_SUCCESS &&
                   thread->context->active && thread->context->facts.id == made_in;
    return ob_submit_obLinkDestroy(thread, ob_post_if(is_sure), ob_handle_of(state));
}
