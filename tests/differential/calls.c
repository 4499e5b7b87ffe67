/* The driver calls behind each kind of step. */
#include <math.h>
#include <sched.h>
#include <unistd.h>

#include "run.h"

enum { POLL_MICROSECONDS = 20, PAUSE_MICROSECONDS = 500 };

typedef struct errand {
    const operation *op;
    uint64_t *value; /* null in a graph */
    atomic_bool is_done;
} errand;

static CUstream streams[MAX_STREAMS];
static CUevent events[MAX_EVENTS];
static CUgraphExec graphs[MAX_GRAPHS];
static errand errands[MAX_STEPS][MAX_NODES];

static CUdeviceptr address_of(place at)
{
    return at.buffer != NONE ? (uintptr_t)addresses[at.buffer] + at.offset : 0;
}

static CUstream stream_of(const step *taken)
{
    if (taken->stream >= FIRST_CREATED)
        return streams[taken->stream];
    if (taken->stream >= FIRST_PER_THREAD)
        return CU_STREAM_PER_THREAD;
    return taken->op.variant & 16 ? CU_STREAM_LEGACY : NULL;
}

/* Some dawdle, so that whatever fails to wait for them gets ahead. */
static void run_errand(void *argument)
{
    errand *own = argument;
    if (own->op->variant % 2 == 1)
        usleep(own->op->variant % (own->op->variant % 8 == 1 ? 4 * PAUSE_MICROSECONDS : PAUSE_MICROSECONDS));
    uint64_t value = effect_apply(&own->op->effect, addresses);
    if (own->value != NULL)
        *own->value = value;
    own->is_done = true;
}

static void run_callback(CUstream stream, CUresult status, void *argument)
{
    (void)stream;
    (void)status; /* a fault shows in the later steps */
    run_errand(argument);
}

static CUresult copy_as_rows(CUdeviceptr to, CUdeviceptr from, size_t size, CUstream stream)
{
    size_t rows = size % 64 == 0 ? 4 : 1, width = size / rows;
    const CUDA_MEMCPY2D copied = {.srcMemoryType = CU_MEMORYTYPE_UNIFIED,
                                  .srcDevice = from,
                                  .srcPitch = width,
                                  .dstMemoryType = CU_MEMORYTYPE_UNIFIED,
                                  .dstDevice = to,
                                  .dstPitch = width,
                                  .WidthInBytes = width,
                                  .Height = rows};
    return cuMemcpy2DAsync(&copied, stream);
}

static CUresult copy(const program *running, const operation *op, CUstream stream)
{
    CUdeviceptr to = address_of(op->effect.to), from = address_of(op->effect.from);
    memory_kind to_kind = running->buffers[op->effect.to.buffer].kind;
    memory_kind from_kind = running->buffers[op->effect.from.buffer].kind;
    size_t size = op->effect.size;
    bool blocks = op->call == COPY_BLOCKING;
    if (op->variant % 7 == 1 && !blocks && (to_kind == PINNED || from_kind == PINNED) && size <= SMALL_EXTENT)
        return copy_as_rows(to, from, size, stream);
    if (op->variant % 3 == 0 || to_kind == MANAGED || from_kind == MANAGED)
        return blocks ? cuMemcpy(to, from, size) : cuMemcpyAsync(to, from, size, stream);
    if (!is_on_device(to_kind)) {
        void *host = (void *)(uintptr_t)to;
        return blocks ? cuMemcpyDtoH(host, from, size) : cuMemcpyDtoHAsync(host, from, size, stream);
    }
    if (!is_on_device(from_kind)) {
        const void *host = (void *)(uintptr_t)from;
        return blocks ? cuMemcpyHtoD(to, host, size) : cuMemcpyHtoDAsync(to, host, size, stream);
    }
    return blocks ? cuMemcpyDtoD(to, from, size) : cuMemcpyDtoDAsync(to, from, size, stream);
}

