/* Occupancy is asked of the driver once for each set of arguments and of the settings that bear on it: once for all
 * sessions where the function has an identity, else once in each. */
#include "client/kernel/launch.h"
#include "client/model/device.h"
#include "client/model/function.h"
#include "client/model/remembered.h"
#include "client/session/records.h"
#include "generated/client_calls.h"

typedef struct subject {
    uint64_t salt, identity;
} subject;

static CUresult find_subject(ob_thread *thread, CUfunction handle, subject *s)
{
    ob_context *context;
    ob_function *function;
    CUresult result = ob_context_resolve(thread, NULL, &context);
    if (result == CUDA_SUCCESS)
        result = ob_function_resolve(thread, handle, &function);
    if (result != CUDA_SUCCESS)
        return result;
    uint64_t settings[] = {function->settings, context->history};
    bool lasts = function->identity != 0 && function->life == context->life;
    *s = (subject){function->settings + context->settings,
                   lasts ? ob_hash(function->identity, settings, sizeof settings) : 0};
    return CUDA_SUCCESS;
}

/* Zero for a null `out`, which is the driver's to refuse. */
static uint64_t key_of(ob_question question, subject s, const void *out, uint64_t a, uint64_t b, uint64_t c)
{
    uint64_t arguments[] = {a, b, c};
    return out != NULL ? ob_remembered_key(question, s.identity, arguments, sizeof arguments) : 0;
}

static bool recall(const ob_thread *thread, uint64_t key, void *answer, size_t size)
{
    size_t kept_size;
    const void *kept = ob_remembered_find(thread, key, &kept_size);
    if (answer == NULL || kept == NULL || kept_size != size)
        return false;
    memcpy(answer, kept, size);
    return true;
}

static CUresult remember(ob_thread *thread, CUresult result, uint64_t key, const void *answer, size_t size)
{
    if (result == CUDA_SUCCESS)
        ob_remember(thread, key, answer, size);
    return result;
}

/* The runtime's search for a block size tries each number of warps in turn, so the first question asks for all. */
static bool sweep_blocks(ob_thread *thread, subject s, int *count, CUfunction handle, int block_size,
                         size_t shared_bytes, unsigned flags)
{
    int16_t blocks[OB_SWEPT_WARPS];
    uint64_t key = key_of(OB_QUESTION_BLOCK_SWEEP, s, count, shared_bytes, flags, 0);
    if (key == 0 || block_size <= 0 || block_size % OB_WARP != 0 || block_size > OB_SWEPT_WARPS * OB_WARP)
        return false;
    if (!recall(thread, key, blocks, sizeof blocks) &&
        (!ob_remembered_has_room(thread) ||
         remember(thread, ob_call_obBlockSweep(thread, blocks, handle, shared_bytes, flags), key, blocks,
                  sizeof blocks) != CUDA_SUCCESS))
        return false;
    if (blocks[block_size / OB_WARP - 1] < 0)
        return false;
    *count = blocks[block_size / OB_WARP - 1];
    return true;
}

static CUresult count_resident_blocks(ob_thread *thread, int *numBlocks, CUfunction func, int blockSize,
                                      size_t dynamicSMemSize, unsigned flags)
{
    subject s;
    CUresult result = find_subject(thread, func, &s);
    if (result != CUDA_SUCCESS)
        return result;
    uint64_t key = key_of(OB_QUESTION_RESIDENT_BLOCKS, s, numBlocks, (uint64_t)blockSize, dynamicSMemSize, flags);
    if (recall(thread, key, numBlocks, sizeof *numBlocks) ||
        sweep_blocks(thread, s, numBlocks, func, blockSize, dynamicSMemSize, flags))
        return CUDA_SUCCESS;
    result = ob_recall_cuOccupancyMaxActiveBlocksPerMultiprocessorWithFlags(thread, s.salt, numBlocks, func, blockSize,
                                                                            dynamicSMemSize, flags);
    return remember(thread, result, key, numBlocks, sizeof *numBlocks);
}

/* cuBLAS asks this before each launch, and nearly always as it did the last time. */
CUresult ob_cuOccupancyMaxActiveBlocksPerMultiprocessorWithFlags(ob_thread *thread, int *numBlocks, CUfunction func,
                                                                 int blockSize, size_t dynamicSMemSize,
                                                                 unsigned int flags)
{
    ob_function *function = ob_record_find(OB_HANDLE_CUfunction, func);
    const ob_context *context = thread->context;
    if (function == NULL || !function->described || context == NULL || !context->active || numBlocks == NULL)
        return count_resident_blocks(thread, numBlocks, func, blockSize, dynamicSMemSize, flags);
    ob_occupancy asked = {context->life, function->settings + context->settings, dynamicSMemSize, blockSize, flags, 0};
    const ob_occupancy *last = &function->last_occupancy;
    if (last->life == asked.life && last->settings == asked.settings && last->shared_bytes == dynamicSMemSize &&
        last->block_size == blockSize && last->flags == flags) {
        *numBlocks = last->blocks;
        return CUDA_SUCCESS;
    }
    CUresult result = count_resident_blocks(thread, numBlocks, func, blockSize, dynamicSMemSize, flags);
    if (result == CUDA_SUCCESS && (function = ob_record_find(OB_HANDLE_CUfunction, func)) != NULL) {
        asked.blocks = *numBlocks;
        function->last_occupancy = asked;
    }
    return result;
}

