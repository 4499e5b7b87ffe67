/* Occupancy is asked of the driver once for each set of arguments and of the settings that bear on it. */
#include "client/device.h"
#include "client/function.h"
#include "client/launch.h"
#include "generated/client_calls.h"

static CUresult find_salt(ob_thread *thread, CUfunction handle, uint64_t *salt)
{
    ob_context *context;
    ob_function *function;
    CUresult result = ob_context_resolve(thread, NULL, &context);
    if (result == CUDA_SUCCESS)
        result = ob_function_resolve(thread, handle, &function);
    if (result == CUDA_SUCCESS)
        *salt = function->settings + context->settings;
    return result;
}

CUresult ob_cuOccupancyMaxActiveBlocksPerMultiprocessorWithFlags(ob_thread *thread, int *numBlocks, CUfunction func,
                                                                 int blockSize, size_t dynamicSMemSize,
                                                                 unsigned int flags)
{
    uint64_t salt;
    CUresult result = find_salt(thread, func, &salt);
    if (result != CUDA_SUCCESS)
        return result;
    return ob_recall_cuOccupancyMaxActiveBlocksPerMultiprocessorWithFlags(thread, salt, numBlocks, func, blockSize,
                                                                          dynamicSMemSize, flags);
}

CUresult ob_cuOccupancyMaxActiveBlocksPerMultiprocessor(ob_thread *thread, int *numBlocks, CUfunction func,
                                                        int blockSize, size_t dynamicSMemSize)
{
    return ob_cuOccupancyMaxActiveBlocksPerMultiprocessorWithFlags(thread, numBlocks, func, blockSize, dynamicSMemSize,
                                                                   CU_OCCUPANCY_DEFAULT);
}

CUresult ob_cuOccupancyAvailableDynamicSMemPerBlock(ob_thread *thread, size_t *dynamicSmemSize, CUfunction func,
                                                    int numBlocks, int blockSize)
{
    uint64_t salt;
    CUresult result = find_salt(thread, func, &salt);
    if (result != CUDA_SUCCESS)
        return result;
    return ob_recall_cuOccupancyAvailableDynamicSMemPerBlock(thread, salt, dynamicSmemSize, func, numBlocks, blockSize);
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
        ob_unlock();
        size_t shared_bytes = shared_bytes_for(size);
        ob_lock();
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
    uint64_t salt;
    CUresult result = find_salt(thread, func, &salt);
    if (result != CUDA_SUCCESS)
        return result;
    if (blockSizeToDynamicSMemSize != NULL)
        return search_block_sizes(thread, minGridSize, blockSize, func, blockSizeToDynamicSMemSize, blockSizeLimit,
                                  flags);
    return ob_recall_cuOccupancyMaxPotentialBlockSizeWithFlags(thread, salt, minGridSize, blockSize, func, NULL,
                                                               dynamicSMemSize, blockSizeLimit, flags);
}

CUresult ob_cuOccupancyMaxPotentialBlockSize(ob_thread *thread, int *minGridSize, int *blockSize, CUfunction func,
                                             CUoccupancyB2DSize blockSizeToDynamicSMemSize, size_t dynamicSMemSize,
                                             int blockSizeLimit)
{
    return ob_cuOccupancyMaxPotentialBlockSizeWithFlags(thread, minGridSize, blockSize, func,
                                                        blockSizeToDynamicSMemSize, dynamicSMemSize, blockSizeLimit,
                                                        CU_OCCUPANCY_DEFAULT);
}

static CUresult ask_about_clusters(ob_thread *thread, int *answer, bool of_size, CUfunction handle,
                                   const CUlaunchConfig *config)
{
    uint64_t salt;
    ob_launch_shape shape;
    CUlaunchAttribute attributes[OB_MAX_LAUNCH_ATTRIBUTES];
    CUresult result = ob_launch_read_config(config, &shape, attributes);
    if (result == CUDA_SUCCESS)
        result = find_salt(thread, handle, &salt);
    if (result != CUDA_SUCCESS)
        return result;
    return ob_recall_obClusterOccupancy(thread, salt, answer, of_size, handle, &shape, attributes, config->numAttrs);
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
