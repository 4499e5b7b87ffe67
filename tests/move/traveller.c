#include "traveller.h"

#include <poll.h>
#include <unistd.h>

bool await_the_test(void)
{
    puts("ready");
    fflush(stdout);
    char letter;
    return read(STDIN_FILENO, &letter, 1) == 1;
}

static const char *declare(size_t first, size_t second)
{
    static char text[256];
    snprintf(text, sizeof text,
             ".version 6.0\n.target sm_50\n.address_size 64\n.visible .global .align 4 .b8 first[%zu];\n"
             ".visible .global .align 4 .b8 second[%zu];\n",
             first, second);
    return text;
}

CUmodule load_variables(size_t first, size_t second)
{
    CUmodule loaded;
    MUST(cuModuleLoadData(&loaded, declare(first, second)));
    return loaded;
}

CUlibrary load_library_of_variables(size_t first, size_t second)
{
    CUlibrary loaded;
    MUST(cuLibraryLoadData(&loaded, declare(first, second), NULL, NULL, 0, NULL, NULL, 0));
    return loaded;
}

void expect_on_device(CUdeviceptr words, size_t count, uint32_t seed, uint32_t plus)
{
    uint32_t *got = malloc(count * sizeof *got);
    if (OK(cuMemcpyDtoH(got, words, count * sizeof *got)))
        PATTERN(got, count, seed, plus);
    free(got);
}

static bool has_input(void)
{
    return poll(&(struct pollfd){STDIN_FILENO, POLLIN, 0}, 1, 0) > 0;
}

/* Frees and allocates, unloads and loads, and writes, until the test speaks. */
SUBJECT(churns)
{
    enum { PLACES = 24, MODULES = 12 };
    static const size_t sizes[] = {1, 100, 3000, 70000, 200000, 300000, 524288, 800000};
    struct {
        CUdeviceptr words;
        size_t count;
        uint32_t seed, plus;
    } held[PLACES + MODULES] = {0};
    CUmodule modules[MODULES] = {0};
    unsigned random = 1;
    for (uint32_t step = 0; step <= 200 || !has_input(); step++) {
        size_t place = (size_t)rand_r(&random) % OB_COUNT(held),
               count = sizes[(size_t)rand_r(&random) % OB_COUNT(sizes)];
        __typeof__(*held) *own = &held[place];
        if (own->words != 0)
            expect_on_device(own->words, own->count, own->seed, own->plus);
        if (own->words != 0 && rand_r(&random) % 3 > 0) {
            MUST(launch_add(NULL, own->words, own->words, own->count, 1));
            own->plus++;
        } else {
            if (own->words != 0)
                MUST(place < PLACES ? cuMemFree(own->words) : cuModuleUnload(modules[place - PLACES]));
            *own = (__typeof__(*held)){0, place < PLACES ? count : ob_min(count, 3000), step, 0};
            if (place < PLACES)
                MUST(cuMemAlloc(&own->words, count * 4));
            else
                MUST(cuModuleGetGlobal(&own->words, NULL,
                                       modules[place - PLACES] = load_variables(4 + step % 4 * 300, own->count * 4),
                                       "second"));
            MUST(launch_fill(NULL, own->words, own->count, step));
        }
        if (step == 200) {
            puts("ready");
            fflush(stdout);
        }
        if (any_failure())
            return;
    }
}

/* The host and kernels take turns with the first and last words of each. */
SUBJECT(churns_managed_memory)
{
    enum { PLACES = 10, WORDS = 2000 };
    static const size_t sizes[] = {70000, 200000, 524288, 800000, 3 << 20, 7 << 20, 9 << 20};
    struct {
        uint32_t *words;
        size_t count;
        uint32_t seed, plus;
    } held[PLACES] = {0};
    unsigned random = 1;
    for (uint32_t step = 0; (step <= 50 || !has_input()) && !any_failure(); step++) {
        __typeof__(*held) *own = &held[rand_r(&random) % PLACES];
        bool is_new = own->words == NULL || rand_r(&random) % 3 == 0;
        if (is_new) {
            MUST(cuMemFree((CUdeviceptr)own->words));
            *own = (__typeof__(*held)){NULL, sizes[(size_t)rand_r(&random) % OB_COUNT(sizes)], step, 0};
            MUST(cuMemAllocManaged((CUdeviceptr *)&own->words, own->count * 4, CU_MEM_ATTACH_GLOBAL));
        }
        for (size_t first = 0; first < own->count; first += own->count - WORDS) {
            uint32_t *words = own->words + first;
            if (is_new)
                host_fill(words, WORDS, own->seed);
            PATTERN(words, WORDS, own->seed, own->plus);
            MUST(launch_add(NULL, (CUdeviceptr)words, (CUdeviceptr)words, WORDS, 1));
            MUST(cuCtxSynchronize());
        }
        own->plus++;
        if (step == 50) {
            puts("ready");
            fflush(stdout);
        }
    }
}