CUresult ob_cuOccupancyAvailableDynamicSMemPerBlock(ob_thread *thread, size_t *dynamicSmemSize, CUfunction func,
                                                    int numBlocks, int blockSize)
{
    subject s;
    CUresult result = find_subject(thread, func, &s);
    if (result != CUDA_SUCCESS)
        return result;
    uint64_t key = key_of(OB_QUESTION_SHARED_MEMORY, s, dynamicSmemSize, (uint64_t)numBlocks, (uint64_t)blockSize, 0);
    if (recall(thread, key, dynamicSmemSize, sizeof *dynamicSmemSize))
        return CUDA_SUCCESS;
    result =
        ob_recall_cuOccupancyAvailableDynamicSMemPerBlock(thread, s.salt, dynamicSmemSize, func, numBlocks, blockSize);
    return remember(thread, result, key, dynamicSmemSize, sizeof *dynamicSmemSize);
}

/* The program's function cannot run on the server, so the search is here: of the limit and each whole number of warps
 * below it, the largest block that keeps the most threads resident. */
static CUresult search_block_sizes(ob_thread *thread, int *grid, int *block, CUfunction handle,
                                   CUoccupancyB2DSize shared_bytes_for, int limit, unsigned flags)
{
    int most;
    CUresult result = ob_cuFuncGetAttribute(thread, &most, CU_FUNC_ATTRIBUTE_MAX_THREADS_PER_BLOCK, handle);
    if (result != CUDA_SUCCESS || grid == NULL || block == NULL || limit < 0)
        return result != CUDA_SUCCESS ? result : CUDA_ERROR_INVALID_VALUE;
    CUdevice device = thread->context->facts.device;
    int warp = ob_device_attribute(device, CU_DEVICE_ATTRIBUTE_WARP_SIZE), best = 0;
    int full = ob_device_attribute(device, CU_DEVICE_ATTRIBUTE_MAX_THREADS_PER_MULTIPROCESSOR);
    *grid = *block = 0;
    for (int size = limit == 0 || limit > most ? most : limit; size > 0 && best < full;
         size = (size - 1) / warp * warp) {
        ob_pause();
        size_t shared_bytes = shared_bytes_for(size);
        ob_resume();
        int blocks;
        result =
            ob_cuOccupancyMaxActiveBlocksPerMultiprocessorWithFlags(thread, &blocks, handle, size, shared_bytes, flags);
        if (result != CUDA_SUCCESS)
            return result;
        if (blocks * size > best) {
            best = blocks * size;
            *block = size;
            *grid = blocks * ob_device_attribute(device, CU_DEVICE_ATTRIBUTE_MULTIPROCESSOR_COUNT);
        }
    }
    return CUDA_SUCCESS;
}

CUresult ob_cuOccupancyMaxPotentialBlockSizeWithFlags(ob_thread *thread, int *minGridSize, int *blockSize,
                                                      CUfunction func, CUoccupancyB2DSize blockSizeToDynamicSMemSize,
                                                      size_t dynamicSMemSize, int blockSizeLimit, unsigned int flags)
{
    subject s;
    CUresult result = find_subject(thread, func, &s);
    if (result != CUDA_SUCCESS)
        return result;
    if (blockSizeToDynamicSMemSize != NULL)
        return search_block_sizes(thread, minGridSize, blockSize, func, blockSizeToDynamicSMemSize, blockSizeLimit,
                                  flags);
    if (minGridSize == NULL || blockSize == NULL)
        return ob_recall_cuOccupancyMaxPotentialBlockSizeWithFlags(thread, s.salt, minGridSize, blockSize, func, NULL,
                                                                   dynamicSMemSize, blockSizeLimit, flags);
    int sizes[2];
    uint64_t key = key_of(OB_QUESTION_BLOCK_SIZE, s, sizes, dynamicSMemSize, (uint64_t)blockSizeLimit, flags);
    if (!recall(thread, key, sizes, sizeof sizes))
        result = ob_recall_cuOccupancyMaxPotentialBlockSizeWithFlags(thread, s.salt, &sizes[0], &sizes[1], func, NULL,
                                                                     dynamicSMemSize, blockSizeLimit, flags);
    if (result == CUDA_SUCCESS) {
        *minGridSize = sizes[0];
        *blockSize = sizes[1];
    }
    return remember(thread, result, key, sizes, sizeof sizes);
}

