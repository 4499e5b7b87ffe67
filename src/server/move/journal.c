#include "server/move/journal.h"

#include <pthread.h>
#include <stdatomic.h>
#include <stdlib.h>
#include <sys/queue.h>

#include "base/table.h"
#include "server/core/call.h"
#include "server/core/handles.h"
#include "server/core/outbox.h"
#include "server/handover/contexts.h"
#include "server/handover/obstacle.h"
#include "server/move/code.h"
#include "server/move/effects.h"
#include "server/move/events.h"
#include "server/move/textures.h"
#include "server/move/uploads.h"
#include "server/placement/layout.h"

enum { LEAST_BETWEEN_SWEEPS = 256 << 10 };

typedef struct entry {
    TAILQ_ENTRY(entry) link;
    uint64_t serial, key;
    unsigned op;
    ob_handle context; /* that it ends with, or zero */
    ob_buffer needs;   /* names: it ends with any of them */
    ob_buffer made;    /* names: it ends with the last of them, if there are any */
    ob_draft body;     /* its record */
} entry;

static const ob_effect *effects;
static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;
static TAILQ_HEAD(, entry) entries = TAILQ_HEAD_INITIALIZER(entries);
static ob_table by_key;
static uint64_t last_serial;
static size_t held_bytes, held_after_sweep;

/* The names that the command which is being repeated must give out. */
static _Thread_local struct {
    const ob_handle *names;
    size_t count;
} dictation;

/* ---- Keeping entries. The caller holds the lock. ---- */

static size_t weigh(const entry *held)
{
    return sizeof *held + held->body.buffer.capacity;
}

static void release(entry *held)
{
    ob_buffer_free(&held->needs);
    ob_buffer_free(&held->made);
    ob_buffer_free(&held->body.buffer);
    free(held);
}

static void drop(entry *held)
{
    TAILQ_REMOVE(&entries, held, link);
    if (held->key != 0)
        ob_table_remove(&by_key, held->key);
    held_bytes -= weigh(held);
    release(held);
}

static size_t count_living(const ob_buffer *names)
{
    size_t count = 0;
    for (size_t i = 0; i < names->size / sizeof(ob_handle); i++)
        count += ob_handles_is_live(((const ob_handle *)names->bytes)[i]);
    return count;
}

static void sweep(void)
{
    for (entry *each = TAILQ_FIRST(&entries), *next; each != NULL; each = next) {
        next = TAILQ_NEXT(each, link);
        if (count_living(&each->needs) < each->needs.size / sizeof(ob_handle) ||
            (each->made.size > 0 && count_living(&each->made) == 0))
            drop(each);
    }
    held_after_sweep = held_bytes;
}

/* ---- Recording ---- */

static void run_out(void)
{
    ob_move_forbid("the server ran out of memory");
}

/* Takes over what `fresh` holds. */
static void append(entry fresh, bool yields_to_earlier)
{
    entry *added = malloc(sizeof *added);
    if (added == NULL || fresh.body.has_failed)
        run_out();
    if (added == NULL)
        return;
    *added = fresh;
    pthread_mutex_lock(&lock);
    entry *earlier = added->key != 0 ? ob_table_get(&by_key, added->key) : NULL;
    if (earlier != NULL && yields_to_earlier) {
        release(added);
    } else {
        if (earlier != NULL)
            drop(earlier);
        if (added->key != 0 && !ob_table_put(&by_key, added->key, added))
            run_out();
        added->serial = ++last_serial;
        TAILQ_INSERT_TAIL(&entries, added, link);
        if ((held_bytes += weigh(added)) > 2 * held_after_sweep + LEAST_BETWEEN_SWEEPS)
            sweep();
    }
    pthread_mutex_unlock(&lock);
}

static void note_name(ob_buffer *names, ob_handle name)
{
    uint8_t *at = ob_buffer_extend(names, sizeof name);
    if (at != NULL)
        memcpy(at, &name, sizeof name);
    else
        run_out();
}

static bool lists(const ob_buffer *names, ob_handle name)
{
    for (size_t i = 0; i < names->size / sizeof name; i++)
        if (((const ob_handle *)names->bytes)[i] == name)
            return true;
    return false;
}