/* Kernels undo what the host wrote, so a move must bring what the worker knows of the client's pages. */
SUBJECT(leaves_pages_behind)
{
    enum { WORDS = 2 << 20 };
    uint32_t *words;
    MUST(cuMemAllocManaged((CUdeviceptr *)&words, sizeof(uint32_t[WORDS]), CU_MEM_ATTACH_GLOBAL));
    host_fill(words, WORDS, 4);
    MUST(cuMemsetD32((CUdeviceptr)words, 0, WORDS / 2));
    MUST(cuCtxSynchronize());
    await_the_test();
    MUST(cuMemsetD32((CUdeviceptr)(words + WORDS / 2), 0, WORDS / 2));
    MUST(cuCtxSynchronize());
    size_t zeros = 0;
    for (size_t i = 0; i < WORDS; i++)
        zeros += words[i] == 0;
    EQUAL(zeros, WORDS);
}

/* 8 MiB that lie askew in their block, and a module of 2 MiB. Then a kernel changes a word. */
SUBJECT(uploads)
{
    enum { WORDS = 2 << 20, COMMENT = 2 << 20 };
    uint32_t *words = malloc(sizeof(uint32_t[WORDS]));
    char *text = malloc(COMMENT + 300);
    char *at = text + sprintf(text, "%s//", declare(4, 4));
    for (size_t i = 0; i < COMMENT; i++)
        *at++ = (char)('a' + i % 23);
    memcpy(at, "\n", sizeof "\n");
    MUST(cuModuleLoadData(&(CUmodule){0}, text));
    CUdeviceptr on_device = device_words(WORDS + 1000) + 512;
    host_fill(words, WORDS, 7);
    MUST(cuMemcpyHtoD(on_device, words, sizeof(uint32_t[WORDS])));
    MUST(launch_add(NULL, on_device, on_device, 1, 1));
    MUST(cuCtxSynchronize());
    while (await_the_test()) {
        MUST(cuMemcpyDtoH(words, on_device, sizeof(uint32_t[WORDS])));
        words[0]--;
        PATTERN(words, WORDS, 7, 0);
    }
    free(text);
    free(words);
}

SUBJECT(keeps_a_secret)
{
    static char text[1 << 20];
    for (size_t i = 0; i < sizeof text; i++)
        text[i] = "a secret"[i % 8];
    CUdeviceptr on_device = device_words(sizeof text / 4);
    MUST(cuMemcpyHtoD(on_device, text, sizeof text));
    MUST(cuCtxSynchronize());
    await_the_test();
    MUST(cuMemcpyDtoH(text, on_device + 8, 8));
    SAME_BYTES(text, "a secret", 8);
}

static atomic_bool may_end, has_ended;

static void end_slowly(void *unused)
{
    (void)unused;
    while (!may_end)
        usleep(1000);
    has_ended = true;
}

SUBJECT(runs_a_destructor)
{
    CUuserObject object;
    MUST(cuUserObjectCreate(&object, NULL, end_slowly, 1, CU_USER_OBJECT_NO_DESTRUCTOR_SYNC));
    MUST(cuUserObjectRelease(object, 1));
    await_the_test();
    may_end = true;
    await_the_test();
    EQUAL(read_word(device_words(1), NULL), 0);
    HOLDS(has_ended);
}

SUBJECT(embeds_a_user_object)
{
    CUuserObject object;
    CUgraph child, parent;
    may_end = true;
    MUST(cuUserObjectCreate(&object, NULL, end_slowly, 1, CU_USER_OBJECT_NO_DESTRUCTOR_SYNC));
    MUST(cuGraphCreate(&child, 0));
    MUST(cuGraphCreate(&parent, 0));
    MUST(cuGraphRetainUserObject(child, object, 1, CU_GRAPH_USER_OBJECT_MOVE));
    MUST(cuGraphAddChildGraphNode(&(CUgraphNode){0}, parent, NULL, 0, child));
    MUST(cuGraphGetNodes(parent, NULL, &(size_t){0}));
    await_the_test();
    MUST(cuGraphDestroy(child));
    MUST(cuGraphDestroy(parent));
    await_the_test();
}

