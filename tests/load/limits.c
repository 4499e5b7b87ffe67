/* Programs that run into a limit, get an error, and go on. */
#include <pthread.h>
#include <semaphore.h>

#include "load.h"
#include "protocol/messages.h"

enum { FEW = 1000 }; /* what the program holds besides */

static void expect_a_working_session(void)
{
    CUdeviceptr state = device_words(1);
    OK(launch_fold(NULL, state, 7));
    EQUAL(read_word(state, NULL), 7);
}

SUBJECT(past_the_limit_of_handles)
{
    static CUevent latest[FEW];
    size_t count = 0;
    CUresult result;
    while ((result = cuEventCreate(&latest[count % FEW], 0)) == CUDA_SUCCESS && count < OB_MAX_HANDLES)
        count++;
    RETURNS(result, CUDA_ERROR_OUT_OF_MEMORY);
    WITHIN(count, OB_MAX_HANDLES - FEW, OB_MAX_HANDLES);
    RETURNS(cuStreamCreate(&(CUstream){0}, 0), CUDA_ERROR_OUT_OF_MEMORY);
    RETURNS(cuGraphCreate(&(CUgraph){0}, 0), CUDA_ERROR_OUT_OF_MEMORY);
    for (size_t i = 0; i < FEW; i++)
        OK(cuEventDestroy(latest[i]));
    new_stream(CU_STREAM_DEFAULT);
    expect_a_working_session();
}

static sem_t called, released;

static void *call_and_stay(void *result)
{
    *(CUresult *)result = cuCtxSetCurrent(primary);
    sem_post(&called);
    sem_wait(&released);
    return NULL;
}

SUBJECT(past_the_limit_of_threads)
{
    static pthread_t threads[OB_MAX_THREADS];
    sem_init(&called, 0, 0);
    sem_init(&released, 0, 0);
    CUresult result = CUDA_SUCCESS;
    size_t count = 0;
    for (; result == CUDA_SUCCESS && count < OB_MAX_THREADS; sem_wait(&called))
        threads[count++] = start_small_thread(call_and_stay, &result);
    RETURNS(result, CUDA_ERROR_OUT_OF_MEMORY);
    EQUAL(count, OB_MAX_THREADS); /* this thread is one more */
    for (size_t i = 0; i < count; i++)
        sem_post(&released);
    for (size_t i = 0; i < count; i++)
        pthread_join(threads[i], NULL);
    sem_post(&released);
    pthread_join(start_small_thread(call_and_stay, &result), NULL);
    OK(result);
}

static void await_release(void *unused)
{
    (void)unused;
    sem_wait(&released);
}

static void count_run(void *runs)
{
    ++*(size_t *)runs;
}

SUBJECT(past_the_limit_of_tickets)
{
    enum { LIMIT = 1 << 22 };
    CUstream stream = new_stream(CU_STREAM_NON_BLOCKING);
    sem_init(&released, 0, 0);
    MUST(cuLaunchHostFunc(stream, await_release, NULL));
    size_t count = 0, runs = 0;
    CUresult result;
    while ((result = cuLaunchHostFunc(stream, count_run, &runs)) == CUDA_SUCCESS && count < LIMIT)
        count++;
    RETURNS(result, CUDA_ERROR_OUT_OF_MEMORY);
    WITHIN(count, LIMIT - FEW, LIMIT);
    sem_post(&released);
    OK(cuStreamSynchronize(stream));
    EQUAL(runs, count);
}

SUBJECT(past_the_limit_of_pinned_memory)
{
    RETURNS(cuMemAllocHost(&(void *){0}, (size_t)769 << 30), CUDA_ERROR_OUT_OF_MEMORY);
    RETURNS(cuMemAllocManaged(&(CUdeviceptr){0}, SIZE_MAX, CU_MEM_ATTACH_GLOBAL), CUDA_ERROR_OUT_OF_MEMORY);
    expect_a_working_session();
}

SUBJECT(past_the_limit_of_a_module)
{
    char path[] = "/tmp/outboard-module-XXXXXX";
    int file = mkstemp(path);
    EQUAL(ftruncate(file, (off_t)OB_MAX_COMMAND + 1), 0);
    RETURNS(cuModuleLoad(&(CUmodule){0}, path), CUDA_ERROR_OUT_OF_MEMORY);
    unlink(path);

    uint64_t header[2];
    memcpy(header, kernel_image, sizeof header);
    header[1] = OB_MAX_COMMAND; /* the size of what follows */
    RETURNS(cuModuleLoadData(&(CUmodule){0}, header), CUDA_ERROR_INVALID_IMAGE);
    expect_a_working_session();
}

enum { UPLOAD_WORDS = 4096, UPLOADS = 16384 }; /* 256 MiB */
static atomic_size_t uploads;

static void *upload_behind_a_gate(void *unused)
{
    static uint32_t host[UPLOAD_WORDS];
    MUST(cuCtxSetCurrent(primary));
    CUstream stream = new_stream(CU_STREAM_DEFAULT);
    CUdeviceptr words = device_words(UPLOAD_WORDS);
    MUST(cuLaunchHostFunc(stream, await_release, NULL));
    for (; uploads < UPLOADS; uploads++) {
        host[0] = (uint32_t)uploads;
        MUST(cuMemcpyHtoDAsync(words, host, sizeof host, stream));
    }
    EQUAL(read_word(words, stream), UPLOADS - 1);
    return unused;
}

/* Is ready once the uploads have stopped, behind a stream that does not move. */
SUBJECT(past_the_limit_of_buffered_commands)
{
    sem_init(&released, 0, 0);
    next_count();
    pthread_t uploader = start_small_thread(upload_behind_a_gate, NULL);
    for (size_t seen = 0; seen < OB_COMMAND_WINDOW / sizeof(uint32_t[UPLOAD_WORDS]) || seen != uploads; usleep(200000))
        seen = uploads;
    WITHIN(uploads, 0, UPLOADS / 2);
    next_count();
    sem_post(&released);
    pthread_join(uploader, NULL);
}
