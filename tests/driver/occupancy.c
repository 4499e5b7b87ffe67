/* Occupancy, from the limits on threads, blocks and shared memory. */
#include "module.h"

enum { WARP = 32, PORTABLE_CLUSTER = 8 };

#define ENTER_FUNCTION(function, output)                                                                               \
    TD_ENTER_CONTEXT(context);                                                                                         \
    TD_VALID((output) != NULL);                                                                                        \
    TD_TRY(td_function_resolve(function, context, &(function)))

#define LIMIT(function, name) td_device_attribute((function)->module->context->device, CU_DEVICE_ATTRIBUTE_##name)

static size_t shared_limit(CUfunction function)
{
    return (size_t)td_function_attribute(function, CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES);
}

int td_resident_blocks(CUfunction function, size_t threads, size_t shared)
{
    if (threads == 0 || threads > (size_t)function->code->max_threads || shared > shared_limit(function))
        return 0;
    size_t by_threads = LIMIT(function, MAX_THREADS_PER_MULTIPROCESSOR) / ob_align_up(threads, WARP);
    size_t by_shared = LIMIT(function, MAX_SHARED_MEMORY_PER_MULTIPROCESSOR) /
                       ob_align_up(shared + LIMIT(function, RESERVED_SHARED_MEMORY_PER_BLOCK), 128);
    return (int)ob_min(ob_min(by_threads, by_shared), LIMIT(function, MAX_BLOCKS_PER_MULTIPROCESSOR));
}

CUresult cuOccupancyMaxActiveBlocksPerMultiprocessorWithFlags(int *blocks, CUfunction function, int threads,
                                                              size_t shared, unsigned flags)
{
    ENTER_FUNCTION(function, blocks);
    TD_VALID(threads > 0 && flags <= CU_OCCUPANCY_DISABLE_CACHING_OVERRIDE);
    *blocks = td_resident_blocks(function, (size_t)threads, shared);
    return CUDA_SUCCESS;
}

CUresult cuOccupancyMaxActiveBlocksPerMultiprocessor(int *blocks, CUfunction function, int threads, size_t shared)
{
    return cuOccupancyMaxActiveBlocksPerMultiprocessorWithFlags(blocks, function, threads, shared, 0);
}

CUresult cuOccupancyMaxPotentialBlockSizeWithFlags(int *grid, int *block, CUfunction function,
                                                   CUoccupancyB2DSize shared_for, size_t shared, int most_threads,
                                                   unsigned flags)
{
    ENTER_FUNCTION(function, grid);
    TD_VALID(block != NULL && most_threads >= 0 && flags <= CU_OCCUPANCY_DISABLE_CACHING_OVERRIDE);
    if (most_threads == 0 || most_threads > function->code->max_threads)
        most_threads = function->code->max_threads;
    int best_blocks = 0;
    *block = 0;
    for (int threads = most_threads; threads > 0; threads = (threads - 1) / WARP * WARP) {
        int blocks = td_resident_blocks(function, (size_t)threads, shared_for != NULL ? shared_for(threads) : shared);
        if (blocks * threads > best_blocks * *block) {
            best_blocks = blocks;
            *block = threads;
        }
    }
    *grid = best_blocks * LIMIT(function, MULTIPROCESSOR_COUNT);
    return CUDA_SUCCESS;
}

CUresult cuOccupancyMaxPotentialBlockSize(int *grid, int *block, CUfunction function, CUoccupancyB2DSize shared_for,
                                          size_t shared, int most_threads)
{
    return cuOccupancyMaxPotentialBlockSizeWithFlags(grid, block, function, shared_for, shared, most_threads, 0);
}

CUresult cuOccupancyAvailableDynamicSMemPerBlock(size_t *shared, CUfunction function, int blocks, int threads)
{
    ENTER_FUNCTION(function, shared);
    TD_VALID(blocks > 0 && threads > 0 && blocks <= td_resident_blocks(function, (size_t)threads, 0));
    int share = LIMIT(function, MAX_SHARED_MEMORY_PER_MULTIPROCESSOR) / blocks;
    *shared = ob_min((size_t)(share - LIMIT(function, RESERVED_SHARED_MEMORY_PER_BLOCK)), shared_limit(function));
    return CUDA_SUCCESS;
}

CUresult cuOccupancyMaxPotentialClusterSize(int *size, CUfunction function, const CUlaunchConfig *config)
{
    ENTER_FUNCTION(function, size);
    TD_VALID(config != NULL);
    *size = PORTABLE_CLUSTER << !!td_function_attribute(function, CU_FUNC_ATTRIBUTE_NON_PORTABLE_CLUSTER_SIZE_ALLOWED);
    return CUDA_SUCCESS;
}

CUresult cuOccupancyMaxActiveClusters(int *clusters, CUfunction function, const CUlaunchConfig *config)
{
    ENTER_FUNCTION(function, clusters);
    TD_VALID(config != NULL && (config->numAttrs == 0 || config->attrs != NULL));
    unsigned size = 1;
    for (unsigned i = 0; i < config->numAttrs; i++) {
        const CUlaunchAttributeValue *value = &config->attrs[i].value;
        if (config->attrs[i].id == CU_LAUNCH_ATTRIBUTE_CLUSTER_DIMENSION)
            size = value->clusterDim.x * value->clusterDim.y * value->clusterDim.z;
    }
    TD_REQUIRE(size > 0 && size <= 2 * PORTABLE_CLUSTER, CUDA_ERROR_INVALID_CLUSTER_SIZE);
    size_t threads = (size_t)config->blockDimX * config->blockDimY * config->blockDimZ;
    *clusters = td_resident_blocks(function, threads, config->sharedMemBytes) * LIMIT(function, MULTIPROCESSOR_COUNT) /
                (int)size;
    return CUDA_SUCCESS;
}