/* Each worker has a runway of its own. */
SUBJECT(allocates_large_blocks)
{
    enum { MOST = 24, EACH_TIME = 4, WORDS = 1000 };
    CUdeviceptr ends[MOST];
    uint32_t count = 0;
    do {
        for (uint32_t i = 0; i < EACH_TIME && count < MOST; i++, count++) {
            size_t size = (size_t)(34 + 2 * count) << 20;
            MUST(cuMemAlloc(&ends[count], size));
            ends[count] += size - WORDS * sizeof(uint32_t);
            MUST(launch_fill(NULL, ends[count], WORDS, count));
        }
        for (uint32_t i = 0; i < count; i++)
            expect_on_device(ends[i], WORDS, i, 0);
    } while (await_the_test());
}

SUBJECT(holds_much)
{
    enum { WORDS = 12 << 20 };
    uint32_t *words = malloc((size_t)WORDS * sizeof *words);
    CUdeviceptr on_device = device_words(WORDS);
    host_fill(words, WORDS, 7);
    MUST(cuMemcpyHtoD(on_device, words, (size_t)WORDS * sizeof *words));
    free(words);
    while (await_the_test())
        expect_on_device(on_device, WORDS, 7, 0);
    expect_on_device(on_device, WORDS, 7, 0);
}

SUBJECT(shares_memory)
{
    CUdeviceptr words = device_words(1 << 20);
    MUST(cuIpcGetMemHandle(&(CUipcMemHandle){0}, words));
    MUST(launch_fill(NULL, words, 1000, 3));
    await_the_test();
    expect_on_device(words, 1000, 3, 0);
}

SUBJECT(has_a_clone_for_a_while)
{
    CUgraph graph, clone;
    MUST(cuGraphCreate(&graph, 0));
    MUST(cuGraphAddEmptyNode(&(CUgraphNode){0}, graph, NULL, 0));
    MUST(cuGraphClone(&clone, graph));
    await_the_test();
    MUST(cuGraphDestroy(graph));
    await_the_test();
    size_t count = 0;
    OK(cuGraphGetNodes(clone, NULL, &count));
    EQUAL(count, 1);
}

SUBJECT(is_capturing)
{
    CUstream stream = new_stream(CU_STREAM_NON_BLOCKING);
    CUdeviceptr state = device_words(1);
    CUgraph graph;
    CUgraphExec exec;
    MUST(cuStreamBeginCapture(stream, CU_STREAM_CAPTURE_MODE_GLOBAL));
    MUST(launch_fold(stream, state, 5));
    await_the_test();
    MUST(launch_fold(stream, state, 6));
    MUST(cuStreamEndCapture(stream, &graph));
    await_the_test();
    MUST(cuGraphInstantiate(&exec, graph, 0));
    MUST(cuGraphLaunch(exec, stream));
    EQUAL(read_word(state, stream), 5 * 31 + 6);
}

/* Its work waits for a call that the pause would hold up. */
SUBJECT(waits_for_itself)
{
    CUstream stream = new_stream(CU_STREAM_NON_BLOCKING), other = new_stream(CU_STREAM_NON_BLOCKING);
    CUdeviceptr state = device_words(1), flag = device_words(1);
    MUST(cuStreamWaitValue32(stream, flag, 1, CU_STREAM_WAIT_VALUE_EQ));
    MUST(launch_fold(stream, state, 9));
    await_the_test();
    MUST(cuStreamWriteValue32(other, flag, 1, 0));
    await_the_test();
    EQUAL(read_word(state, stream), 9);
}

SUBJECT(makes_and_destroys)
{
    CUdeviceptr state = device_words(1);
    do {
        for (int i = 0; i < 4000; i++) {
            CUstream stream = new_stream(CU_STREAM_NON_BLOCKING);
            CUevent event = new_event(CU_EVENT_DEFAULT);
            MUST(cuFuncSetAttribute(function_named("fold"), CU_FUNC_ATTRIBUTE_PREFERRED_SHARED_MEMORY_CARVEOUT, i % 2));
            MUST(cuEventDestroy(event));
            MUST(cuStreamDestroy(stream));
            if (i % 100 == 0)
                MUST(cuModuleUnload(load_variables(4, 4)));
        }
        MUST(launch_fold(NULL, state, 0));
        MUST(cuCtxSynchronize());
    } while (await_the_test());
}

/* Its variables fall into two equal gaps that cannot be widened, and the first of them into the higher. */
SUBJECT(fills_equal_gaps)
{
    CUmodule modules[5];
    CUdeviceptr words;
    for (size_t i = 0; i < OB_COUNT(modules); i++)
        modules[i] = load_variables(4, 4 + 4 * i);
    MUST(cuModuleUnload(modules[3]));
    MUST(cuModuleUnload(modules[1]));
    MUST(cuModuleGetGlobal(&words, NULL, load_variables(512, 512), "second"));
    MUST(launch_fill(NULL, words, 1, 7));
    await_the_test();
    expect_on_device(words, 1, 7, 0);
}
