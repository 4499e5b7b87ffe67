/* Picks what a program does. Each of its phases has only a few streams and kinds of action, because a shortcut is
 * often taken only while other work is absent. */
#include <stdlib.h>
#include <string.h>

#include "order.h"

#define KIND(kind) (1U << (kind))
enum {
    ON_DEVICE = KIND(DEVICE) | KIND(POOLED),
    FOR_HOST = KIND(PAGEABLE) | KIND(PINNED) | KIND(REGISTERED) | KIND(MAPPED) | KIND(MANAGED),
    FOR_KERNELS = ON_DEVICE | KIND(MAPPED) | KIND(MANAGED),
    MAX_KERNEL_SIZE = 128 << 10, /* the test driver's kernels are slow */
    SIZES = 4,
};

static struct draft {
    program *program;
    uint32_t extent, sizes[SIZES];
    int thread;
    bool is_live[MAX_BUFFERS];
    step graphs[MAX_GRAPHS]; /* as captured; with no nodes if there is none */
} the;

static const place nowhere = {NONE, 0};
static const effect no_effect = {NO_EFFECT, {NONE, 0}, {NONE, 0}, 0, 0};

static step step_of(call made, int stream, effect done)
{
    return (step){.op = {made, done, random_below(1 << 16)}, .thread = the.thread, .stream = stream, .object = NONE};
}

static int pick_stream(void)
{
    return order_pick_stream(the.thread);
}

static int pick_buffer(unsigned kinds)
{
    for (;;) {
        int picked = (int)random_below((unsigned)the.program->buffer_count);
        if (the.is_live[picked] && (kinds & KIND(the.program->buffers[picked].kind)))
            return picked;
    }
}

static place pick_place(unsigned kinds, uint32_t size, uint32_t alignment)
{
    uint32_t room = the.extent - size, offsets[] = {0, 0, room, random_below(room + 1)};
    return (place){pick_buffer(kinds), offsets[random_below(OB_COUNT(offsets))] / alignment * alignment};
}

/* Sizes, offsets and values recur, so that steps meet in memory and the content cache has hits. */
static effect pick_effect(effect_kind kind, unsigned to, unsigned from, uint32_t largest)
{
    uint32_t alignment = (kind == COPY || kind == HASH) && random_below(4) == 0 ? 1 : 4;
    effect picked = {kind, nowhere, nowhere, the.sizes[random_below(SIZES)], 0};
    picked.size = ob_min(picked.size, largest) - (alignment == 1 ? random_below(4) : 0);
    picked.value = random_below(2) ? random_below(3) : random_below(UINT32_MAX);
    if (to != 0)
        picked.to = pick_place(to, picked.size, alignment);
    while (from != 0 && (picked.from.buffer == NONE || picked.from.buffer == picked.to.buffer))
        picked.from = pick_place(from, picked.size, alignment);
    return picked;
}

static effect whole(effect_kind kind, int buffer_number)
{
    return (effect){kind, {buffer_number, 0}, nowhere, the.extent, random_below(3)};
}

static void on_host(effect done)
{
    order_add_work(step_of(ON_HOST, NONE, done));
}

static void check(place at, uint32_t size)
{
    on_host((effect){HASH, nowhere, at, size, 0});
}

static void copy(effect copied)
{
    order_add_work(random_below(4) == 0 ? step_of(COPY_BLOCKING, LEGACY, copied)
                                        : step_of(COPY_ASYNC, pick_stream(), copied));
}

static void fill_on_host(place at, uint32_t size, uint32_t value)
{
    uint32_t start = at.offset / 4 * 4, end = (at.offset + size + 3) / 4 * 4;
    on_host((effect){random_below(2) ? FILL : FILL_COMPRESSIBLY, {at.buffer, start}, nowhere, end - start, value});
}