typedef struct cluster_question {
    ob_launch_shape shape;
    CUlaunchAttribute attributes[OB_MAX_LAUNCH_ATTRIBUTES];
    unsigned count;
    bool of_size;
} cluster_question;

static uint64_t key_of_clusters(subject s, const cluster_question *q)
{
    for (unsigned i = 0; i < q->count; i++)
        if (ob_launch_attribute_event((CUlaunchAttribute *)&q->attributes[i]) != NULL ||
            q->attributes[i].id == CU_LAUNCH_ATTRIBUTE_ACCESS_POLICY_WINDOW)
            return 0;
    uint64_t attributes = ob_hash(q->of_size, q->attributes, q->count * sizeof *q->attributes);
    return key_of(OB_QUESTION_CLUSTERS, s, q, ob_hash(0, &q->shape, sizeof q->shape), attributes, 0);
}

/* Other refusals may hang on the state of the context. */
static void remember_clusters(ob_thread *thread, uint64_t key, ob_cluster_answer answer)
{
    if (answer.result == CUDA_SUCCESS || answer.result == CUDA_ERROR_INVALID_CLUSTER_SIZE)
        ob_remember(thread, key, &answer, sizeof answer);
}

static bool is_one_row_of_blocks(const cluster_question *q)
{
    const unsigned *grid = q->shape.grid;
    return !q->of_size && q->count == 1 && q->attributes[0].id == CU_LAUNCH_ATTRIBUTE_CLUSTER_DIMENSION &&
           grid[0] - 1 < OB_SWEPT_CLUSTERS && grid[1] == 1 && grid[2] == 1 &&
           memcmp(&q->attributes[0].value.clusterDim, grid, sizeof q->shape.grid) == 0;
}

/* cuBLAS and cuDNN try every width in turn, so the first question asks for all. */
static CUresult sweep(ob_thread *thread, subject s, CUfunction handle, cluster_question q, ob_cluster_answer *answer)
{
    ob_cluster_answer answers[OB_SWEPT_CLUSTERS];
    CUresult result = ob_call_obClusterSweep(thread, answers, handle, &q.shape);
    if (result != CUDA_SUCCESS)
        return result;
    *answer = answers[q.shape.grid[0] - 1];
    for (unsigned width = 1; width <= OB_SWEPT_CLUSTERS; width++) {
        q.shape.grid[0] = q.attributes[0].value.clusterDim.x = width;
        remember_clusters(thread, key_of_clusters(s, &q), answers[width - 1]);
    }
    return CUDA_SUCCESS;
}

static CUresult ask_about_clusters(ob_thread *thread, int *out, bool of_size, CUfunction handle,
                                   const CUlaunchConfig *config)
{
    subject s;
    cluster_question q;
    CUresult result = ob_launch_read_config(config, &q.shape, q.attributes);
    if (result == CUDA_SUCCESS)
        result = find_subject(thread, handle, &s);
    if (result != CUDA_SUCCESS)
        return result;
    q.count = config->numAttrs;
    q.of_size = of_size;
    uint64_t key = out != NULL ? key_of_clusters(s, &q) : 0;
    ob_cluster_answer answer = {0};
    if (recall(thread, key, &answer, sizeof answer)) {
        result = CUDA_SUCCESS;
    } else if (key != 0 && is_one_row_of_blocks(&q) && ob_remembered_has_room(thread)) {
        result = sweep(thread, s, handle, q, &answer);
    } else {
        answer.result = ob_recall_obClusterOccupancy(thread, s.salt, out != NULL ? &answer.clusters : NULL, of_size,
                                                     handle, &q.shape, q.attributes, q.count);
        remember_clusters(thread, key, answer);
    }
    if (result == CUDA_SUCCESS && answer.result == CUDA_SUCCESS && out != NULL)
        *out = answer.clusters;
    return result != CUDA_SUCCESS ? result : answer.result;
}

CUresult ob_cuOccupancyMaxPotentialClusterSize(ob_thread *thread, int *clusterSize, CUfunction func,
                                               const CUlaunchConfig *config)
{
    return ask_about_clusters(thread, clusterSize, true, func, config);
}

CUresult ob_cuOccupancyMaxActiveClusters(ob_thread *thread, int *numClusters, CUfunction func,
                                         const CUlaunchConfig *config)
{
    return ask_about_clusters(thread, numClusters, false, func, config);
}
