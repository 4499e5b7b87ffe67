/* Devices 0 and 1 are on two servers, and device 2, if there is one, on a third. tests/several runs these. */
#include <pthread.h>
#include <sys/mman.h>

#include "allocations.h"

enum { WORDS = 4096, BYTES = WORDS * 4, MANY_WORDS = (9 << 20) / 4 + 3 };

typedef struct side {
    CUcontext context;
    CUstream stream;
    CUevent event;
    CUdeviceptr words;
} side;

static side sides[3], *const near = &sides[0], *const far = &sides[1];

static void use(const side *which)
{
    MUST(cuCtxSetCurrent(which->context));
}

static int set_up_sides(size_t words)
{
    int count = 0;
    MUST(cuDeviceGetCount(&count));
    if (!WITHIN(count, 2, 3))
        exit(EXIT_FAILURE);
    for (int i = count - 1; i >= 0; i--) {
        MUST(cuDevicePrimaryCtxRetain(&sides[i].context, i));
        use(&sides[i]);
        sides[i].stream = new_stream(CU_STREAM_NON_BLOCKING);
        sides[i].event = new_event(CU_EVENT_DISABLE_TIMING);
        sides[i].words = device_words(words);
    }
    return count;
}

static CUlibrary load_library(bool is_preserved)
{
    CUlibrary library;
    MUST(cuLibraryLoadData(&library, kernel_image, NULL, NULL, 0, (CUlibraryOption[]){CU_LIBRARY_BINARY_IS_PRESERVED},
                           (void *[]){(void *)1}, is_preserved));
    return library;
}

/* One handle, for a launch in a stream of any server. */
static CUfunction kernel_named(const char *name)
{
    static CUlibrary library;
    CUkernel kernel;
    library = library != NULL ? library : load_library(true);
    MUST(cuLibraryGetKernel(&kernel, library, name));
    return (CUfunction)kernel;
}

static void fill(CUstream stream, CUdeviceptr words, size_t count, uint32_t seed)
{
    OK(launch(kernel_named("fill"), 1, 32, stream, (void *[]){&words, &count, &seed}));
}

static void add(CUstream stream, CUdeviceptr to, CUdeviceptr from, size_t count, uint32_t plus)
{
    OK(launch(kernel_named("add"), 1, 32, stream, (void *[]){&to, &from, &count, &plus}));
}

/* A first launch may wait for the device, so these come before any gate. */
static void warm_up(int count)
{
    for (int i = 0; i < count; i++) {
        fill(sides[i].stream, sides[i].words, 1, 0);
        add(sides[i].stream, sides[i].words, sides[i].words, 1, 0);
        OK(cuStreamSynchronize(sides[i].stream));
    }
    for (int i = 0; i < count; i++) {
        OK(cuMemcpyAsync(sides[i].words, sides[(i + 1) % count].words, 4, sides[i].stream));
        OK(cuStreamSynchronize(sides[i].stream));
    }
}

static void follow(const side *later, const side *earlier)
{
    OK(cuEventRecord(earlier->event, earlier->stream));
    OK(cuStreamWaitEvent(later->stream, earlier->event, 0));
}

static CUdevice current_device(void)
{
    CUdevice device = -1;
    OK(cuCtxGetDevice(&device));
    return device;
}

SUBJECT(servers_share_one_stack_of_contexts)
{
    CUcontext got, made;
    CUdevice device;
    CUdeviceptr address;
    unsigned long long ids[2][2];
    set_up_sides(WORDS);
    OK(cuCtxPushCurrent(far->context));
    OK(cuCtxCreate(&made, NULL, 0, 0));
    EQUAL(current_device(), 0);
    OK(cuCtxDestroy(made));
    EQUAL(current_device(), 1);
    OK(cuStreamGetDevice(near->stream, &device));
    EQUAL(device, 0);
    OK(cuCtxPopCurrent(&got));
    HOLDS(got == far->context);
    OK(cuCtxPopCurrent(&got));
    HOLDS(got == near->context);
    RETURNS(cuCtxPopCurrent(&got), CUDA_ERROR_INVALID_CONTEXT);
    RETURNS(cuMemAlloc(&address, 4), CUDA_ERROR_INVALID_CONTEXT);
    for (int i = 0; i < 2; i++) {
        OK(cuCtxGetId(sides[i].context, &ids[0][i]));
        OK(cuStreamGetId(sides[i].stream, &ids[1][i]));
    }
    HOLDS(ids[0][0] != ids[0][1] && ids[1][0] != ids[1][1]);
    use(near);
    OK(cuPointerGetAttribute(&got, CU_POINTER_ATTRIBUTE_CONTEXT, far->words));
    HOLDS(got == far->context);
    OK(cuMemFree(far->words));
    RETURNS(cuMemFree(far->words), CUDA_ERROR_INVALID_VALUE);
}