static uint64_t key_for(unsigned op, ob_handle context, const uint64_t *words, size_t count)
{
    uint64_t key = ob_hash(op, &context, sizeof context);
    for (size_t i = 0; i < count; i++)
        if (effects[op].key == UINT8_MAX || (i < 8 && (effects[op].key >> i & 1)))
            key = ob_hash(key, &words[i], sizeof *words);
    return key;
}

/* `words` are the arguments as they came. Names lie where nothing else does, so they can be told by their values. */
static void record(const ob_call *call, unsigned op, const uint64_t *words, size_t count, ob_handle_trail *trail)
{
    ob_effect effect = effects[op];
    bool makes = trail->made.size > 0;
    if (effect.kind == OB_EFFECT_NAMES && !makes)
        return;
    /* The legacy stream is the context's own. */
    bool is_of_context = effect.is_of_context || (op == OB_OP_cuStreamSetAttribute && !ob_handles_is_name(words[0]));
    entry fresh = {.op = op, .context = is_of_context && !makes ? call->context : 0};
    if (effect.kind == OB_EFFECT_RETAINS || effect.kind == OB_EFFECT_ENDS_CONTEXT) {
        fresh.context = words[1];
    } else {
        fresh.key = makes ? 0 : key_for(op, fresh.context, words, count);
        fresh.made = trail->made;
        trail->made = (ob_buffer){0};
        for (size_t i = 0; i < count; i++)
            if (ob_handles_is_name(words[i]) && ob_handles_is_live(words[i]) && !lists(&fresh.made, words[i]))
                note_name(&fresh.needs, words[i]);
    }
    ob_draft_word(&fresh.body, op);
    ob_draft_word(&fresh.body, ob_signatures[op]);
    ob_draft_word(&fresh.body, call->context);
    ob_draft_block(&fresh.body, fresh.needs.bytes, fresh.needs.size);
    ob_draft_block(&fresh.body, trail->exported.bytes, trail->exported.size);
    ob_draft_block(&fresh.body, words, count * sizeof *words);
    append(fresh, effect.kind == OB_EFFECT_ONCE);
}

/* A primary context that was reset keeps its count, and so the commands that made the count. */
static void forget_context(ob_handle context, bool is_retained)
{
    pthread_mutex_lock(&lock);
    for (entry *each = TAILQ_FIRST(&entries), *next; each != NULL; each = next) {
        next = TAILQ_NEXT(each, link);
        bool counts = each->op == OB_OP_obPrimaryRetain || each->op == OB_OP_obPrimaryRelease;
        if (each->context == context && !(counts && is_retained))
            drop(each);
    }
    sweep();
    pthread_mutex_unlock(&lock);
    ob_layout_forget_context(context);
    ob_code_forget_context(context);
    ob_textures_forget_context(context);
    ob_events_forget_context(context);
}

static void note_success(const ob_call *call, unsigned op, const uint64_t *words, size_t count, ob_handle_trail *trail)
{
    static _Atomic unsigned retains[OB_MAX_DEVICES];
    if (op == OB_OP_obContextDestroy)
        forget_context(words[0], false);
    else
        record(call, op, words, count, trail);
    if (op == OB_OP_obPrimaryRetain)
        retains[(uint32_t)words[0]]++;
    if (op == OB_OP_obPrimaryRelease) {
        bool resets = (uint32_t)words[2] != 0;
        unsigned left = atomic_fetch_sub(&retains[(uint32_t)words[0]], !resets) - !resets;
        if (resets || left == 0)
            forget_context(words[1], left > 0);
    }
}