/* The source is often overwritten as soon as CUDA allows. */
static void upload(void)
{
    effect copied = pick_effect(COPY, ON_DEVICE, FOR_HOST, UINT32_MAX);
    if (random_below(2))
        fill_on_host(copied.from, copied.size, copied.value);
    copy(copied);
    if (random_below(3) == 0) { /* the same bytes again, which the content cache may have by then */
        copied.to = pick_place(ON_DEVICE, copied.size, 4);
        copy(copied);
    }
    if (random_below(3) == 0)
        fill_on_host(copied.from, copied.size, copied.value + 1);
}

static void upload_while_held(void)
{
    effect copied = pick_effect(COPY, ON_DEVICE, KIND(PINNED) | KIND(REGISTERED) | KIND(MAPPED), SMALL_EXTENT);
    uint32_t start = copied.from.offset / 4 * 4, end = (copied.from.offset + copied.size + 3) / 4 * 4;
    step added = step_of(HELD_UPLOAD, pick_stream(), copied);
    added.nodes[0].effect = (effect){FILL, {copied.from.buffer, start}, nowhere, end - start, copied.value + 7};
    order_add_work(added);
}

static void download(void)
{
    effect copied = pick_effect(COPY, FOR_HOST, ON_DEVICE, UINT32_MAX);
    copy(copied);
    if (random_below(4) == 0) { /* a part again, which must land last */
        copied.size = (copied.size + 1) / 2;
        copied.from = pick_place(ON_DEVICE, copied.size, 4);
        copy(copied);
    }
    if (random_below(4) == 0)
        check(copied.to, copied.size);
}

/* Reads places side by side, twice over, so that the later ones are read ahead. Sometimes one is written meanwhile. */
static void read_in_a_row(void)
{
    enum { READS = 4 };
    effect copied = pick_effect(COPY, KIND(PAGEABLE) | KIND(PINNED), ON_DEVICE, the.extent / READS / 4 * 4);
    uint32_t stride = (copied.size + 3) / 4 * 4, first = random_below(the.extent - READS * stride + 1) / 4 * 4;
    for (int i = 0; i < 2 * READS; i++) {
        copied.from.offset = first + (uint32_t)(i % READS) * stride;
        if (random_below(5) == 0)
            order_add_work(
                step_of(MEMSET, pick_stream(), (effect){SET, copied.from, nowhere, stride, random_below(99)}));
        order_add_work(step_of(COPY_BLOCKING, LEGACY, copied));
        if (i % 2 == 1)
            check(copied.to, copied.size);
    }
}

static void copy_on_device(void)
{
    copy(pick_effect(COPY, ON_DEVICE, ON_DEVICE, UINT32_MAX));
}

static operation pick_device_operation(void)
{
    switch (random_below(4)) {
    case 0:
        return (operation){MEMSET, pick_effect(SET, ON_DEVICE | KIND(MAPPED), 0, UINT32_MAX), 0};
    case 1:
        return (operation){KERNEL, pick_effect(FILL, FOR_KERNELS, 0, MAX_KERNEL_SIZE), 0};
    default:
        return (operation){KERNEL, pick_effect(ADD, FOR_KERNELS, FOR_KERNELS, MAX_KERNEL_SIZE), 0};
    }
}

static void compute(void)
{
    operation op = pick_device_operation();
    order_add_work(step_of(op.call, pick_stream(), op.effect));
}

/* Only on a buffer of this program's own, because it gives pinned memory a mirror for good. */
static void compute_on_pinned(void)
{
    effect filled = pick_effect(FILL, FOR_HOST, 0, MAX_KERNEL_SIZE);
    filled.to.buffer = the.program->buffer_count - 1;
    const buffer *last = &the.program->buffers[filled.to.buffer];
    bool has_slots = the.program->may_mirror && the.program->seed % 2 == 0;
    if (the.is_live[filled.to.buffer] && !last->is_kept && !is_on_device(last->kind))
        order_add_work(step_of(has_slots && random_below(2) ? KERNEL_THROUGH_MEMORY : KERNEL, pick_stream(), filled));
}

static void write_value(void)
{
    order_add_work(step_of(WRITE_VALUE, pick_stream(), pick_effect(SET, KIND(DEVICE) | KIND(MAPPED), 0, 4)));
}