SUBJECT(servers_have_pci_ids_of_their_own)
{
    char ids[2][32];
    for (int i = 0; i < 2; i++) {
        CUdevice found = -1;
        int domain = -1;
        OK(cuDeviceGetPCIBusId(ids[i], sizeof ids[i], i));
        OK(cuDeviceGetByPCIBusId(&found, ids[i]));
        EQUAL(found, i);
        OK(cuDeviceGetAttribute(&domain, CU_DEVICE_ATTRIBUTE_PCI_DOMAIN_ID, i));
        EQUAL(domain, strtol(ids[i], NULL, 16));
    }
    RETURNS(cuDeviceGetName(ids[0], sizeof ids[0], 3), CUDA_ERROR_INVALID_DEVICE);
}

/* Whichever server's stream it is in, it waits for that stream's work, and the stream waits for it. */
SUBJECT(servers_copy_in_stream_order)
{
    int count = set_up_sides(MANY_WORDS);
    warm_up(count);
    for (int i = 0; i < count; i++) {
        note("in the stream of device %d", i);
        close_gate(near->stream);
        fill(near->stream, near->words, MANY_WORDS, 10 + i);
        follow(&sides[i], near);
        OK(cuMemcpyAsync(far->words, near->words, MANY_WORDS * 4UL, sides[i].stream));
        follow(far, &sides[i]);
        add(far->stream, far->words, far->words, MANY_WORDS, 5);
        follow(near, &sides[i]);
        OK(cuMemsetD32Async(near->words, 0, MANY_WORDS, near->stream));
        RETURNS(cuStreamQuery(far->stream), CUDA_ERROR_NOT_READY);
        open_gate();
        expect_filled(far->words, MANY_WORDS, 10 + i, 5, far->stream);
        OK(cuStreamSynchronize(near->stream));
    }
    RETURNS(cuMemcpyAsync(far->words + 4, near->words, MANY_WORDS * 4UL, near->stream), CUDA_ERROR_INVALID_VALUE);
    expect_filled(far->words, MANY_WORDS, 9 + count, 5, far->stream);
}

SUBJECT(servers_reach_memory_from_the_wrong_context)
{
    static uint32_t words[WORDS];
    set_up_sides(WORDS);
    fill(NULL, near->words, WORDS, 1);
    OK(cuMemcpyDtoD(far->words, near->words, BYTES));
    OK(cuMemcpyDtoH(words, far->words, BYTES));
    PATTERN(words, WORDS, 1, 0);
    OK(cuMemsetD32(far->words, 7, WORDS));
    EQUAL(read_word(far->words + 40, NULL), 7);
    OK(cuMemcpyHtoD(far->words, words, BYTES));
    use(far);
    expect_filled(far->words, WORDS, 1, 0, NULL);
}

SUBJECT(servers_copy_boxes)
{
    enum { FROM_PITCH = 64, TO_PITCH = 128, ROWS = 8 }; /* in words */
    static uint32_t got[WORDS], wanted[WORDS];
    set_up_sides(WORDS);
    fill(near->stream, near->words, WORDS, 3);
    CUDA_MEMCPY3D_PEER copy = {.srcMemoryType = CU_MEMORYTYPE_DEVICE,
                               .srcDevice = near->words,
                               .srcContext = near->context,
                               .srcPitch = FROM_PITCH * 4UL,
                               .srcHeight = ROWS,
                               .srcXInBytes = 8,
                               .srcZ = 1,
                               .dstMemoryType = CU_MEMORYTYPE_DEVICE,
                               .dstDevice = far->words,
                               .dstContext = far->context,
                               .dstPitch = TO_PITCH * 4UL,
                               .dstHeight = ROWS,
                               .dstY = 2,
                               .WidthInBytes = 20,
                               .Height = 3,
                               .Depth = 2};
    OK(cuMemcpy3DPeerAsync(&copy, near->stream));
    OK(cuMemcpyDtoHAsync(got, far->words, BYTES, near->stream));
    OK(cuStreamSynchronize(near->stream));
    for (size_t z = 0; z < 2; z++)
        for (size_t y = 0; y < 3; y++)
            for (size_t x = 0; x < 5; x++)
                wanted[(z * ROWS + y + 2) * TO_PITCH + x] = pattern(3, ((z + 1) * ROWS + y) * FROM_PITCH + x + 2);
    SAME_BYTES(got, wanted, BYTES);
}

