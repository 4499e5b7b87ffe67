/* Copies with an end in the device memory of another server than their stream's. */
#pragma once

#include "client/several/route.h"
#include "protocol/cuda/box.h"

/* A call's arguments as a box, for api/routes. A null description is an empty box, which the call then refuses. */
static inline ob_box ob_box_of_peers(CUdeviceptr to, CUcontext to_context, CUdeviceptr from, CUcontext from_context,
                                     size_t size)
{
    return (ob_box){{{.type = CU_MEMORYTYPE_UNIFIED, .device = from, .context = from_context},
                     {.type = CU_MEMORYTYPE_UNIFIED, .device = to, .context = to_context},
                     size,
                     1,
                     1}};
}

static inline ob_box ob_box_of_run(CUdeviceptr to, CUdeviceptr from, size_t size)
{
    return ob_box_of_peers(to, NULL, from, NULL, size);
}

static inline ob_box ob_box_of_2d(const CUDA_MEMCPY2D *copy)
{
    return copy != NULL ? (ob_box){.plain = {OB_BOX_FLAT_MEMBERS(*copy), .Depth = 1}} : (ob_box){0};
}

static inline ob_box ob_box_of_3d(const void *copy)
{
    ob_box box = {0};
    if (copy != NULL)
        memcpy(&box, copy, sizeof box);
    return box;
}

bool ob_copy_crosses(const ob_thread *thread, const ob_box *box, CUstream stream);
CUresult ob_copy_across(const ob_box *box, CUstream stream, bool blocking);
CUresult ob_copy_batch_across(const CUdeviceptr *to, const CUdeviceptr *from, const size_t *sizes, size_t count,
                              const CUmemcpyAttributes *attributes, size_t attribute_count, size_t *failed,
                              CUstream stream);
