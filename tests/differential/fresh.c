/* Other ways to the same effects, through things that are made and destroyed on the spot. */
#include "run.h"

extern const unsigned char kernel_image[];

static CUresult first_failure(CUresult first, CUresult second)
{
    return first != CUDA_SUCCESS ? first : second;
}

CUresult launch_from_fresh_code(const char *name, bool in_library, CUstream stream, void **parameters)
{
    CUmodule module;
    CUlibrary library;
    CUfunction function;
    CUresult result = in_library ? cuLibraryLoadData(&library, kernel_image, NULL, NULL, 0, NULL, NULL, 0)
                                 : cuModuleLoadData(&module, kernel_image);
    if (result != CUDA_SUCCESS)
        return result;
    result = in_library ? cuLibraryGetKernel((CUkernel *)&function, library, name)
                        : cuModuleGetFunction(&function, module, name);
    if (result == CUDA_SUCCESS)
        result = cuLaunchKernel(function, 2, 1, 1, 64, 1, 1, 0, stream, parameters, NULL);
    return first_failure(result, in_library ? cuLibraryUnload(library) : cuModuleUnload(module));
}

CUresult launch_in_fresh_graph(CUfunction function, bool is_nested, CUstream stream, void **parameters)
{
    CUgraph inner = NULL, outer = NULL;
    CUgraphNode start, node;
    CUgraphExec exec;
    const CUDA_KERNEL_NODE_PARAMS kernel = {function, 2, 1, 1, 64, 1, 1, .kernelParams = parameters};
    CUresult result = first_failure(cuGraphCreate(&inner, 0), cuGraphCreate(&outer, 0));
    if (result == CUDA_SUCCESS)
        result = cuGraphAddEmptyNode(&start, inner, NULL, 0);
    if (result == CUDA_SUCCESS)
        result = cuGraphAddKernelNode(&node, inner, &start, 1, &kernel);
    if (result == CUDA_SUCCESS)
        result = cuGraphAddChildGraphNode(&node, outer, NULL, 0, inner);
    if (result == CUDA_SUCCESS && (result = cuGraphInstantiate(&exec, is_nested ? outer : inner, 0)) == CUDA_SUCCESS) {
        result = cuGraphLaunch(exec, stream);
        result = first_failure(result, cuGraphExecDestroy(exec));
    }
    return first_failure(result, first_failure(cuGraphDestroy(inner), cuGraphDestroy(outer)));
}