static void stall(void)
{
    if (the.program->seed % 8 == 1) /* processes take turns on a GPU, so this holds up all */
        order_add_work(step_of(STALL, pick_stream(), no_effect));
}

static effect pick_host_effect(bool may_hash)
{
    unsigned way = random_below(may_hash ? 4 : 2);
    return way == 0   ? pick_effect(FILL, FOR_HOST, 0, UINT32_MAX)
           : way == 1 ? pick_effect(ADD, FOR_HOST, FOR_HOST, UINT32_MAX)
                      : pick_effect(HASH, 0, FOR_HOST, UINT32_MAX);
}

static void use_host(void)
{
    on_host(pick_host_effect(true));
}

static void host_function(void)
{
    order_add_work(step_of(random_below(4) ? HOST_FUNCTION : CALLBACK, pick_stream(), pick_host_effect(true)));
}

static void use_event(void)
{
    int event = order_pick_event(the.thread);
    unsigned way = random_below(8);
    if (way < 4)
        order_record(the.thread, pick_stream(), event);
    else if (way < 7)
        order_wait_for_event(the.thread, way < 6 ? pick_stream() : NONE, event);
    else
        order_destroy_event(the.thread, event);
}

static void synchronize(void)
{
    if (random_below(3) == 0)
        order_wait_for_context(the.thread, random_below(2));
    else
        order_wait_for_stream(the.thread, pick_stream());
}

static void peek(void)
{
    order_add_plain(step_of(STREAM_PEEK, pick_stream(), no_effect));
}

/* Lets news of finished work arrive unasked. */
static void pause_thread(void)
{
    order_add_plain(step_of(PAUSE, NONE, no_effect));
}

static void destroy_stream(void)
{
    order_destroy_stream(the.thread, FIRST_CREATED + (int)random_below(MAX_STREAMS - FIRST_CREATED));
}

static void fail(void)
{
    step added = step_of(INVALID, pick_stream(), no_effect);
    added.wanted.result = CUDA_ERROR_INVALID_VALUE;
    order_add_plain(added);
}

static void ask_address(void)
{
    step added = step_of(ASK_ADDRESS, NONE, pick_effect(NO_EFFECT, 0, KIND(DEVICE), 4));
    added.wanted.value = added.op.effect.from.offset;
    order_add_work(added);
}

static void add_buffer(memory_kind kind, bool is_kept)
{
    enum { GRANULE = 2 << 20 }; /* multiples of it are granted ahead */
    int number = the.program->buffer_count++;
    bool is_rounded = kind == DEVICE && random_below(3) == 0;
    the.program->buffers[number] =
        (buffer){kind, is_kept, .size = is_rounded ? (the.extent + GRANULE - 1) / GRANULE * GRANULE : the.extent};
    the.program->buffers[number].is_mapping = kind == DEVICE && !is_kept && number % 3 == 0;
    the.is_live[number] = true;
    if (!is_kept) {
        step added = step_of(ALLOCATE, kind == POOLED ? pick_stream() : NONE, whole(NO_EFFECT, number));
        added.object = number;
        order_add_work(added);
    }
    if (is_on_device(kind))
        order_add_work(step_of(MEMSET, pick_stream(), whole(SET, number)));
    else
        on_host(whole(FILL, number));
}

static bool is_used_by(const step *graph, int number)
{
    for (int i = 0; i < graph->node_count; i++)
        if (graph->nodes[i].effect.to.buffer == number || graph->nodes[i].effect.from.buffer == number)
            return true;
    return false;
}

static void destroy_graph(int graph)
{
    if (the.graphs[graph].node_count > 0)
        order_add_alone((step){.op.call = GRAPH_DESTROY, .thread = the.thread, .stream = NONE, .object = graph});
    the.graphs[graph].node_count = 0;
}

