#include "server/handover/record.h"

#include <stdlib.h>

#include "server/core/handles.h"
#include "server/core/outbox.h"

void ob_draft_value(ob_draft *draft, const void *value, size_t size)
{
    if (size == 0)
        return;
    uint8_t *at = ob_buffer_extend(&draft->buffer, ob_value_wire_size(size));
    if (at != NULL)
        ob_put_value(&at, value, size);
    draft->has_failed |= at == NULL;
}

void ob_draft_block(ob_draft *draft, const void *bytes, size_t size)
{
    ob_draft_word(draft, size);
    ob_draft_value(draft, bytes, size);
}

static const char *name_of(CUresult result)
{
    return ob_result_name(result) != NULL ? ob_result_name(result) : "an unknown error";
}

ob_status ob_move_check(CUresult result, const char *what, ob_error *error)
{
    if (ob_result_is_sticky(result))
        return ob_error_set(error, OB_INVALID, "a kernel has faulted");
    return result == CUDA_SUCCESS ? OB_OK : ob_error_set(error, OB_INVALID, "cannot %s (%s)", what, name_of(result));
}

void ob_arrival_must(CUresult result, const char *what)
{
    if (result == CUDA_ERROR_OUT_OF_MEMORY)
        ob_outbox_give_up("it has no room for %s, on its GPU or under the key's limits", what);
    if (result != CUDA_SUCCESS)
        ob_outbox_give_up("it cannot rebuild %s (%s)", what, name_of(result));
}

void ob_arrival_refuse(void)
{
    ob_outbox_give_up("a record of the session is malformed");
}

void ob_arrival_start_over(const char *why)
{
    ob_outbox_send((ob_notice){.type = OB_NOTICE_MOVE, .code = OB_MOVE_SPOILT}, NULL);
    ob_outbox_give_up("%s", why);
}

void *ob_arrival_allocate(size_t count, size_t size)
{
    void *bytes = calloc(ob_max(count, 1), size);
    if (bytes == NULL)
        ob_outbox_give_up("the server is out of memory");
    return bytes;
}

void *ob_arrival_import(ob_handle_kind kind, ob_handle name)
{
    void *real;
    if (!ob_handles_import(kind, name, &real))
        ob_outbox_give_up("something of the session's refers to an object that no longer exists");
    return real;
}

CUresult ob_move_enter(ob_handle context)
{
    void *real;
    return ob_handles_import(OB_HANDLE_CUcontext, context, &real) ? ob_driver.cuCtxSetCurrent(real)
                                                                  : CUDA_ERROR_INVALID_CONTEXT;
}
