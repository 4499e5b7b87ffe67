/* describer module|library NAME,... FILE...: loads each file in turn, and prints all that the driver says of those
 * kernels in it, or the first error. */
#include <cuda.h>
#include <stdbool.h>
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

static bool succeeds(CUresult result, const char *what)
{
    if (result != CUDA_SUCCESS)
        printf(" %.*s: error %d", (int)strcspn(what, "("), what, result);
    return result == CUDA_SUCCESS;
}
#define SUCCEEDS(call) succeeds(call, #call)

static void describe(CUmodule module, CUlibrary library, const char *name)
{
    CUkernel kernel = NULL;
    CUfunction function;
    printf("\n  %s:", name);
    if (module != NULL ? !SUCCEEDS(cuModuleGetFunction(&function, module, name))
                       : !SUCCEEDS(cuLibraryGetKernel(&kernel, library, name)) ||
                             !SUCCEEDS(cuKernelGetFunction(&function, kernel)))
        return;
    for (int attribute = 0, value; attribute < CU_FUNC_ATTRIBUTE_MAX; attribute++) {
        if (SUCCEEDS(cuFuncGetAttribute(&value, attribute, function)))
            printf(" %d", value);
        if (kernel != NULL && SUCCEEDS(cuKernelGetAttribute(&value, attribute, kernel, 0)))
            printf("/%d", value);
    }
    for (size_t i = 0, offset, size; cuFuncGetParamInfo(function, i, &offset, &size) == CUDA_SUCCESS; i++)
        printf(" %zu+%zu", offset, size);
}

static void load(bool is_module, const char *path, const char *names)
{
    static uint64_t image[1 << 20];
    FILE *file = fopen(path, "rbe");
    memset(image, 0, sizeof image);
    if (file == NULL || fread(image, 1, sizeof image, file) == 0)
        abort();
    fclose(file);
    CUmodule module = NULL;
    CUlibrary library = NULL;
    printf("%s:", strrchr(path, '/'));
    if (is_module ? SUCCEEDS(cuModuleLoadData(&module, image))
                  : SUCCEEDS(cuLibraryLoadData(&library, image, NULL, NULL, 0, NULL, NULL, 0))) {
        char *list = strdup(names), *rest = list;
        while (rest != NULL)
            describe(module, library, strsep(&rest, ","));
        free(list);
    }
    putchar('\n');
}

int main(int count, char **arguments)
{
    CUcontext context;
    if (!SUCCEEDS(cuInit(0)) || !SUCCEEDS(cuDevicePrimaryCtxRetain(&context, 0)) || !SUCCEEDS(cuCtxSetCurrent(context)))
        return EXIT_FAILURE;
    for (int i = 3; i < count; i++)
        load(strcmp(arguments[1], "module") == 0, arguments[i], arguments[2]);
    CUdeviceptr word; /* gives the synchronize something to wait for, and so shows an error that came late */
    bool is_well = SUCCEEDS(cuMemAlloc(&word, 4)) && SUCCEEDS(cuMemsetD32(word, 0, 1)) && SUCCEEDS(cuCtxSynchronize());
    return is_well ? EXIT_SUCCESS : EXIT_FAILURE;
}