/* Checks every byte first. Buffer 0 is kept, and pinned. */
static void retire_buffer(int number)
{
    const buffer *retired = &the.program->buffers[number];
    if (is_on_device(retired->kind))
        copy((effect){COPY, {0, 0}, {number, 0}, the.extent, 0});
    check((place){is_on_device(retired->kind) ? 0 : number, 0}, the.extent);
    the.is_live[number] = false;
    if (retired->is_kept)
        return;
    for (int graph = 0; graph < MAX_GRAPHS; graph++)
        if (is_used_by(&the.graphs[graph], number))
            destroy_graph(graph);
    step added = step_of(FREE, retired->kind == POOLED ? pick_stream() : NONE, whole(NO_EFFECT, number));
    added.object = number;
    order_add_work(added);
}

static void allocate_or_free(void)
{
    static const memory_kind fresh[] = {DEVICE, DEVICE, DEVICE, DEVICE, DEVICE, POOLED,     POOLED, POOLED,
                                        POOLED, POOLED, MAPPED, MAPPED, PINNED, REGISTERED, MANAGED};
    int number = (int)random_below((unsigned)the.program->buffer_count);
    memory_kind kind = fresh[random_below(OB_COUNT(fresh))];
    if (the.is_live[number] && !the.program->buffers[number].is_kept)
        retire_buffer(number);
    else if (the.program->buffer_count < MAX_BUFFERS)
        add_buffer(kind, false);
}

/* A copy in a graph would give a pinned buffer a mirror for good, so graphs copy only what kernels reach. */
static operation pick_node(void)
{
    const unsigned either = ON_DEVICE | KIND(MAPPED);
    switch (random_below(6)) {
    case 0:
        return (operation){HOST_FUNCTION, pick_host_effect(false), 0};
    case 1:
        return (operation){COPY_ASYNC, pick_effect(COPY, either, ON_DEVICE, UINT32_MAX), 0};
    case 2:
        return (operation){COPY_ASYNC, pick_effect(COPY, ON_DEVICE, either, UINT32_MAX), 0};
    default:
        return pick_device_operation();
    }
}

static void use_graph(void)
{
    int number = (int)random_below(MAX_GRAPHS);
    step *graph = &the.graphs[number];
    if (random_below(8) == 0)
        destroy_graph(number);
    bool is_new = graph->node_count == 0, is_changed = !is_new && random_below(3) == 0;
    if (is_new) {
        *graph = (step){.stream = NONE, .object = number, .node_count = 1 + (int)random_below(MAX_NODES)};
        for (int i = 0; i < graph->node_count; i++)
            graph->nodes[i] = pick_node();
    }
    for (int i = 0; is_changed && i < graph->node_count; i++)
        graph->nodes[i].effect.value += graph->nodes[i].call == KERNEL;
    graph->thread = the.thread;
    graph->op = (operation){is_new ? GRAPH_CAPTURE : GRAPH_UPDATE, .variant = random_below(1 << 16)};
    if (is_new || is_changed)
        order_add_alone(*graph);
    step launch = *graph;
    launch.op.call = GRAPH_LAUNCH;
    launch.stream = pick_stream();
    order_add_work(launch);
}

static const struct action {
    void (*take)(void);
    unsigned weight, one_phase_in;
} actions[] = {
    {upload, 6, 2},
    {download, 6, 2},
    {copy_on_device, 3, 4},
    {compute, 6, 3},
    {compute_on_pinned, 3, 2},
    {write_value, 2, 8},
    {stall, 1, 2},
    {use_host, 2, 4},
    {host_function, 6, 3},
    {use_event, 6, 2},
    {synchronize, 4, 1},
    {pause_thread, 2, 4},
    {destroy_stream, 3, 3},
    {peek, 3, 4},
    {fail, 1, 4},
    {ask_address, 1, 8},
    {use_graph, 4, 16},
    {allocate_or_free, 4, 12},
    {upload_while_held, 2, 6},
    {read_in_a_row, 2, 4},
};

/* A wait that ended too soon shows only to a program that looks at once. */
static void check_what_is_done(void)
{
    place at;
    uint32_t size;
    order_query_events(the.thread);
    for (int i = 0; i < 2 && order_find_result(the.thread, &at, &size); i++)
        if (the.is_live[at.buffer])
            check(at, size);
}