static CUresult launch(CUfunction function, unsigned block, CUstream stream, void **parameters)
{
    return cuLaunchKernel(function, function == lasting.stall ? 1 : 2, 1, 1, block, 1, 1, 0, stream, parameters, NULL);
}

static CUresult launch_somehow(const operation *op, CUstream stream, void **parameters)
{
    bool fills = op->effect.kind == FILL, is_odd = op->variant % 2 == 1;
    CUfunction function = fills ? lasting.fill : lasting.add;
    if (stream != lasting.capturing && op->variant % 11 == 1)
        return launch_in_fresh_graph(function, is_odd, stream, parameters);
    if (stream != lasting.capturing && op->variant % 23 == 2)
        return launch_from_fresh_code(fills ? "fill" : "add", is_odd, op->variant % 3 != 0, stream, parameters);
    return launch(function, 64, stream, parameters);
}

static CUresult enqueue(const program *running, const operation *op, CUstream stream, errand *task)
{
    CUdeviceptr to = address_of(op->effect.to), from = address_of(op->effect.from);
    size_t words = op->effect.size / 4;
    uint32_t value = op->effect.value;
    task->op = op;
    task->is_done = false;
    switch (op->call) {
    case KERNEL:
        return op->effect.kind == FILL ? launch_somehow(op, stream, (void *[]){&to, &words, &value})
                                       : launch_somehow(op, stream, (void *[]){&to, &from, &words, &value});
    case STALL:
        return launch(lasting.stall, 1, stream, (void *[]){&(unsigned){1}});
    case MEMSET:
        return cuMemsetD32Async(to, value, words, stream);
    case WRITE_VALUE:
        return cuStreamWriteValue32(stream, to, value, 0);
    case HOST_FUNCTION:
        return cuLaunchHostFunc(stream, run_errand, task);
    case CALLBACK:
        return cuStreamAddCallback(stream, run_callback, task, 0);
    default:
        return copy(running, op, stream);
    }
}

/* Each is refused with CUDA_ERROR_INVALID_VALUE, and leaves no trace. */
static CUresult call_wrongly(unsigned variant, CUstream stream)
{
    CUdeviceptr block = lasting.short_block;
    uint8_t host[SHORT_BLOCK_SIZE + 1] = {0};
    switch (variant % 9) {
    case 0:
        return cuMemcpyHtoDAsync(block, host, sizeof host, stream);
    case 1:
        return cuMemcpyDtoHAsync(host, block + SHORT_BLOCK_SIZE - 1, 2, stream);
    case 2:
        return cuMemcpyHtoDAsync(block, NULL, 4, stream);
    case 3:
        return cuMemsetD32Async(block + 2, 1, 1, stream);
    case 4:
        return launch(lasting.fill, 2048, stream, (void *[]){&block, &(size_t){1}, &(uint32_t){1}});
    case 5:
        return cuMemAlloc(&block, 0);
    case 6:
        return cuMemFree(block + 256);
    case 7:
        return cuEventCreate(&(CUevent){NULL}, 0x80);
    default:
        return cuStreamCreate(&stream, 0x80);
    }
}

static CUresult capture(const program *running, int number)
{
    const step *taken = &running->steps[number];
    CUgraph graph = NULL;
    CUresult result = cuStreamBeginCapture(lasting.capturing, (CUstreamCaptureMode)(taken->op.variant % 3));
    for (int i = 0; result == CUDA_SUCCESS && i < taken->node_count; i++) {
        errands[number][i].value = NULL;
        result = enqueue(running, &taken->nodes[i], lasting.capturing, &errands[number][i]);
    }
    CUresult ended = cuStreamEndCapture(lasting.capturing, &graph);
    if (result != CUDA_SUCCESS || ended != CUDA_SUCCESS)
        return result != CUDA_SUCCESS ? result : ended;
    CUgraphExecUpdateResultInfo info;
    result = taken->op.call == GRAPH_CAPTURE ? cuGraphInstantiate(&graphs[taken->object], graph, 0)
                                             : cuGraphExecUpdate(graphs[taken->object], graph, &info);
    CUresult destroyed = cuGraphDestroy(graph);
    return result != CUDA_SUCCESS ? result : destroyed;
}

