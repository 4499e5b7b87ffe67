/* One command while it runs: what the generated decoders and the hand-written ob_serve_ functions work with. */
#pragma once

#include "base/buffer.h"
#include "generated/calls.h"
#include "protocol/wire.h"

typedef struct ob_call {
    ob_reader arguments;
    ob_handle context; /* the client thread's, which is current here too */
    uint32_t thread;   /* the client's */
    ob_buffer bulk;    /* the bulk bytes that came before a posted command */
    void *landed;      /* or, until a command takes them, those that `ob_staging_land` gave a place */
    size_t landed_size;
    ob_buffer reply;
    CUresult refusal; /* set when an argument is unusable, or the reply cannot be made */
    struct ob_scratch *scratch;
    bool is_dispatchers; /* and so runs in the order of the commands */
} ob_call;

typedef CUresult (*ob_decoder)(ob_call *call);
extern const ob_decoder ob_decoders[OB_OP_COUNT];

/* The call that this thread is running. */
ob_call *ob_call_current(void);

/* Makes the call's context current on this thread; none, if its handle names none. The dispatcher does so only when the
 * client's changes, so a call that leaves another context current must end with this. */
void ob_call_select_context(const ob_call *call);

/* Decodes and runs a command; `call->reply` then holds its outputs. */
CUresult ob_call_run(ob_call *call, unsigned op, void *arguments, size_t size);

/* From now on, commands go to a runner, which calls their decoders. */
typedef CUresult (*ob_call_runner)(ob_call *call, unsigned op);
void ob_call_set_runner(ob_call_runner other);

/* Ends the session: a client that sends such bytes cannot be reasoned with. */
_Noreturn CUresult ob_call_malformed(ob_call *call);

/* Makes `why` the call's result, unless an earlier refusal stands. Success changes nothing. */
void ob_call_refuse(ob_call *call, CUresult why);

/* These set `call->refusal` when they fail. */

/* `size` bytes, copied from `initial` or else zero, aligned for any CUDA type and freed when the call ends. */
void *ob_call_scratch(ob_call *call, const void *initial, size_t size);
void *ob_call_import(ob_call *call, ob_handle_kind kind, ob_handle handle);
/* In place, for `size` bytes of handles; `handles` may be null. */
void ob_call_import_all(ob_call *call, ob_handle_kind kind, void *handles, size_t size);
void ob_call_export_all(ob_call *call, ob_handle_kind kind, void *handles, size_t size, ob_handle owner, bool is_new);
/* For one handle that the driver merely remembers, as a texture does its array: null if it has been destroyed. */
void ob_call_export_weak(ob_call *call, ob_handle_kind kind, void *handle);
void ob_call_reply(ob_call *call, const void *bytes, size_t size);

static inline size_t ob_text_size(const char *text, size_t capacity)
{
    return text != NULL ? ob_min(strnlen(text, capacity) + 1, capacity) : 0;
}
