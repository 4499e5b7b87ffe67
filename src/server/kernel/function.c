#include "server/kernel/function.h"

#include <stdio.h>
#include <stdlib.h>

#include "server/core/call.h"
#include "server/core/driver.h"
#include "server/core/handles.h"

/* The notes of a function's handle. */
typedef struct layout {
    size_t count, size;
    ob_parameter parameters[];
} layout;

CUresult ob_function_keep_layout(ob_handle handle, const ob_parameter *parameters, size_t count)
{
    layout *kept = malloc(sizeof *kept + count * sizeof *parameters);
    if (kept == NULL)
        return CUDA_ERROR_OUT_OF_MEMORY;
    *kept = (layout){count, ob_parameters_size(parameters, count)};
    memcpy(kept->parameters, parameters, count * sizeof *parameters);
    ob_handles_set_notes(handle, kept);
    return CUDA_SUCCESS;
}

/* The driver has no call for the count: the first index past it is an invalid value. */
static CUresult list_parameters(CUfunction function, unsigned *count, ob_parameter *parameters, unsigned capacity)
{
    for (*count = 0;; ++*count) {
        size_t offset, size;
        CUresult result = ob_driver.cuFuncGetParamInfo(function, *count, &offset, &size);
        if (result != CUDA_SUCCESS)
            return result == CUDA_ERROR_INVALID_VALUE ? CUDA_SUCCESS : result;
        if (offset + size > OB_MAX_PARAMETER_BYTES || *count == capacity)
            return CUDA_ERROR_NOT_SUPPORTED;
        parameters[*count] = (ob_parameter){(uint16_t)offset, (uint16_t)size};
    }
}

/* Fails only if even the first attribute does: an older driver lacks the later ones. */
static CUresult list_attributes(CUfunction function, CUkernel kernel, CUdevice device, ob_attributes *attributes)
{
    for (int i = 0; i < CU_FUNC_ATTRIBUTE_MAX; i++) {
        CUresult result = function != NULL ? ob_driver.cuFuncGetAttribute(&attributes->values[i], i, function)
                                           : ob_driver.cuKernelGetAttribute(&attributes->values[i], i, kernel, device);
        if (result == CUDA_SUCCESS)
            attributes->known |= 1U << i;
        else if (i == 0)
            return result;
    }
    return CUDA_SUCCESS;
}

/* No attribute tells, but a kernel node's block is checked as a launch's is. */
static bool takes_block(CUgraph graph, CUfunction function, size_t parameters_size, unsigned width)
{
    static uint8_t zeros[OB_MAX_PARAMETER_BYTES];
    void *extra[] = {CU_LAUNCH_PARAM_BUFFER_POINTER, zeros, CU_LAUNCH_PARAM_BUFFER_SIZE, &parameters_size,
                     CU_LAUNCH_PARAM_END};
    CUDA_KERNEL_NODE_PARAMS launch = {function, 1, 1, 1, width, 1, 1, .extra = parameters_size > 0 ? extra : NULL};
    return ob_driver.cuGraphAddKernelNode_v2(&(CUgraphNode){0}, graph, NULL, 0, &launch) == CUDA_SUCCESS;
}

/* A block of one thread passes either way. Each refusal is a line in the driver's log, so few widths are tried. */
static void try_blocks(CUfunction function, size_t parameters_size, ob_attributes *attributes)
{
    CUgraph graph;
    if (ob_driver.cuGraphCreate(&graph, 0) != CUDA_SUCCESS)
        return;
    attributes->takes_any_block =
        takes_block(graph, function, parameters_size, 2) && takes_block(graph, function, parameters_size, OB_ODD_BLOCK);
    const uint16_t *widths = ob_usual_widths;
    for (size_t i = 0; !attributes->takes_any_block && attributes->block_width == 0 && i < OB_COUNT(ob_usual_widths);
         i++)
        if (takes_block(graph, function, parameters_size, widths[i]))
            attributes->block_width = widths[i];
    ob_driver.cuGraphDestroy(graph);
}

/* Up to the portable size, only launch bounds limit a cluster. No attribute tells of those, and
 * cuOccupancyMaxPotentialClusterSize ignores them. */
static uint32_t find_cluster_size(CUfunction function, const ob_attributes *attributes)
{
    const int *values = attributes->values;
    unsigned width = attributes->takes_any_block ? (unsigned)values[CU_FUNC_ATTRIBUTE_MAX_THREADS_PER_BLOCK]
                                                 : attributes->block_width;
    CUlaunchAttribute cluster = {.id = CU_LAUNCH_ATTRIBUTE_CLUSTER_DIMENSION,
                                 .value.clusterDim = {OB_PORTABLE_CLUSTER, 1, 1}};
    CUlaunchConfig config = {OB_PORTABLE_CLUSTER, 1, 1, width, 1, 1, 0, NULL, &cluster, 1};
    int clusters = 0;
    bool fits = values[CU_FUNC_ATTRIBUTE_BINARY_VERSION] >= OB_FIRST_WITH_CLUSTERS && width > 0 &&
                values[CU_FUNC_ATTRIBUTE_REQUIRED_CLUSTER_WIDTH] == 0 &&
                ob_driver.cuOccupancyMaxActiveClusters(&clusters, function, &config) == CUDA_SUCCESS && clusters > 0;
    return fits ? OB_PORTABLE_CLUSTER : 0;
}