static CUresult poll_until_ready(const step *taken)
{
    for (;; usleep(POLL_MICROSECONDS)) {
        CUresult result =
            taken->op.call == EVENT_POLL ? cuEventQuery(events[taken->object]) : cuStreamQuery(stream_of(taken));
        if (result != CUDA_ERROR_NOT_READY)
            return result;
    }
}

/* Times that do not add up count as a failure of the call. */
static CUresult synchronize_and_time(CUstream stream)
{
    CUevent marks[3] = {0};
    float first = 0, second = 0, both = 0;
    CUresult result = CUDA_SUCCESS;
    for (size_t i = 0; result == CUDA_SUCCESS && i < OB_COUNT(marks); i++)
        if ((result = cuEventCreate(&marks[i], CU_EVENT_DEFAULT)) == CUDA_SUCCESS)
            result = cuEventRecord(marks[i], stream);
    if (result == CUDA_SUCCESS && (result = cuStreamSynchronize(stream)) == CUDA_SUCCESS &&
        (result = cuEventElapsedTime(&first, marks[0], marks[1])) == CUDA_SUCCESS &&
        (result = cuEventElapsedTime(&second, marks[1], marks[2])) == CUDA_SUCCESS)
        result = cuEventElapsedTime(&both, marks[0], marks[2]);
    for (size_t i = 0; i < OB_COUNT(marks) && marks[i] != NULL; i++)
        cuEventDestroy(marks[i]);
    bool add_up = first >= 0 && second >= 0 && fabsf(first + second - both) <= both * 1e-5F + 1e-3F;
    return result != CUDA_SUCCESS || add_up ? result : CUDA_ERROR_UNKNOWN;
}

/* Either answer is right, but asking changes how Outboard follows the stream. */
static CUresult peek(CUstream stream)
{
    CUresult result = cuStreamQuery(stream);
    return result == CUDA_ERROR_NOT_READY ? CUDA_SUCCESS : result;
}

static CUresult ask_offset(CUdeviceptr address, uint64_t *offset)
{
    CUdeviceptr start = 0;
    CUresult result = cuMemGetAddressRange(&start, NULL, address);
    *offset = address - start;
    return result;
}

static bool is_flag_copied(const program *running, int number)
{
    return !running->may_mirror || running->steps[number].op.variant % 3 == 0;
}

static uint32_t *flag_of(const program *running, int number)
{
    return (is_flag_copied(running, number) ? copied_flags : mapped_flags) + number;
}

static CUresult set_flag(const program *running, int number, CUstream stream)
{
    uint32_t *flag = flag_of(running, number);
    if (is_flag_copied(running, number))
        return cuMemcpyDtoHAsync(flag, lasting.one, sizeof *flag, stream);
    return running->steps[number].op.variant % 3 == 1 ? cuStreamWriteValue32(stream, (uintptr_t)flag, 1, 0)
                                                      : cuMemsetD32Async((uintptr_t)flag, 1, 1, stream);
}

/* It does not sleep, because a flag that comes too soon is ahead by only moments. */
static void await_flag(void *flag)
{
    while (__atomic_load_n((uint32_t *)flag, __ATOMIC_ACQUIRE) == 0)
        sched_yield();
}