/* The decoder translates handles in place, so the arguments are copied first. */
static CUresult run_and_record(ob_call *call, unsigned op)
{
    size_t count = (size_t)(call->arguments.end - call->arguments.at) / OB_WORD;
    uint64_t *words = ob_call_scratch(call, call->arguments.at, count * OB_WORD);
    ob_handle_trail trail = {.dictated = dictation.names, .dictated_count = dictation.count};
    bool may_end_context = effects[op].kind == OB_EFFECT_ENDS_CONTEXT;
    if (may_end_context)
        ob_contexts_begin_change();
    ob_handles_follow(&trail);
    CUresult result = ob_decoders[op](call);
    ob_handles_follow(NULL);
    if (trail.is_broken && dictation.names != NULL)
        result = CUDA_ERROR_INVALID_HANDLE;
    else if (trail.is_broken)
        run_out();
    if (result == CUDA_SUCCESS && call->refusal == CUDA_SUCCESS)
        note_success(call, op, words, count, &trail);
    if (may_end_context)
        ob_contexts_end_change();
    ob_buffer_free(&trail.exported);
    ob_buffer_free(&trail.made);
    return result;
}

static void note_upload(ob_reader arguments)
{
    uint64_t to = ob_get_word(&arguments);
    ob_uploads_note(to, ob_get_word(&arguments));
}

static CUresult run(ob_call *call, unsigned op)
{
    if (op == OB_OP_obUploadParcel)
        note_upload(call->arguments);
    ob_effect_kind kind = effects[op].kind;
    if (kind != OB_EFFECT_NONE && kind != OB_EFFECT_FORBIDS && kind != OB_EFFECT_LOADS)
        return run_and_record(call, op);
    CUresult result = ob_decoders[op](call);
    if (kind == OB_EFFECT_LOADS)
        ob_code_note_names();
    else if (kind == OB_EFFECT_FORBIDS && result == CUDA_SUCCESS && effects[op].why != NULL)
        ob_move_forbid("%s", effects[op].why);
    else if (kind == OB_EFFECT_FORBIDS && result == CUDA_SUCCESS)
        ob_move_forbid("it has called %s", ob_ops[op].name);
    return result;
}

void ob_journal_start(void)
{
    effects = ob_effects();
    ob_call_set_runner(run);
}

/* ---- Sending ---- */

ob_status ob_journal_list(uint64_t *serial, ob_journal_excerpt *excerpt, ob_error *error)
{
    *excerpt = (ob_journal_excerpt){0};
    pthread_mutex_lock(&lock);
    sweep();
    for (const entry *each = TAILQ_FIRST(&entries); each != NULL; each = TAILQ_NEXT(each, link))
        if (each->serial > *serial)
            ob_draft_block(effects[each->op].is_early ? &excerpt->early : &excerpt->late, each->body.buffer.bytes,
                           each->body.buffer.size);
    *serial = last_serial;
    pthread_mutex_unlock(&lock);
    return excerpt->early.has_failed || excerpt->late.has_failed ? ob_error_no_memory(error) : OB_OK;
}

/* ---- Repeating ---- */

/* What it needs is missing if that was unloaded while the other worker was sending. */
static void repeat(ob_reader command)
{
    static ob_call call;
    size_t names_size, size;
    ob_buffer needs = {0};
    uint64_t op = ob_get_word(&command), signature = ob_get_word(&command);
    call.context = ob_get_word(&command);
    needs.bytes = ob_get_block(&command, &needs.size);
    const ob_handle *names = ob_get_block(&command, &names_size);
    void *arguments = ob_get_block(&command, &size);
    if (names == NULL || arguments == NULL)
        ob_arrival_refuse();
    if (count_living(&needs) < needs.size / sizeof(ob_handle))
        return;
    if (op >= OB_OP_COUNT || signature != ob_signatures[op] || effects[op].kind <= OB_EFFECT_NONE)
        ob_outbox_give_up("its release of Outboard disagrees on the operation %s, which the session has used",
                          op < OB_OP_COUNT ? ob_ops[op].name : "that it lacks");
    dictation.names = names;
    dictation.count = names_size / sizeof *names;
    ob_call_select_context(&call);
    CUresult result = ob_call_run(&call, (unsigned)op, arguments, size);
    dictation.names = NULL;
    ob_arrival_must(result, op == OB_OP_obInit ? "the session's devices" : ob_ops[op].name);
}

void ob_journal_take(ob_reader *record)
{
    while (ob_reader_has_more(record)) {
        size_t size;
        void *command = ob_get_block(record, &size);
        repeat(ob_reader_over(command, size));
    }
}
