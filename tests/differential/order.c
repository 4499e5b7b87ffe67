#include "order.h"

#include <assert.h>
#include <stdlib.h>
#include <string.h>

typedef struct step_set {
    uint64_t bits[MAX_STEPS / 64];
} step_set;

typedef struct knowledge {
    step_set called; /* steps whose calls have returned */
    step_set done;   /* steps whose work has finished */
} knowledge;

/* A stream or an event. The calls that name one are made in the order listed, whatever their threads. */
typedef struct marker {
    bool exists, is_blocking;
    int last_call, last_record; /* the latter until a query has seen it done */
    step_set behind;            /* finishes before it does */
    step_set behind_work; /* the same as of a stream's last real work, which is all that passes to or from legacy */
    step_set records;     /* in a blocking stream: these are behind it only once real work follows them */
} marker;

typedef struct access {
    int step, buffer;
    uint32_t start, end;
    bool is_in_call; /* over when the call returns */
    bool may_skip_links;
    bool writes, is_checked;
} access;

enum { MAX_ACCESSES = 2 * MAX_NODES, CROWDED = MAX_STEPS / 2 };

static struct {
    program *program;
    uint64_t random;
    knowledge threads[MAX_THREADS], after_step[MAX_STEPS];
    int awaited[MAX_THREADS][MAX_THREADS], last_alone, last_graph_call;
    int choices[MAX_STREAMS], choice_count;
    marker streams[MAX_STREAMS], events[MAX_EVENTS];
    access accesses[MAX_STEPS * MAX_ACCESSES];
    int access_count;
    step_set before_work[MAX_STEPS];
} the;

unsigned random_below(unsigned bound)
{
    the.random += 0x9e3779b97f4a7c15U;
    return (unsigned)(digest_add(digest_add(0, the.random), 0) % bound);
}

static bool has(const step_set *set, unsigned number)
{
    return set->bits[number / 64] >> number % 64 & 1;
}

static void put(step_set *set, unsigned number)
{
    set->bits[number / 64] |= (uint64_t)1 << number % 64;
}

static void join(step_set *set, const step_set *other)
{
    for (size_t i = 0; i < OB_COUNT(set->bits); i++)
        set->bits[i] |= other->bits[i];
}

void order_begin(program *made)
{
    memset(&the, 0, sizeof the);
    the.program = made;
    the.random = digest_add(digest_add(0, made->seed), 0);
    the.last_alone = the.last_graph_call = NONE;
    for (int i = 0; i < MAX_STREAMS; i++)
        the.streams[i] = (marker){.exists = i < FIRST_CREATED, .is_blocking = true, .last_call = NONE};
    for (int i = 0; i < MAX_EVENTS; i++)
        the.events[i].last_call = NONE;
}

/* Has the thread's next step wait until that call has returned. */
static void follow_call(int thread, int number)
{
    knowledge *known = &the.threads[thread];
    if (number == NONE || has(&known->called, number))
        return;
    int *awaited = &the.awaited[thread][the.program->steps[number].thread];
    *awaited = number + 1;
    join(&known->called, &the.after_step[number].called);
    join(&known->done, &the.after_step[number].done);
}

static void follow_all_calls(int thread)
{
    for (int number = the.program->step_count; number-- > 0;)
        follow_call(thread, number);
}

static void name_in_next_call(int thread, marker *named)
{
    follow_call(thread, named->last_call);
    named->last_call = the.program->step_count;
}

static bool are_linked(int stream, int other)
{
    return stream != other && (stream == LEGACY || other == LEGACY) && the.streams[other].exists &&
           the.streams[stream].is_blocking && the.streams[other].is_blocking;
}

static marker *use_stream(int thread, int stream)
{
    name_in_next_call(thread, &the.streams[stream]);
    for (int other = 0; stream == LEGACY && other < MAX_STREAMS; other++)
        if (are_linked(stream, other))
            name_in_next_call(thread, &the.streams[other]);
    return &the.streams[stream];
}

static void join_linked_work(step_set *set, int stream)
{
    for (int other = 0; other < MAX_STREAMS; other++)
        if (are_linked(stream, other))
            join(set, &the.streams[other].behind_work);
}

static void append(step added)
{
    assert(the.program->step_count < MAX_STEPS);
    follow_call(added.thread, the.last_alone);
    int number = the.program->step_count++;
    memcpy(added.after, the.awaited[added.thread], sizeof added.after);
    memset(the.awaited[added.thread], 0, sizeof added.after);
    the.program->steps[number] = added;
    put(&the.threads[added.thread].called, number);
    the.after_step[number] = the.threads[added.thread];
}

