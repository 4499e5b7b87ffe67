/* Work as the driver is given it, as records that still lack their times and their place. */
#pragma once

#include "protocol/cuda/profile.h"

/* `function` may be a kernel. */
ob_work_record ob_describe_kernel(CUfunction function, unsigned grid_x, unsigned grid_y, unsigned grid_z,
                                  unsigned block_x, unsigned block_y, unsigned block_z, unsigned shared_bytes);
ob_work_record ob_describe_whole_graph(void);
ob_work_record ob_describe_memset(CUdeviceptr address, unsigned value, size_t bytes);

ob_work_memory ob_describe_address(CUdeviceptr address);
ob_work_memory ob_describe_end(CUmemorytype type, CUdeviceptr address);

static inline ob_work_record ob_describe_copy(ob_work_memory from, ob_work_memory to, size_t bytes)
{
    return (ob_work_record){.kind = OB_WORK_COPY, .from = from, .to = to, .bytes = bytes};
}

/* Of a CUDA_MEMCPY2D or CUDA_MEMCPY3D. */
#define OB_DESCRIBE_BOX(box, depth)                                                                                    \
    ob_describe_copy(ob_describe_end((box)->srcMemoryType, (box)->srcDevice),                                          \
                     ob_describe_end((box)->dstMemoryType, (box)->dstDevice),                                          \
                     (box)->WidthInBytes *(box)->Height *(depth))

/* False for a node that is no kernel, copy, memset or graph. */
bool ob_describe_node(CUgraphNode node, ob_work_record *record);