SUBJECT(servers_wait_for_an_event_as_it_was_at_the_call)
{
    warm_up(set_up_sides(WORDS));
    CUstream other = new_stream(CU_STREAM_NON_BLOCKING);
    use(far);
    CUstream free_to_run = new_stream(CU_STREAM_NON_BLOCKING);
    close_gate(near->stream);
    follow(far, near);
    OK(cuEventRecord(near->event, other));
    OK(cuStreamWaitEvent(free_to_run, near->event, 0));
    OK(cuEventDestroy(near->event));
    OK(cuStreamSynchronize(free_to_run));
    RETURNS(cuStreamQuery(far->stream), CUDA_ERROR_NOT_READY);
    open_gate();
    OK(cuStreamSynchronize(far->stream));
}

/* More launches than a driver queues, so that the worker's commands are held up until the other server is done. */
SUBJECT(servers_wait_behind_a_full_queue)
{
    enum { LAUNCHES = 2500 };
    warm_up(set_up_sides(WORDS));
    fill(far->stream, far->words, 1, 4);
    OK(launch_stall(near->stream, 100));
    follow(far, near);
    for (int i = 0; i < LAUNCHES; i++)
        add(far->stream, far->words, far->words, 1, 1);
    expect_filled(far->words, 1, 4, LAUNCHES, far->stream);
}

static void *bounce(void *seed)
{
    enum { ROUNDS = 16 };
    side ends[2];
    for (int i = 0; i < 2; i++) {
        use(&sides[i]);
        ends[i] = (side){sides[i].context, new_stream(CU_STREAM_NON_BLOCKING), new_event(0), device_words(WORDS)};
    }
    fill(ends[0].stream, ends[0].words, WORDS, (uintptr_t)seed);
    for (int round = 0; round < ROUNDS; round++) {
        const side *from = &ends[round % 2], *to = &ends[1 - round % 2];
        OK(cuMemcpyDtoDAsync(to->words, from->words, BYTES, from->stream));
        follow(to, from);
        add(to->stream, to->words, to->words, WORDS, 1);
    }
    expect_filled(ends[0].words, WORDS, (uintptr_t)seed, ROUNDS, ends[0].stream);
    return NULL;
}

SUBJECT(servers_take_copies_from_many_threads)
{
    pthread_t threads[3];
    warm_up(set_up_sides(WORDS));
    for (uintptr_t i = 0; i < OB_COUNT(threads); i++)
        EQUAL(pthread_create(&threads[i], NULL, bounce, (void *)i), 0);
    for (size_t i = 0; i < OB_COUNT(threads); i++)
        EQUAL(pthread_join(threads[i], NULL), 0);
}

