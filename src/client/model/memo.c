#include "client/model/memo.h"

#include <stdlib.h>

#include "base/table.h"
#include "client/model/capture.h"
#include "client/model/context.h"

/* Forgetting costs only round trips, so a full table starts again. */
enum { MAX_ENTRIES = 1 << 17, MAX_BYTES = 16 << 20 };

typedef struct memo {
    uint64_t salt, life;
    size_t command_size, reply_size;
    uint8_t bytes[]; /* the command, then the reply */
} memo;

static void keep(ob_model *model, uint64_t hash, memo *kept)
{
    if (model->memo.replies.count >= MAX_ENTRIES || model->memo.bytes >= MAX_BYTES) {
        ob_table_clear(&model->memo.replies, free);
        model->memo.bytes = 0;
    }
    if (ob_table_get(&model->memo.replies, hash) == NULL && ob_table_put(&model->memo.replies, hash, kept))
        model->memo.bytes += sizeof *kept + kept->command_size + kept->reply_size;
    else
        free(kept);
}

CUresult ob_memo_wait(ob_thread *thread, uint64_t salt, ob_reader *reply)
{
    ob_may_pause();
    ob_model *model = ob_model_of(thread);
    const ob_context *context = ob_thread_call_context(thread);
    memo key = {salt, context != NULL ? context->life : 0, thread->command.size, 0};
    uint64_t hash = ob_hash(ob_hash(salt, &key.life, sizeof key.life), thread->command.bytes, key.command_size);
    memo *found = ob_table_get(&model->memo.replies, hash);
    if (found != NULL && found->salt == salt && found->life == key.life && found->command_size == key.command_size &&
        memcmp(found->bytes, thread->command.bytes, key.command_size) == 0) {
        *reply = ob_reader_over(found->bytes + found->command_size, found->reply_size);
        return CUDA_SUCCESS;
    }

    ob_buffer entry = {0};
    bool copied = ob_buffer_extend(&entry, sizeof key + key.command_size) != NULL;
    if (copied)
        memcpy(entry.bytes + sizeof key, thread->command.bytes, key.command_size);
    CUresult result = ob_command_wait(thread, reply);
    key.reply_size = result == CUDA_SUCCESS ? thread->reply.size : 0;
    memo *kept = copied && result == CUDA_SUCCESS ? realloc(entry.bytes, entry.size + key.reply_size) : NULL;
    if (kept == NULL) {
        ob_buffer_free(&entry);
        return result;
    }
    *kept = key;
    memcpy(kept->bytes + key.command_size, thread->reply.bytes, key.reply_size);
    keep(model, hash, kept);
    return CUDA_SUCCESS;
}

bool ob_memo_is_proven(const ob_thread *thread, uint64_t hash)
{
    ob_table *proven = &ob_model_of(thread)->memo.proven;
    return ob_table_get(proven, hash) != NULL;
}

void ob_memo_prove(const ob_thread *thread, uint64_t hash)
{
    ob_table *proven = &ob_model_of(thread)->memo.proven;
    if (proven->count >= MAX_ENTRIES)
        ob_table_clear(proven, NULL);
    ob_table_put(proven, hash, proven);
}

uint64_t ob_memo_name(const ob_thread *thread, ob_op op)
{
    ob_context *context;
    return ob_context_usable(thread, &context) == CUDA_SUCCESS && !ob_capture_is_any_active()
               ? ob_hash(op, &context->life, sizeof context->life)
               : 0;
}
