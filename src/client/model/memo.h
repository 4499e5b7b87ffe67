/* What the server has answered before. The caller holds the client's lock. */
#pragma once

#include "client/model/commands.h"

/* As ob_command_wait, but a command that has succeeded in this context with this `salt` gets the same reply at once. */
CUresult ob_memo_wait(ob_thread *thread, uint64_t salt, ob_reader *reply);

/* A set of hashes, each of a call that succeeded and so can be posted from now on. */
bool ob_memo_is_proven(const ob_thread *thread, uint64_t hash);
void ob_memo_prove(const ob_thread *thread, uint64_t hash);

/* The same for a call that is named by `hash`, or by zero if nothing can prove it: how to make it, and how it went. */
static inline ob_how ob_memo_how(const ob_thread *thread, uint64_t hash)
{
    return ob_post_if(hash != 0 && ob_memo_is_proven(thread, hash));
}

static inline CUresult ob_memo_note(const ob_thread *thread, uint64_t hash, CUresult result)
{
    if (hash != 0 && result == CUDA_SUCCESS)
        ob_memo_prove(thread, hash);
    return result;
}

/* Starts such a name for `op` in the current context, and adds its arguments. Zero stays zero. */
uint64_t ob_memo_name(const ob_thread *thread, ob_op op);

static inline uint64_t ob_memo_add(uint64_t hash, const void *bytes, size_t size)
{
    return hash != 0 && bytes != NULL ? ob_hash(hash, bytes, size) : 0;
}