static void append_call(call made, int thread, int stream, int object, unsigned variant)
{
    append((step){.op = {made, .variant = variant}, .thread = thread, .stream = stream, .object = object});
}

void order_add_plain(step added)
{
    if (added.stream != NONE)
        use_stream(added.thread, added.stream);
    append(added);
}

void order_add_alone(step added)
{
    follow_all_calls(added.thread);
    append(added);
    the.last_alone = the.program->step_count - 1;
}

static int owner_or(int thread, int stream)
{
    return stream >= FIRST_PER_THREAD && stream < FIRST_CREATED ? stream - FIRST_PER_THREAD : thread;
}

void order_narrow_streams(int count)
{
    for (the.choice_count = 0; the.choice_count < count; the.choice_count++)
        the.choices[the.choice_count] = (int)random_below(MAX_STREAMS);
}

int order_pick_stream(int thread)
{
    int stream = the.choices[random_below((unsigned)the.choice_count)];
    if (stream != LEGACY && stream < FIRST_CREATED)
        return stream == FIRST_PER_THREAD ? FIRST_PER_THREAD + thread : LEGACY;
    marker *picked = &the.streams[stream];
    if (!picked->exists) {
        follow_call(thread, picked->last_call);
        *picked = (marker){.exists = true, .is_blocking = random_below(3) == 0, .last_call = the.program->step_count};
        if (picked->is_blocking)
            follow_call(thread, the.streams[LEGACY].last_call);
        append_call(STREAM_CREATE, thread, stream, NONE, picked->is_blocking ? 0 : CU_STREAM_NON_BLOCKING);
    }
    return stream;
}

int order_pick_event(int thread)
{
    int event = (int)random_below(MAX_EVENTS);
    marker *picked = &the.events[event];
    if (!picked->exists) {
        follow_call(thread, picked->last_call);
        *picked = (marker){.exists = true, .last_call = the.program->step_count, .last_record = NONE};
        append_call(EVENT_CREATE, thread, NONE, event, random_below(2) ? CU_EVENT_DISABLE_TIMING : random_below(2));
    }
    return event;
}

void order_destroy_stream(int thread, int stream)
{
    if (stream < FIRST_CREATED || !the.streams[stream].exists)
        return;
    use_stream(thread, stream)->exists = false;
    append_call(STREAM_DESTROY, thread, stream, NONE, 0);
}

void order_destroy_event(int thread, int event)
{
    if (!the.events[event].exists)
        return;
    name_in_next_call(thread, &the.events[event]);
    the.events[event].exists = false;
    append_call(EVENT_DESTROY, thread, NONE, event, 0);
}

/* With NVIDIA's driver, an event waits for the work of linked streams, but a wait for its own stream does not wait for
 * that work, nor so for the event. */
void order_record(int thread, int stream, int event)
{
    marker *in = use_stream(thread, stream), *recorded = &the.events[event];
    name_in_next_call(thread, recorded);
    recorded->last_record = the.program->step_count;
    put(in->is_blocking ? &in->records : &in->behind, recorded->last_record);
    recorded->behind = in->behind;
    join(&recorded->behind, &in->records);
    join_linked_work(&recorded->behind, stream);
    append_call(EVENT_RECORD, thread, stream, event, 0);
}

void order_wait_for_event(int thread, int stream, int event)
{
    name_in_next_call(thread, &the.events[event]);
    join(stream != NONE ? &use_stream(thread, stream)->behind : &the.threads[thread].done, &the.events[event].behind);
    append_call(stream != NONE ? EVENT_WAIT : random_below(2) ? EVENT_SYNC : EVENT_POLL, thread, stream, event, 0);
}

void order_query_events(int thread)
{
    for (int event = 0; event < MAX_EVENTS; event++) {
        marker *asked = &the.events[event];
        if (asked->exists && asked->last_record != NONE && has(&the.threads[thread].done, asked->last_record)) {
            name_in_next_call(thread, asked);
            asked->last_record = NONE;
            append_call(EVENT_QUERY, thread, NONE, event, 0);
        }
    }
}