/* The host writes the source only after it has queued the upload, while a flag of its own holds the stream. */
static CUresult upload_while_held(const program *running, int number, CUstream stream)
{
    const step *taken = &running->steps[number];
    uint32_t *flag = flag_of(running, number);
    CUresult result = is_flag_copied(running, number) ? cuLaunchHostFunc(stream, await_flag, flag)
                      : taken->op.variant % 3 == 1
                          ? cuStreamWaitValue32(stream, (uintptr_t)flag, 1, CU_STREAM_WAIT_VALUE_EQ)
                          : launch(lasting.await_word, 1, stream, (void *[]){&flag, &(uint32_t){1}});
    if (result == CUDA_SUCCESS)
        result = copy(running, &taken->op, stream);
    usleep(taken->op.variant % PAUSE_MICROSECONDS);
    effect_apply(&taken->nodes[0].effect, addresses);
    __atomic_store_n(flag, 1, __ATOMIC_RELEASE);
    return result;
}

/* No parameter holds the address. */
static CUresult fill_through_memory(int number, const effect *filled, CUstream stream)
{
    CUdeviceptr *slot = &address_slots[number];
    *slot = address_of(filled->to);
    return launch(lasting.fill_through, 64, stream,
                  (void *[]){&slot, &(size_t){filled->size / 4}, &(uint32_t){filled->value}});
}

static CUresult make_calls(const program *running, int number, uint64_t *value)
{
    const step *taken = &running->steps[number];
    CUstream stream = stream_of(taken);
    int object = taken->object;
    switch (taken->op.call) {
    case KERNEL_THROUGH_MEMORY:
        return fill_through_memory(number, &taken->op.effect, stream);
    case ON_HOST:
        *value = effect_apply(&taken->op.effect, addresses);
        return CUDA_SUCCESS;
    case PAUSE:
        usleep(taken->op.variant % PAUSE_MICROSECONDS);
        return CUDA_SUCCESS;
    case ALLOCATE:
        return buffer_allocate(&running->buffers[object], stream, &addresses[object]);
    case FREE:
        return buffer_free(&running->buffers[object], stream, addresses[object]);
    case ASK_ADDRESS:
        return ask_offset(address_of(taken->op.effect.from), value);
    case INVALID:
        return call_wrongly(taken->op.variant, stream);
    case STREAM_CREATE:
        return cuStreamCreate(&streams[taken->stream], taken->op.variant);
    case STREAM_DESTROY:
        return cuStreamDestroy(stream);
    case STREAM_SYNC:
        return taken->op.variant % 5 == 1 ? synchronize_and_time(stream) : cuStreamSynchronize(stream);
    case STREAM_QUERY:
        return cuStreamQuery(stream);
    case STREAM_PEEK:
        return peek(stream);
    case CONTEXT_SYNC:
        return cuCtxSynchronize();
    case EVENT_CREATE:
        return cuEventCreate(&events[object], taken->op.variant);
    case EVENT_DESTROY:
        return cuEventDestroy(events[object]);
    case EVENT_RECORD:
        return cuEventRecord(events[object], stream);
    case EVENT_WAIT:
        return cuStreamWaitEvent(stream, events[object], 0);
    case EVENT_SYNC:
        return cuEventSynchronize(events[object]);
    case EVENT_QUERY:
        return cuEventQuery(events[object]);
    case STREAM_POLL:
    case EVENT_POLL:
        return poll_until_ready(taken);
    case AWAIT_FUNCTION:
        while (!errands[object][0].is_done)
            usleep(POLL_MICROSECONDS);
        return CUDA_SUCCESS;
    case SET_FLAG:
        return set_flag(running, number, stream);
    case AWAIT_FLAG:
        await_flag(flag_of(running, object));
        return CUDA_SUCCESS;
    case HELD_UPLOAD:
        return upload_while_held(running, number, stream);
    case GRAPH_CAPTURE:
    case GRAPH_UPDATE:
        return capture(running, number);
    case GRAPH_LAUNCH:
        return cuGraphLaunch(graphs[object], stream);
    case GRAPH_DESTROY:
        return cuGraphExecDestroy(graphs[object]);
    default:
        errands[number][0].value = value;
        return enqueue(running, &taken->op, stream, &errands[number][0]);
    }
}

void step_take(const program *running, int number, outcome *got)
{
    got->result = make_calls(running, number, &got->value);
}
