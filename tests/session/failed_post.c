/* One thread posts the memset that lying_driver.c refuses. Prints what each later call returns. */
#include <cuda.h>
#include <pthread.h>
#include <semaphore.h>
#include <stdio.h>

static CUcontext context;
static sem_t turns[2];

static void *watch(void *stream)
{
    cuCtxSetCurrent(context);
    sem_post(&turns[0]);
    for (int round = 0; round < 2; round++) {
        sem_wait(&turns[1]);
        int first = cuStreamQuery(stream);
        printf("other %d %d, ", first, cuStreamQuery(stream));
        sem_post(&turns[0]);
    }
    return NULL;
}

static void let_other_query(void)
{
    sem_post(&turns[1]);
    sem_wait(&turns[0]);
}

int main(void)
{
    CUdeviceptr memory;
    CUstream idle;
    pthread_t other;
    if (cuInit(0) || cuDevicePrimaryCtxRetain(&context, 0) || cuCtxSetCurrent(context) || cuMemAlloc(&memory, 1) ||
        cuStreamCreate(&idle, CU_STREAM_NON_BLOCKING) || sem_init(&turns[0], 0, 0) || sem_init(&turns[1], 0, 0) ||
        pthread_create(&other, NULL, watch, idle) || sem_wait(&turns[0]))
        return 1;
    for (int round = 0; round < 2; round++) {
        /* The failure arrives before the second call's answer, which does not report it. */
        if (cuMemsetD8Async(memory, 0xee, 1, NULL) || cuCtxSetCacheConfig(CU_FUNC_CACHE_PREFER_NONE))
            return 1;
        if (round == 0)
            let_other_query();
        int first = cuCtxSynchronize();
        printf("poster %d %d, ", first, cuCtxSynchronize());
    }
    let_other_query();
    return pthread_join(other, NULL);
}