CUresult ob_function_describe(CUfunction function, ob_attributes *attributes, unsigned *count, ob_parameter *parameters,
                              unsigned capacity)
{
    CUresult result = list_attributes(function, NULL, 0, attributes);
    if (result == CUDA_ERROR_FUNCTION_NOT_LOADED && (result = ob_driver.cuFuncLoad(function)) == CUDA_SUCCESS)
        result = list_attributes(function, NULL, 0, attributes); /* one that was enumerated, not looked up */
    if (result == CUDA_SUCCESS && (result = list_parameters(function, count, parameters, capacity)) == CUDA_SUCCESS) {
        try_blocks(function, ob_parameters_size(parameters, *count), attributes);
        attributes->cluster_size = find_cluster_size(function, attributes);
    }
    return result;
}

CUresult ob_serve_obDescribeFunction(ob_handle handle, ob_handle *function, ob_attributes *attributes, unsigned *count,
                                     ob_parameter *parameters)
{
    if (handle == 0 || function == NULL || attributes == NULL || count == NULL || parameters == NULL)
        return CUDA_ERROR_INVALID_VALUE;
    void *kernel;
    CUfunction real;
    CUresult result = CUDA_SUCCESS;
    if (ob_handles_import(OB_HANDLE_CUkernel, handle, &kernel)) {
        result = ob_driver.cuKernelGetFunction(&real, kernel);
        *function = result == CUDA_SUCCESS ? ob_handles_export(OB_HANDLE_CUfunction, real, handle, false) : 0;
    } else {
        real = ob_call_import(ob_call_current(), OB_HANDLE_CUfunction, handle);
        result = ob_call_current()->refusal;
        *function = handle;
    }
    if (result == CUDA_SUCCESS)
        result = ob_function_describe(real, attributes, count, parameters, OB_MAX_PARAMETER_BYTES);
    if (result == CUDA_SUCCESS)
        result = ob_function_keep_layout(*function, parameters, *count);
    return result == CUDA_SUCCESS && kernel != NULL ? ob_function_keep_layout(handle, parameters, *count) : result;
}

CUresult ob_serve_obDescribeKernel(CUkernel kernel, CUdevice device, ob_attributes *attributes)
{
    return attributes != NULL ? list_attributes(NULL, kernel, device, attributes) : CUDA_ERROR_INVALID_VALUE;
}

CUresult ob_serve_obFunctionName(CUfunction function, int is_kernel, char *name)
{
    const char *found;
    CUresult result =
        is_kernel ? ob_driver.cuKernelGetName(&found, (CUkernel)function) : ob_driver.cuFuncGetName(&found, function);
    if (result == CUDA_SUCCESS && (name == NULL || snprintf(name, OB_MAX_NAME, "%s", found) >= OB_MAX_NAME))
        return CUDA_ERROR_INVALID_VALUE;
    return result;
}

typedef struct unpacking {
    const uint8_t *parameters;
    size_t size;
    CUfunction function;
    void **pointers;
} unpacking;

static CUresult point_at_parameters(void *real, const void *notes, void *argument)
{
    static _Thread_local ob_buffer pointers;
    const layout *known = notes;
    unpacking *job = argument;
    if (known == NULL || known->size != job->size || (job->parameters == NULL && known->count > 0))
        return CUDA_ERROR_INVALID_VALUE;
    ob_buffer_reset(&pointers);
    job->function = real;
    job->pointers = (void **)ob_buffer_extend(&pointers, known->count * sizeof(void *));
    if (job->pointers == NULL)
        return CUDA_ERROR_OUT_OF_MEMORY;
    for (size_t i = 0; i < known->count; i++)
        job->pointers[i] = (void *)(job->parameters + known->parameters[i].offset);
    return CUDA_SUCCESS;
}

CUresult ob_function_unpack(ob_handle handle, const void *parameters, size_t size, CUfunction *function,
                            void ***pointers)
{
    unpacking job = {.parameters = parameters, .size = size};
    CUresult result = ob_handles_read_notes(OB_HANDLE_CUfunction, handle, point_at_parameters, &job);
    *function = job.function;
    *pointers = job.pointers;
    return result;
}

static CUresult gather_parameters(void *real, const void *notes, void *argument)
{
    (void)real;
    const layout *known = notes;
    unpacking *job = argument;
    if (known == NULL || known->size > job->size || (job->pointers == NULL && known->count > 0))
        return CUDA_ERROR_INVALID_VALUE;
    job->size = known->size;
    for (size_t i = 0; i < known->count; i++)
        memcpy((uint8_t *)job->parameters + known->parameters[i].offset, job->pointers[i], known->parameters[i].size);
    return CUDA_SUCCESS;
}

const void *ob_function_find_packed(void *const *extra, size_t *size)
{
    const void *bytes = NULL;
    const size_t *given = NULL;
    for (; extra[0] != CU_LAUNCH_PARAM_END; extra += 2) {
        if (extra[0] == CU_LAUNCH_PARAM_BUFFER_POINTER)
            bytes = extra[1];
        else if (extra[0] == CU_LAUNCH_PARAM_BUFFER_SIZE)
            given = extra[1];
    }
    *size = given != NULL ? *given : 0;
    return bytes;
}

CUresult ob_function_repack(ob_handle handle, void **pointers, void *parameters, size_t capacity, size_t *size)
{
    unpacking job = {.parameters = parameters, .size = capacity, .pointers = pointers};
    CUresult result = ob_handles_read_notes(OB_HANDLE_CUfunction, handle, gather_parameters, &job);
    *size = job.size;
    return result;
}