void order_wait_for_stream(int thread, int stream)
{
    bool polls = random_below(4) == 0;
    join(&the.threads[thread].done, &use_stream(thread, stream)->behind);
    if (stream == LEGACY && !polls)
        join_linked_work(&the.threads[thread].done, stream);
    append_call(polls ? STREAM_POLL : STREAM_SYNC, thread, stream, NONE, 0);
    if (!the.streams[stream].is_blocking && random_below(4) == 0)
        order_add_plain((step){.op.call = STREAM_QUERY, .thread = thread, .stream = stream, .object = NONE});
}

void order_wait_for_context(int thread, bool of_all_threads)
{
    if (of_all_threads)
        follow_all_calls(thread);
    join(&the.threads[thread].done, &the.threads[thread].called);
    append_call(CONTEXT_SYNC, thread, NONE, NONE, 0);
    int stream = (int)random_below(MAX_STREAMS);
    if (of_all_threads && the.streams[stream].exists && !the.streams[stream].is_blocking)
        order_add_plain((step){.op.call = STREAM_QUERY, .thread = thread, .stream = stream, .object = NONE});
}

static int find_behind(const marker *markers, int count, int number)
{
    for (int i = 0, first = (int)random_below((unsigned)count); i < count; i++)
        if (markers[(first + i) % count].exists && has(&markers[(first + i) % count].behind, number))
            return (first + i) % count;
    return NONE;
}

static void queue_in_stream(const step *added);

static void wait_for_flag(int thread, int stream)
{
    step set = {.op = {SET_FLAG, .variant = random_below(1 << 16)},
                .thread = owner_or(thread, stream),
                .stream = stream,
                .object = NONE};
    int number = the.program->step_count;
    step_set before = the.streams[stream].behind;
    queue_in_stream(&set);
    append(set);
    follow_call(thread, number);
    join(&the.threads[thread].done, &before);
    append_call(AWAIT_FLAG, thread, NONE, number, 0);
}

/* Makes the stream, or else the thread, wait until that step is done. */
static void wait_for_step(int thread, int stream, int number)
{
    enum {
        BY_CONTEXT,
        BY_STREAM,
        BY_STREAM_TOO,
        BY_FLAG,
        BY_FUNCTION,
        BY_OLD_EVENT,
        BY_OLD_EVENT_TOO,
        BY_NEW_EVENT,
        WAYS
    };
    unsigned way = the.program->step_count < CROWDED ? random_below(stream != NONE ? 2 * WAYS : WAYS) : BY_CONTEXT;
    int source = find_behind(the.streams, MAX_STREAMS, number), event = find_behind(the.events, MAX_EVENTS, number);
    for (int later = number; way == BY_FUNCTION && later < the.program->step_count; later++) {
        call made = the.program->steps[later].op.call;
        if ((made == HOST_FUNCTION || made == CALLBACK) && has(&the.before_work[later], number)) {
            follow_call(thread, later);
            join(&the.threads[thread].done, &the.before_work[later]);
            append_call(AWAIT_FUNCTION, thread, NONE, later, 0);
            return;
        }
    }
    if (way == BY_FLAG && source != NONE) {
        wait_for_flag(thread, source);
        return;
    }
    int other = source == LEGACY ? (int)random_below(MAX_STREAMS) : LEGACY;
    if (owner_or(thread, other) != thread)
        other = FIRST_PER_THREAD + thread;
    if (source != NONE && are_linked(source, other) && has(&the.streams[source].behind_work, number) &&
        random_below(2)) {
        source = other; /* an event there follows the link */
        way = BY_NEW_EVENT;
    }
    if (way >= BY_OLD_EVENT && event != NONE && way != BY_NEW_EVENT) {
        order_wait_for_event(thread, stream, event);
    } else if (way == BY_CONTEXT || source == NONE) {
        order_wait_for_context(thread, false);
    } else if (way < BY_OLD_EVENT_TOO && owner_or(thread, source) == thread) {
        order_wait_for_stream(thread, source);
    } else {
        event = order_pick_event(thread);
        order_record(owner_or(thread, source), source, event);
        order_wait_for_event(thread, stream, event);
    }
}

