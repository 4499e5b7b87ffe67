/* Holds many of one thing at once: makes them all, uses each, and frees them in no particular order. */
#include <pthread.h>
#include <semaphore.h>

#include "load.h"

enum { SMALL = 512 };

typedef struct thing {
    union {
        CUstream stream;
        CUevent event;
        CUmodule module;
        CUgraph graph;
        CUdeviceptr device;
        void *host;
        pthread_t thread;
    };
    union {
        CUgraphExec exec;
        sem_t turn;
    };
} thing;

typedef void action(thing *);

static CUstream stream;
static CUfunction count_kernel;
static CUdeviceptr uses;

static void count_use(CUfunction function, CUstream in)
{
    MUST(launch(function, 1, 1, in, (void *[]){&uses}));
}

/* A prime stride visits each of them once. */
static void scatter(action *act, thing *things, size_t count)
{
    enum { STRIDE = 1000003 };
    for (size_t i = 0; i < count; i++)
        act(&things[i * STRIDE % count]);
}

static void hold_many(action *make, action *use, action *destroy)
{
    stream = new_stream(CU_STREAM_NON_BLOCKING);
    count_kernel = function_named("count");
    uses = device_words(1);
    EQUAL(read_word(uses, stream), 0);
    size_t count = next_count();
    thing *things = count > 0 ? calloc(count, sizeof *things) : NULL;
    if (things == NULL)
        abort();
    for (size_t i = 0; i < count; i++)
        make(&things[i]);
    scatter(use, things, count);
    MUST(cuCtxSynchronize());
    EQUAL(read_word(uses, stream), count);
    next_count();
    scatter(destroy, things, count);
    free(things);
    read_word(uses, stream);
    next_count();
}

static void make_stream(thing *it)
{
    it->stream = new_stream(CU_STREAM_DEFAULT);
}

static void use_stream(thing *it)
{
    count_use(count_kernel, it->stream);
    MUST(cuStreamSynchronize(it->stream));
}

static void destroy_stream(thing *it)
{
    MUST(cuStreamDestroy(it->stream));
}

SUBJECT(many_streams)
{
    hold_many(make_stream, use_stream, destroy_stream);
}

static void make_event(thing *it)
{
    it->event = new_event(CU_EVENT_DEFAULT);
}

static void use_event(thing *it)
{
    count_use(count_kernel, stream);
    MUST(cuEventRecord(it->event, stream));
}

static void destroy_event(thing *it)
{
    MUST(cuEventQuery(it->event));
    MUST(cuEventDestroy(it->event));
}

SUBJECT(many_events)
{
    hold_many(make_event, use_event, destroy_event);
}

static void make_module(thing *it)
{
    MUST(cuModuleLoadData(&it->module, kernel_image));
}

static void use_module(thing *it)
{
    CUfunction function;
    MUST(cuModuleGetFunction(&function, it->module, "count"));
    count_use(function, stream);
}

static void destroy_module(thing *it)
{
    MUST(cuModuleUnload(it->module));
}

SUBJECT(many_modules)
{
    hold_many(make_module, use_module, destroy_module);
}

static void make_graph(thing *it)
{
    MUST(cuStreamBeginCapture(stream, CU_STREAM_CAPTURE_MODE_GLOBAL));
    count_use(count_kernel, stream);
    MUST(cuStreamEndCapture(stream, &it->graph));
    MUST(cuGraphInstantiate(&it->exec, it->graph, 0));
}

static void use_graph(thing *it)
{
    MUST(cuGraphLaunch(it->exec, stream));
}

static void destroy_graph(thing *it)
{
    MUST(cuGraphExecDestroy(it->exec));
    MUST(cuGraphDestroy(it->graph));
}

SUBJECT(many_graphs)
{
    hold_many(make_graph, use_graph, destroy_graph);
}

static void make_allocation(thing *it)
{
    MUST(cuMemAlloc(&it->device, SMALL));
}

static void use_allocation(thing *it)
{
    MUST(cuMemcpyDtoDAsync(it->device, uses, sizeof(uint32_t), stream));
    count_use(count_kernel, stream);
}

static void destroy_allocation(thing *it)
{
    MUST(cuMemFree(it->device));
}

SUBJECT(many_allocations)
{
    hold_many(make_allocation, use_allocation, destroy_allocation);
}

static void make_pool_allocation(thing *it)
{
    MUST(cuMemAllocAsync(&it->device, SMALL, stream));
}

static void destroy_pool_allocation(thing *it)
{
    MUST(cuMemFreeAsync(it->device, stream));
}

SUBJECT(many_pool_allocations)
{
    hold_many(make_pool_allocation, use_allocation, destroy_pool_allocation);
}

static void make_pinned(thing *it)
{
    MUST(cuMemAllocHost(&it->host, SMALL));
}

static void use_pinned(thing *it)
{
    MUST(cuMemcpyDtoHAsync(it->host, uses, sizeof(uint32_t), stream));
    count_use(count_kernel, stream);
}

static void destroy_pinned(thing *it)
{
    MUST(cuMemFreeHost(it->host));
}

SUBJECT(many_pinned_allocations)
{
    hold_many(make_pinned, use_pinned, destroy_pinned);
}

static void make_managed(thing *it)
{
    MUST(cuMemAllocManaged(&it->device, SMALL, CU_MEM_ATTACH_GLOBAL));
}

SUBJECT(many_managed_allocations)
{
    hold_many(make_managed, use_allocation, destroy_allocation);
}

static sem_t turn_over;

static void *take_turns(void *turn)
{
    MUST(cuCtxSetCurrent(primary));
    sem_wait(turn);
    count_use(count_kernel, CU_STREAM_PER_THREAD);
    MUST(cuStreamSynchronize(CU_STREAM_PER_THREAD));
    sem_post(&turn_over);
    sem_wait(turn);
    return NULL;
}

static void make_thread(thing *it)
{
    sem_init(&it->turn, 0, 0);
    it->thread = start_small_thread(take_turns, &it->turn);
}

static void use_thread(thing *it)
{
    sem_post(&it->turn);
    sem_wait(&turn_over);
}

static void destroy_thread(thing *it)
{
    sem_post(&it->turn);
    pthread_join(it->thread, NULL);
}

SUBJECT(many_threads)
{
    sem_init(&turn_over, 0, 0);
    hold_many(make_thread, use_thread, destroy_thread);
}
