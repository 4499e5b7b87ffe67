/* Commands that launch kernels. */
#pragma once

#include "protocol/cuda/types.h"

enum { OB_MAX_LAUNCH_ATTRIBUTES = 64 };

typedef enum ob_launch_form { OB_LAUNCH_PLAIN, OB_LAUNCH_EXTENDED, OB_LAUNCH_COOPERATIVE } ob_launch_form;

typedef struct ob_launch_shape {
    unsigned grid[3], block[3];
    unsigned shared_bytes;
    uint16_t form;
    uint16_t packed; /* the program gave one buffer through `extra` */
} ob_launch_shape;

/* The event that a launch with this attribute records, or null. */
static inline CUevent *ob_launch_attribute_event(CUlaunchAttribute *attribute)
{
    if (attribute->id == CU_LAUNCH_ATTRIBUTE_PROGRAMMATIC_EVENT)
        return &attribute->value.programmaticEvent.event;
    return attribute->id == CU_LAUNCH_ATTRIBUTE_LAUNCH_COMPLETION_EVENT ? &attribute->value.launchCompletionEvent.event
                                                                        : NULL;
}

/* `parameters` are at the offsets that obDescribeFunction gave for `function`. */
CUresult obLaunch(ob_handle function, CUstream stream, const ob_launch_shape *shape,
                  const CUlaunchAttribute *attributes, unsigned count, const void *parameters, size_t size);

/* The same, for a launch whose attributes the driver writes to. */
CUresult obLaunchAndReturn(ob_handle function, CUstream stream, const ob_launch_shape *shape,
                           CUlaunchAttribute *attributes, unsigned count, const void *parameters, size_t size);

/* `of_size` picks cuOccupancyMaxPotentialClusterSize over cuOccupancyMaxActiveClusters. */
CUresult obClusterOccupancy(int *answer, int of_size, CUfunction function, const ob_launch_shape *shape,
                            const CUlaunchAttribute *attributes, unsigned count);

typedef struct ob_cluster_answer {
    CUresult result;
    int clusters;
} ob_cluster_answer;

/* cuOccupancyMaxActiveClusters for a grid of just one cluster, 1 to OB_SWEPT_CLUSTERS blocks wide. */
enum { OB_SWEPT_CLUSTERS = 32 };
CUresult obClusterSweep(ob_cluster_answer *answers, CUfunction function, const ob_launch_shape *shape);

/* cuOccupancyMaxActiveBlocksPerMultiprocessorWithFlags for blocks of 1 to OB_SWEPT_WARPS warps; -1 for no answer. */
enum { OB_SWEPT_WARPS = 32, OB_WARP = 32 };
CUresult obBlockSweep(int16_t *blocks, CUfunction function, size_t shared_bytes, unsigned flags);