static int list_accesses(const step *of, access *found)
{
    int count = 0;
    for (int node = 0; node == 0 || node < of->node_count; node++) {
        const operation *op = of->node_count > 0 ? &of->nodes[node] : &of->op;
        const place ends[] = {op->effect.from, op->effect.to};
        for (int writes = 0; writes < 2; writes++) {
            place end = ends[writes];
            if (end.buffer == NONE)
                continue;
            memory_kind kind = the.program->buffers[end.buffer].kind;
            bool copies = op->call == COPY_ASYNC || op->call == COPY_BLOCKING, is_staged = copies && kind == PAGEABLE;
            found[count++] = (access){.buffer = end.buffer,
                                      .start = end.offset,
                                      .end = end.offset + op->effect.size,
                                      .writes = writes,
                                      .may_skip_links = copies && !writes && !is_on_device(kind),
                                      .is_in_call = of->stream == NONE || is_staged};
        }
    }
    if (of->op.call == HELD_UPLOAD) {
        const effect *written = &of->nodes[0].effect;
        found[count++] = (access){.buffer = written->to.buffer,
                                  .start = written->to.offset,
                                  .end = written->to.offset + written->size,
                                  .writes = true,
                                  .is_in_call = true};
    }
    return count;
}

static bool is_real_work(const step *added)
{
    return added->op.call != ALLOCATE && added->op.call != FREE;
}

/* NVIDIA's driver may read a small upload's source at once if the stream itself is idle, whatever the link between the
 * legacy stream and blocking streams says. */
static step_set finished_before(const step *added, const access *own)
{
    step_set set = the.threads[added->thread].done;
    if (!own->is_in_call)
        join(&set, &the.streams[added->stream].behind);
    if (!own->is_in_call && !own->may_skip_links && is_real_work(added))
        join_linked_work(&set, added->stream);
    return set;
}

static bool conflict(const access *one, const access *other)
{
    return one->buffer == other->buffer && one->start < other->end && other->start < one->end &&
           (one->writes || other->writes);
}

bool order_find_result(int thread, place *at, uint32_t *size)
{
    const step_set *done = &the.threads[thread].done;
    for (access *end = the.accesses + the.access_count, *old = end; old-- > the.accesses;) {
        if (!old->writes || old->is_in_call || old->is_checked || !has(done, old->step) ||
            is_on_device(the.program->buffers[old->buffer].kind))
            continue;
        const access *later = old + 1;
        while (later < end && !(later->writes && conflict(old, later) && !has(done, later->step)))
            later++;
        old->is_checked = true;
        *at = (place){old->buffer, old->start};
        *size = old->end - old->start;
        if (later == end)
            return true;
    }
    return false;
}

static void prevent_races(const step *added, const access *own)
{
    for (int i = the.access_count; i-- > 0;) {
        const access *old = &the.accesses[i];
        if (!conflict(old, own))
            continue;
        follow_call(added->thread, old->step);
        step_set finished = finished_before(added, own);
        if (!old->is_in_call && !has(&finished, old->step))
            wait_for_step(added->thread, own->is_in_call ? NONE : added->stream, old->step);
    }
}

static bool is_done_on_return(const step *added)
{
    if (added->op.call != COPY_ASYNC && added->op.call != COPY_BLOCKING)
        return false;
    memory_kind to = the.program->buffers[added->op.effect.to.buffer].kind;
    memory_kind from = the.program->buffers[added->op.effect.from.buffer].kind;
    bool has_pinned_end = (to >= PINNED && to <= MAPPED) || (from >= PINNED && from <= MAPPED);
    return to == PAGEABLE || (added->op.call == COPY_BLOCKING && has_pinned_end);
}

/* For the step that is appended next. */
static void queue_in_stream(const step *added)
{
    int number = the.program->step_count;
    marker *in = use_stream(added->thread, added->stream);
    in->behind = finished_before(added, &(access){0});
    put(&in->behind, number);
    if (is_real_work(added))
        join(&in->behind, &in->records);
    the.before_work[number] = in->behind;
    if (is_real_work(added))
        in->behind_work = in->behind;
    if (is_done_on_return(added))
        join(&the.threads[added->thread].done, &in->behind);
}

void order_add_work(step added)
{
    access own[MAX_ACCESSES];
    int count = list_accesses(&added, own);
    for (int i = 0; i < count; i++)
        prevent_races(&added, &own[i]);
    int number = the.program->step_count;
    for (int i = 0; i < count; i++) {
        own[i].step = number;
        the.accesses[the.access_count++] = own[i];
    }
    if (added.op.call == GRAPH_LAUNCH) { /* a graph is not for two threads at once */
        follow_call(added.thread, the.last_graph_call);
        the.last_graph_call = number;
    }
    if (added.op.call == HELD_UPLOAD) { /* another thread's call could wait for the stream, and block this one's */
        follow_all_calls(added.thread);
    }
    if (added.stream != NONE)
        queue_in_stream(&added);
    append(added);
    if (added.op.call == HELD_UPLOAD)
        the.last_alone = number;
}