static void add_phase(int steps)
{
    unsigned weights[OB_COUNT(actions)], total = 0;
    for (size_t i = 0; i < OB_COUNT(actions); i++)
        total += weights[i] = random_below(actions[i].one_phase_in) == 0 ? actions[i].weight : 0;
    if (random_below(2))
        order_wait_for_context(the.thread, true);
    order_narrow_streams(1 + (int)random_below(4));
    for (int end = the.program->step_count + steps; the.program->step_count < end;) {
        if (random_below(3) == 0)
            the.thread = (int)random_below((unsigned)the.program->thread_count);
        size_t picked = 0;
        for (unsigned left = random_below(total); left >= weights[picked]; picked++)
            left -= weights[picked];
        actions[picked].take();
        if (random_below(8) != 0)
            check_what_is_done();
    }
}

static void work_out_hashes(program *made)
{
    static uint32_t model[MAX_BUFFERS][LARGE_EXTENT / 4];
    uint8_t *memory[MAX_BUFFERS];
    for (int i = 0; i < MAX_BUFFERS; i++)
        memory[i] = (uint8_t *)model[i];
    for (step *taken = made->steps; taken < made->steps + made->step_count; taken++) {
        for (int i = 0; taken->op.call == GRAPH_LAUNCH && i < taken->node_count; i++)
            effect_apply(&taken->nodes[i].effect, memory);
        if (taken->op.call == HELD_UPLOAD)
            effect_apply(&taken->nodes[0].effect, memory);
        if (taken->op.effect.kind != NO_EFFECT)
            taken->wanted.value = effect_apply(&taken->op.effect, memory);
    }
}

/* Multiples of 32 reach the content cache, and multiples of 256 the copies that go in pieces. */
static uint32_t pick_extent(uint64_t seed)
{
    uint32_t most = seed % 256 == 0 ? LARGE_EXTENT : seed % 32 == 0 ? 600 << 10 : seed % 4 == 0 ? SMALL_EXTENT : 4096;
    return (most - random_below(most / 2)) / 4 * 4;
}

void program_generate(program *made, uint64_t seed)
{
    made->seed = seed;
    made->may_mirror = seed / 64 % 3 != 0;
    made->buffer_count = made->step_count = 0;
    order_begin(made);
    made->thread_count = random_below(2) ? 1 : 2 + (int)random_below(MAX_THREADS - 1);
    the = (struct draft){.program = made, .extent = pick_extent(seed)};
    for (int i = 0; i < SIZES; i++)
        the.sizes[i] = i == 0 ? the.extent : 4 + random_below(i == 1 ? 64 : the.extent) / 4 * 4;

    order_narrow_streams(3);
    const memory_kind kept[] = {PINNED, PAGEABLE, DEVICE, DEVICE, PINNED};
    for (size_t i = 0; i < OB_COUNT(kept); i++)
        add_buffer(kept[i], true);
    if (seed / 64 % 3 == 1) /* in runs of seeds: while a mirror exists, every wait takes another path */
        add_buffer(MAPPED, the.extent <= SMALL_EXTENT);
    if (seed / 64 % 3 == 2 && seed % 4 == 0) {
        add_buffer(MANAGED, false);
        add_buffer(seed % 8 == 0 ? PINNED : REGISTERED, false);
    }

    for (unsigned phases = 1 + random_below(4); phases > 0; phases--)
        add_phase(6 + (int)random_below(24));

    for (int number = 0; number < made->buffer_count; number++)
        if (the.is_live[number])
            retire_buffer(number);
    for (int graph = 0; graph < MAX_GRAPHS; graph++)
        destroy_graph(graph);
    order_wait_for_context(0, true);
    for (int stream = 0; stream < MAX_STREAMS; stream++)
        order_destroy_stream(0, stream);
    for (int event = 0; event < MAX_EVENTS; event++)
        order_destroy_event(0, event);
    work_out_hashes(made);
}