SUBJECT(servers_share_host_memory)
{
    uint32_t *early = pinned_words(WORDS),
             *registered = mmap(NULL, BYTES, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    CUdeviceptr managed;
    warm_up(set_up_sides(WORDS));
    MUST(cuMemAllocManaged(&managed, BYTES, CU_MEM_ATTACH_GLOBAL));
    use(far);
    MUST(cuMemHostRegister(registered, BYTES, CU_MEMHOSTREGISTER_PORTABLE));
    uint32_t *kinds[] = {early, pinned_words(WORDS), registered, (uint32_t *)managed};
    for (uint32_t i = 0; i < OB_COUNT(kinds); i++) {
        note("kind %u", i);
        CUdeviceptr host = (CUdeviceptr)kinds[i];
        close_gate(near->stream); /* so the upload is queued before its bytes are there */
        fill(near->stream, near->words, WORDS, i);
        OK(cuMemcpyAsync(host, near->words, BYTES, near->stream));
        follow(far, near);
        OK(cuMemcpyAsync(far->words, host, BYTES, far->stream));
        open_gate();
        expect_filled(far->words, WORDS, i, 0, far->stream);

        add(far->stream, host, host, WORDS, 1);
        follow(near, far);
        add(near->stream, host, host, WORDS, 2);
        follow(far, near);
        add(far->stream, host, host, WORDS, 4);
        OK(cuStreamSynchronize(far->stream));
        PATTERN(kinds[i], WORDS, i, 7);
    }
    OK(cuMemPrefetchAsync(managed, BYTES, on_device(1), 0, far->stream));
    OK(cuMemFreeHost(early));
    OK(cuMemFree(managed));
    RETURNS(cuMemHostGetFlags(&(unsigned){0}, early), CUDA_ERROR_INVALID_VALUE);
    use(near);
    OK(cuMemHostUnregister(registered));
    munmap(registered, BYTES);
}

SUBJECT(servers_go_on_after_a_reset)
{
    warm_up(set_up_sides(WORDS));
    uint32_t *ours = pinned_words(WORDS);
    use(far);
    uint32_t *theirs = pinned_words(WORDS);
    fill(near->stream, (CUdeviceptr)theirs, WORDS, 1);
    OK(cuDevicePrimaryCtxReset(1));
    RETURNS(cuMemHostGetFlags(&(unsigned){0}, theirs), CUDA_ERROR_INVALID_VALUE);
    set_up_sides(WORDS);
    fill(far->stream, (CUdeviceptr)ours, WORDS, 2);
    OK(cuStreamSynchronize(far->stream));
    PATTERN(ours, WORDS, 2, 0);
    OK(launch_stall(near->stream, 20));
    fill(near->stream, near->words, WORDS, 3);
    OK(cuMemcpyAsync(far->words, near->words, BYTES, near->stream));
    expect_filled(far->words, WORDS, 3, 0, near->stream);
}

/* Under ASan, or with unmapped pages, a late byte would end the program. */
SUBJECT(servers_finish_with_host_memory_before_it_goes)
{
    warm_up(set_up_sides(WORDS));
    for (int resets = 0; resets < 2; resets++) {
        uint32_t *downloaded = pinned_words(WORDS), *written = pinned_words(WORDS);
        fill(far->stream, (CUdeviceptr)written, WORDS, 1);
        use(far);
        OK(launch(kernel_named("stall"), 1, 1, far->stream, (void *[]){&(unsigned){50}}));
        OK(cuMemcpyAsync((CUdeviceptr)downloaded, far->words, BYTES, far->stream));
        fill(far->stream, (CUdeviceptr)written, WORDS, 2);
        OK(cuEventRecord(far->event, far->stream));
        OK(resets ? cuDevicePrimaryCtxReset(0) : cuMemFreeHost(downloaded));
        OK(cuEventQuery(far->event));
        use(near);
    }
    expect_filled(far->words, 1, 0, 0, far->stream);
}

SUBJECT(servers_take_advice_about_each_others_devices)
{
    CUdeviceptr managed;
    int preferred = -1;
    set_up_sides(WORDS);
    MUST(cuMemAllocManaged(&managed, BYTES, CU_MEM_ATTACH_GLOBAL));
    OK(cuMemAdvise(managed, BYTES, CU_MEM_ADVISE_SET_PREFERRED_LOCATION, on_device(1)));
    OK(cuMemRangeGetAttribute(&preferred, sizeof preferred, CU_MEM_RANGE_ATTRIBUTE_PREFERRED_LOCATION, managed, BYTES));
    EQUAL(preferred, 1);
}

SUBJECT(servers_give_ids_that_differ)
{
    unsigned long long ids[2][3];
    set_up_sides(WORDS);
    for (int i = 0; i < 2; i++) {
        MUST(cuCtxGetId(sides[i].context, &ids[i][0]));
        MUST(cuStreamGetId(sides[i].stream, &ids[i][1]));
        MUST(cuPointerGetAttribute(&ids[i][2], CU_POINTER_ATTRIBUTE_BUFFER_ID, sides[i].words));
    }
    for (int kind = 0; kind < 3; kind++)
        EQUAL(ids[0][kind] != ids[1][kind], true);
}

SUBJECT(servers_run_a_librarys_kernel_in_a_graph)
{
    CUgraph graph;
    CUgraphExec exec;
    CUgraphNode allocation;
    size_t count = WORDS;
    uint32_t seed = 5;
    set_up_sides(WORDS);
    CUDA_KERNEL_NODE_PARAMS kernel = {NULL,
                                      1,
                                      1,
                                      1,
                                      32,
                                      1,
                                      1,
                                      .kern = (CUkernel)kernel_named("fill"),
                                      .kernelParams = (void *[]){&far->words, &count, &seed}};
    CUDA_MEM_ALLOC_NODE_PARAMS wanted = {{CU_MEM_ALLOCATION_TYPE_PINNED, .location = on_device(1)},
                                         &(CUmemAccessDesc){on_device(1), CU_MEM_ACCESS_FLAGS_PROT_READWRITE},
                                         1,
                                         BYTES,
                                         0},
                               got;
    use(far);
    MUST(cuGraphCreate(&graph, 0));
    MUST(cuGraphAddKernelNode(&(CUgraphNode){NULL}, graph, NULL, 0, &kernel));
    MUST(cuGraphAddMemAllocNode(&allocation, graph, NULL, 0, &wanted));
    MUST(cuGraphMemAllocNodeGetParams(allocation, &got));
    EQUAL(got.poolProps.location.id, 1);
    EQUAL(got.accessDescs[0].location.id, 1);
    MUST(cuGraphInstantiate(&exec, graph, 0));
    OK(cuGraphLaunch(exec, far->stream));
    expect_filled(far->words, WORDS, seed, 0, far->stream);
}

/* With --track-all-host-memory. One word is older than the second server's context. */
SUBJECT(reach_host_memory_of_another_server_by_hidden_addresses)
{
    uint32_t *words[2] = {pinned_words(1)}, value = 9;
    set_up_sides(WORDS);
    words[1] = pinned_words(1);
    for (int i = 0; i < 2; i++) {
        uint64_t disguised = ~(uintptr_t)words[i];
        OK(launch(kernel_named("write_through_disguise"), 1, 1, far->stream, (void *[]){&disguised, &value}));
        OK(cuStreamSynchronize(far->stream));
        EQUAL(*words[i], 9);
    }
}

SUBJECT(servers_share_libraries)
{
    set_up_sides(WORDS);
    for (uint32_t is_preserved = 0; is_preserved < 2; is_preserved++) {
        CUlibrary library = load_library(is_preserved), owner;
        CUkernel kernel;
        CUfunction functions[2];
        CUgraph graph;
        CUgraphNode node;
        CUgraphExec ready;
        int most = 0;
        size_t count = WORDS;
        MUST(cuLibraryGetKernel(&kernel, library, "fill"));
        OK(cuKernelGetAttribute(&most, CU_FUNC_ATTRIBUTE_MAX_THREADS_PER_BLOCK, kernel, 1));
        EQUAL(most, 1024);
        OK(cuKernelGetFunction(&functions[0], kernel));
        use(far);
        OK(cuKernelGetFunction(&functions[1], kernel));
        HOLDS(functions[0] != functions[1]);
        OK(cuKernelGetLibrary(&owner, kernel));
        HOLDS(owner == library);
        CUDA_KERNEL_NODE_PARAMS params = {
            NULL, 1, 1, 1, 32, 1, 1, .kernelParams = (void *[]){&far->words, &count, &is_preserved}, .kern = kernel};
        MUST(cuGraphCreate(&graph, 0));
        MUST(cuGraphAddKernelNode(&node, graph, NULL, 0, &params));
        MUST(cuGraphInstantiate(&ready, graph, 0));
        OK(cuGraphLaunch(ready, far->stream));
        expect_filled(far->words, WORDS, is_preserved, 0, far->stream);
        OK(cuGraphExecDestroy(ready));
        OK(cuGraphDestroy(graph));
        OK(cuLibraryUnload(library));
        HOLDS(cuKernelGetFunction(&functions[1], kernel) != CUDA_SUCCESS);
        use(near);
    }
}

SUBJECT(servers_keep_their_pools_apart)
{
    CUdeviceptr pooled[2];
    set_up_sides(WORDS);
    for (int i = 0; i < 2; i++) {
        int ordinal = -1;
        MUST(cuMemAllocAsync(&pooled[i], BYTES, sides[i].stream));
        fprintf(stderr, "device %d has pool memory at %#llx\n", i, pooled[i]);
        OK(cuPointerGetAttribute(&ordinal, CU_POINTER_ATTRIBUTE_DEVICE_ORDINAL, pooled[i]));
        EQUAL(ordinal, i);
    }
    fill(near->stream, pooled[0], WORDS, 6);
    follow(near, far);
    OK(cuMemcpyAsync(pooled[1], pooled[0], BYTES, near->stream));
    expect_filled(pooled[1], WORDS, 6, 0, near->stream);
    OK(cuMemFreeAsync(pooled[1], near->stream));
    OK(cuStreamSynchronize(near->stream));
}

SUBJECT(servers_map_virtual_memory)
{
    CUmemGenericAllocationHandle handle;
    CUmemAllocationProp properties = {CU_MEM_ALLOCATION_TYPE_PINNED, .location = on_device(1)}, got;
    CUdeviceptr address;
    set_up_sides(WORDS);
    MUST(cuMemCreate(&handle, GRANULE, &properties, 0));
    OK(cuMemGetAllocationPropertiesFromHandle(&got, handle));
    EQUAL(got.location.id, 1);
    use(far);
    MUST(cuMemAddressReserve(&address, GRANULE, 0, 0, 0));
    MUST(cuMemMap(address, GRANULE, 0, handle, 0));
    MUST(cuMemSetAccess(address, GRANULE, &(CUmemAccessDesc){on_device(1), CU_MEM_ACCESS_FLAGS_PROT_READWRITE}, 1));
    fill(near->stream, near->words, WORDS, 8);
    OK(cuMemcpyAsync(address, near->words, BYTES, near->stream));
    expect_filled(address, WORDS, 8, 0, near->stream);
    RETURNS(set_access(address, GRANULE, CU_MEM_ACCESS_FLAGS_PROT_READWRITE), CUDA_ERROR_NOT_SUPPORTED);
}

SUBJECT(try_what_servers_cannot_share)
{
    CUgraph graph;
    set_up_sides(WORDS);
    for (int again = 0; again < 2; again++)
        RETURNS(cuEventRecord(near->event, far->stream), CUDA_ERROR_NOT_SUPPORTED);
    RETURNS(launch_fill(far->stream, far->words, WORDS, 0), CUDA_ERROR_NOT_SUPPORTED); /* a module's function */
    MUST(cuStreamBeginCapture(near->stream, CU_STREAM_CAPTURE_MODE_RELAXED));
    RETURNS(cuMemcpyAsync(far->words, near->words, BYTES, near->stream), CUDA_ERROR_NOT_SUPPORTED);
    MUST(cuStreamEndCapture(near->stream, &graph));
}

/* The test disturbs a server when it reads "waiting", and then writes a line. Prints what each stream's wait returns.
 */
SUBJECT(hold_a_copy_between_servers)
{
    warm_up(set_up_sides(WORDS));
    CUfunction found_in_time = kernel_named("fill");
    close_gate(near->stream);
    fill(near->stream, near->words, WORDS, 9);
    follow(far, near);
    OK(cuMemcpyAsync(far->words, near->words, BYTES, far->stream));
    RETURNS(cuStreamQuery(far->stream), CUDA_ERROR_NOT_READY);
    puts("waiting");
    fflush(stdout);
    getchar();
    open_gate();
    CUresult waited = cuStreamSynchronize(far->stream);
    printf("%d %d\n", waited, cuStreamSynchronize(near->stream));
    if (waited == CUDA_SUCCESS)
        expect_filled(far->words, WORDS, 9, 0, far->stream);
    OK(launch(found_in_time, 1, 32, far->stream, (void *[]){&far->words, &(size_t){WORDS}, &(uint32_t){10}}));
    expect_filled(far->words, WORDS, 10, 0, far->stream);
}
