#include "server/core/call.h"

#include <stdatomic.h>
#include <stdlib.h>

#include "protocol/messages.h"
#include "server/core/driver.h"
#include "server/core/handles.h"
#include "server/core/outbox.h"

enum { SCRATCH_ALIGNMENT = 128 }; /* of CUtensorMap */

struct ob_scratch {
    struct ob_scratch *next;
    _Alignas(SCRATCH_ALIGNMENT) uint8_t bytes[];
};

static _Thread_local ob_call *current_call;
static _Thread_local unsigned current_op;
static _Atomic ob_call_runner runner;

void ob_call_set_runner(ob_call_runner other)
{
    runner = other;
}

ob_call *ob_call_current(void)
{
    return current_call;
}

void ob_call_select_context(const ob_call *call)
{
    void *real;
    ob_handles_import(OB_HANDLE_CUcontext, call->context, &real);
    ob_driver.cuCtxSetCurrent(real);
}

CUresult ob_call_run(ob_call *call, unsigned op, void *arguments, size_t size)
{
    if (ob_unlikely(op >= OB_OP_COUNT || ob_decoders[op] == NULL))
        ob_outbox_give_up("the client sent unknown command %u", op);
    current_call = call;
    current_op = op;
    call->arguments = ob_reader_over(arguments, size);
    call->refusal = CUDA_SUCCESS;
    ob_buffer_reset(&call->reply);

    ob_call_runner run = atomic_load_explicit(&runner, memory_order_relaxed);
    CUresult result = ob_unlikely(run != NULL) ? run(call, op) : ob_decoders[op](call);

    for (struct ob_scratch *next; call->scratch != NULL; call->scratch = next) {
        next = call->scratch->next;
        free(call->scratch);
    }
    if (ob_likely(call->refusal == CUDA_SUCCESS))
        return result;
    ob_buffer_reset(&call->reply);
    return call->refusal;
}

CUresult ob_call_malformed(ob_call *call)
{
    (void)call;
    ob_outbox_give_up("the client sent malformed arguments for %s", ob_ops[current_op].name);
}

void ob_call_refuse(ob_call *call, CUresult why)
{
    if (call->refusal == CUDA_SUCCESS)
        call->refusal = why;
}

void *ob_call_scratch(ob_call *call, const void *initial, size_t size)
{
    if (size > OB_MAX_MESSAGE_BODY) {
        ob_call_refuse(call, CUDA_ERROR_INVALID_VALUE);
        return NULL;
    }
    struct ob_scratch *scratch =
        aligned_alloc(SCRATCH_ALIGNMENT, sizeof *scratch + ob_align_up(size + 1, SCRATCH_ALIGNMENT));
    if (scratch == NULL) {
        ob_call_refuse(call, CUDA_ERROR_OUT_OF_MEMORY);
        return NULL;
    }
    scratch->next = call->scratch;
    call->scratch = scratch;
    return initial != NULL ? memcpy(scratch->bytes, initial, size) : memset(scratch->bytes, 0, size);
}

void *ob_call_import(ob_call *call, ob_handle_kind kind, ob_handle handle)
{
    void *real;
    if (ob_unlikely(!ob_handles_import(kind, handle, &real)))
        ob_call_refuse(call, kind == OB_HANDLE_CUcontext ? CUDA_ERROR_INVALID_CONTEXT : CUDA_ERROR_INVALID_HANDLE);
    return real;
}

void ob_call_import_all(ob_call *call, ob_handle_kind kind, void *handles, size_t size)
{
    void **each = handles;
    for (size_t i = 0; each != NULL && i < size / sizeof *each; i++)
        each[i] = ob_call_import(call, kind, ob_handle_of(each[i]));
}

void ob_call_export_all(ob_call *call, ob_handle_kind kind, void *handles, size_t size, ob_handle owner, bool is_new)
{
    void **each = handles;
    for (size_t i = 0; each != NULL && i < size / sizeof *each; i++) {
        ob_handle handle = ob_handles_export(kind, each[i], owner, is_new);
        if (handle == 0 && each[i] != NULL)
            ob_call_refuse(call, CUDA_ERROR_OUT_OF_MEMORY);
        each[i] = ob_pointer_to(handle);
    }
}

void ob_call_export_weak(ob_call *call, ob_handle_kind kind, void *handle)
{
    void **real = handle;
    if (!ob_handles_knows(kind, *real))
        *real = NULL;
    ob_call_export_all(call, kind, handle, sizeof *real, 0, false);
}

void ob_call_reply(ob_call *call, const void *bytes, size_t size)
{
    uint8_t *at = ob_buffer_extend(&call->reply, ob_block_wire_size(bytes, size));
    if (at == NULL || call->reply.size > OB_MAX_MESSAGE_BODY)
        ob_call_refuse(call, CUDA_ERROR_OUT_OF_MEMORY);
    else
        ob_put_block(&at, bytes, size);
}
