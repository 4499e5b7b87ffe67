/* Occupancy questions that come in series. */
#include "server/core/driver.h"

CUresult ob_serve_obClusterSweep(ob_cluster_answer *answers, CUfunction function, const ob_launch_shape *shape)
{
    if (answers == NULL || shape == NULL)
        return CUDA_ERROR_INVALID_VALUE;
    for (unsigned width = 1; width <= OB_SWEPT_CLUSTERS; width++) {
        CUlaunchAttribute cluster = {.id = CU_LAUNCH_ATTRIBUTE_CLUSTER_DIMENSION, .value.clusterDim = {width, 1, 1}};
        CUlaunchConfig config = {
            width, 1, 1, shape->block[0], shape->block[1], shape->block[2], shape->shared_bytes, NULL, &cluster, 1};
        ob_cluster_answer *answer = &answers[width - 1];
        answer->result = ob_driver.cuOccupancyMaxActiveClusters(&answer->clusters, function, &config);
    }
    return CUDA_SUCCESS;
}

CUresult ob_serve_obBlockSweep(int16_t *blocks, CUfunction function, size_t shared_bytes, unsigned flags)
{
    for (int warps = 1, count; warps <= OB_SWEPT_WARPS; warps++) {
        CUresult result = ob_driver.cuOccupancyMaxActiveBlocksPerMultiprocessorWithFlags(
            &count, function, warps * OB_WARP, shared_bytes, flags);
        if (result != CUDA_SUCCESS && warps == 1)
            return result;
        blocks[warps - 1] = (int16_t)(result == CUDA_SUCCESS ? count : -1);
    }
    return CUDA_SUCCESS;
}
