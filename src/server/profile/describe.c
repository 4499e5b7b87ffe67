#include "server/profile/describe.h"

#include "server/core/driver.h"
#include "server/core/handles.h"
#include "server/profile/records.h"

static uint32_t attribute(CUfunction function, CUfunction_attribute which)
{
    int value = 0;
    ob_driver.cuFuncGetAttribute(&value, which, function);
    return (uint32_t)value;
}

ob_work_record ob_describe_kernel(CUfunction function, unsigned grid_x, unsigned grid_y, unsigned grid_z,
                                  unsigned block_x, unsigned block_y, unsigned block_z, unsigned shared_bytes)
{
    if (ob_handles_knows(OB_HANDLE_CUkernel, function))
        ob_driver.cuKernelGetFunction(&function, (CUkernel)function);
    const char *name = NULL;
    ob_driver.cuFuncGetName(&name, function);
    return (ob_work_record){.kind = OB_WORK_KERNEL,
                            .name = ob_work_records_name(name),
                            .grid = {grid_x, grid_y, grid_z},
                            .block = {block_x, block_y, block_z},
                            .static_shared = attribute(function, CU_FUNC_ATTRIBUTE_SHARED_SIZE_BYTES),
                            .dynamic_shared = shared_bytes,
                            .local_bytes = attribute(function, CU_FUNC_ATTRIBUTE_LOCAL_SIZE_BYTES),
                            .registers = attribute(function, CU_FUNC_ATTRIBUTE_NUM_REGS)};
}

ob_work_record ob_describe_whole_graph(void)
{
    return (ob_work_record){
        .kind = OB_WORK_KERNEL, .name = ob_work_records_name("CUDA graph"), .grid = {1, 1, 1}, .block = {1, 1, 1}};
}

ob_work_memory ob_describe_address(CUdeviceptr address)
{
    unsigned type = CU_MEMORYTYPE_DEVICE;
    ob_driver.cuPointerGetAttribute(&type, CU_POINTER_ATTRIBUTE_MEMORY_TYPE, address);
    return type == CU_MEMORYTYPE_HOST ? OB_WORK_HOST : OB_WORK_DEVICE;
}

ob_work_memory ob_describe_end(CUmemorytype type, CUdeviceptr address)
{
    return type == CU_MEMORYTYPE_HOST    ? OB_WORK_HOST
           : type == CU_MEMORYTYPE_ARRAY ? OB_WORK_ARRAY
                                         : ob_describe_address(address);
}

ob_work_record ob_describe_memset(CUdeviceptr address, unsigned value, size_t bytes)
{
    return (ob_work_record){.kind = OB_WORK_MEMSET, .to = ob_describe_address(address), .value = value, .bytes = bytes};
}

bool ob_describe_node(CUgraphNode node, ob_work_record *record)
{
    CUgraphNodeType type = CU_GRAPH_NODE_TYPE_EMPTY;
    CUDA_KERNEL_NODE_PARAMS k = {0};
    CUDA_MEMCPY3D copy;
    CUDA_MEMSET_NODE_PARAMS set;
    ob_driver.cuGraphNodeGetType(node, &type);
    if (type == CU_GRAPH_NODE_TYPE_KERNEL && ob_driver.cuGraphKernelNodeGetParams_v2(node, &k) == CUDA_SUCCESS)
        *record = ob_describe_kernel(k.func != NULL ? k.func : (CUfunction)k.kern, k.gridDimX, k.gridDimY, k.gridDimZ,
                                     k.blockDimX, k.blockDimY, k.blockDimZ, k.sharedMemBytes);
    else if (type == CU_GRAPH_NODE_TYPE_MEMCPY && ob_driver.cuGraphMemcpyNodeGetParams(node, &copy) == CUDA_SUCCESS)
        *record = OB_DESCRIBE_BOX(&copy, copy.Depth);
    else if (type == CU_GRAPH_NODE_TYPE_MEMSET && ob_driver.cuGraphMemsetNodeGetParams(node, &set) == CUDA_SUCCESS)
        *record = ob_describe_memset(set.dst, set.value, set.width * set.height * set.elementSize);
    else if (type == CU_GRAPH_NODE_TYPE_GRAPH)
        *record = ob_describe_whole_graph();
    else
        return false;
    return true;
}
