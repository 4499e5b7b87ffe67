/* Other ways to the same effects, through things that are made and destroyed on the spot. */
#include <stdatomic.h>
#include <stdlib.h>
#include <string.h>

#include "protocol/image.h"
#include "run.h"

extern const unsigned char kernel_image[];

/* The same kernels in an image that nobody has seen, for the caller to free: only a note on the compiler differs. */
static void *make_new_image(void)
{
    static const char note[] = "Cuda compilation tools";
    static _Atomic uint64_t count;
    ob_fat_binary_head head;
    memcpy(&head, kernel_image, sizeof head);
    size_t size = head.head_size + head.payload_size;
    char *image = malloc(size), serial[sizeof "12345678"];
    if (image == NULL)
        abort();
    memcpy(image, kernel_image, size);
    snprintf(serial, sizeof serial, "%08x", (unsigned)++count);
    for (char *at = image; (at = memmem(at, (size_t)(image + size - at), note, strlen(note))) != NULL;)
        memcpy(at, serial, sizeof serial - 1);
    return image;
}

static CUresult first_failure(CUresult first, CUresult second)
{
    return first != CUDA_SUCCESS ? first : second;
}

CUresult launch_from_fresh_code(const char *name, bool in_library, bool is_new, CUstream stream, void **parameters)
{
    CUmodule module;
    CUlibrary library;
    CUfunction function;
    void *unseen = is_new ? make_new_image() : NULL;
    const void *image = is_new ? unseen : kernel_image;
    CUresult result = in_library ? cuLibraryLoadData(&library, image, NULL, NULL, 0, NULL, NULL, 0)
                                 : cuModuleLoadData(&module, image);
    free(unseen);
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
