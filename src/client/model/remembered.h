/* What this driver answered, on this model of GPU, in this session or an earlier one. A key is a hash of all that the
 * answer depends on, and holds no handle or address; zero stands for a question that has no such key. The caller holds
 * the client's lock. */
#pragma once

#include "client/model/context.h"

typedef enum ob_question {
    OB_QUESTION_LOAD = 1,
    OB_QUESTION_LOOK_UP,
    OB_QUESTION_KERNEL_SETTING,
    OB_QUESTION_FUNCTION_SETTING,
    OB_QUESTION_LAUNCH,
    OB_QUESTION_RESIDENT_BLOCKS,
    OB_QUESTION_SHARED_MEMORY,
    OB_QUESTION_BLOCK_SIZE,
    OB_QUESTION_CLUSTERS,
    OB_QUESTION_LAUNCH_FAMILY,
    OB_QUESTION_BLOCK_SWEEP,
    OB_QUESTION_CUBIN_TRAIT,
    OB_QUESTION_KERNEL_TRAIT,
    OB_QUESTION_MISPREDICTED,
} ob_question;

/* Takes over what obInit returned, from malloc. */
void ob_remembered_start(ob_model *model, uint8_t *answers, size_t size);

/* `subject` is the identity of a module, kernel or function, or another key. Zero if that is zero. */
static inline uint64_t ob_remembered_key(ob_question question, uint64_t subject, const void *details, size_t size)
{
    return subject != 0 ? ob_hash(ob_hash(question, &subject, sizeof subject), details, size) : 0;
}

/* Null if there is no answer. It is aligned to 8 bytes, and stays for good. */
const void *ob_remembered_find(const ob_thread *thread, uint64_t key, size_t *size);

/* Keeps an answer, and posts it to the server. */
void ob_remember(ob_thread *thread, uint64_t key, const void *answer, size_t size);

/* False once this session keeps no more. */
bool ob_remembered_has_room(const ob_thread *thread);

/* For a question whose only answer is that the call succeeded. */
static inline bool ob_remembered_success(const ob_thread *thread, uint64_t key)
{
    return ob_remembered_find(thread, key, &(size_t){0}) != NULL;
}

static inline void ob_remember_success(ob_thread *thread, uint64_t key)
{
    ob_remember(thread, key, "", 0);
}

/* Whether a call that loads code into `context`, and has succeeded before, may be posted or made early. It needs
 * memory, and it may wait for the device, which must then not be waiting for the program. May wait for the server. */
bool ob_may_load_ahead(ob_thread *thread, ob_context *context);

/* The same for what the driver does lazily, and so allows during a capture: loading a library, or one of its kernels.
 */
bool ob_may_find_ahead(ob_thread *thread, ob_context *context);
