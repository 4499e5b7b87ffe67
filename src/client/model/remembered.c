#include "client/model/remembered.h"

#include <stdlib.h>

#include "client/memory/memory.h"
#include "client/model/capture.h"
#include "client/model/host_call.h"
#include "generated/client_calls.h"
#include "job/environment.h"

/* So that one program with ever new questions cannot push out what all the others have learnt. */
enum { MAX_LEARNT_BYTES = OB_MAX_REMEMBERED / 2 };

static ob_table answers; /* of wire blocks */
static uint8_t *received;
static size_t learnt_bytes;
static bool uses_cache; /* else answers last for this session only */

void ob_remembered_start(uint8_t *bytes, size_t size)
{
    received = bytes;
    uses_cache = !ob_environment_is_on(OB_ENV_NO_CACHE);
    for (ob_reader reader = ob_reader_over(received, uses_cache ? size : 0); reader.at != reader.end;) {
        uint64_t key = ob_get_word(&reader);
        uint8_t *block = reader.at;
        if (ob_get_block(&reader, &(size_t){0}) == NULL || key == 0 || !ob_table_put(&answers, key, block))
            return;
    }
}

const void *ob_remembered_find(uint64_t key, size_t *size)
{
    const uint64_t *block = key != 0 ? ob_table_get(&answers, key) : NULL;
    if (block == NULL)
        return NULL;
    *size = block[0];
    return block + 1;
}

bool ob_remembered_has_room(void)
{
    return learnt_bytes < MAX_LEARNT_BYTES;
}

void ob_remember(ob_thread *thread, uint64_t key, const void *answer, size_t size)
{
    if (key == 0 || size > OB_MAX_REMEMBERED_ANSWER || !ob_remembered_has_room() || ob_table_get(&answers, key))
        return;
    uint8_t *block = malloc(ob_block_wire_size(answer, size)), *at = block;
    if (block == NULL || !ob_table_put(&answers, key, block)) {
        free(block);
        return;
    }
    ob_put_block(&at, answer, size);
    learnt_bytes += sizeof key + (size_t)(at - block);
    if (uses_cache)
        ob_submit_obRemember(thread, OB_POST, key, answer, size);
}

static bool is_undisturbed(const ob_context *context)
{
    return context != NULL && context->active && context->fault == CUDA_SUCCESS && context->history != 0 &&
           ob_host_functions_pending == 0 && !ob_capture_is_any_active();
}

bool ob_may_load_ahead(ob_thread *thread, ob_context *context)
{
    return is_undisturbed(context) && ob_memory_is_ample(thread, context) && is_undisturbed(context);
}
