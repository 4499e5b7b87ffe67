/* fat_loader HOW FILE [LINKED_FILE]: loads a fat binary as a module, a library, a module for a named target, or through
 * the linker, and runs its kernel. Prints the GPU's architecture, and the kernel's result or the first error. */
#include <cuda.h>
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

enum { LARGEST_FILE = 16 << 20, WRAPPER_MAGIC = 0x466243b1 };

static void check(CUresult result, const char *what)
{
    if (result != CUDA_SUCCESS) {
        printf("%s: error %d\n", what, result);
        exit(EXIT_SUCCESS);
    }
}
#define CHECK(call) check(call, #call)

static size_t read_file(const char *path, void *to)
{
    FILE *file = fopen(path, "rbe");
    if (file == NULL)
        abort();
    size_t size = fread(to, 1, LARGEST_FILE, file);
    fclose(file);
    return size;
}

static CUfunction load(const char *how, void *image, size_t size, int architecture)
{
    CUmodule module;
    CUfunction function;
    CUjit_option key = CU_JIT_TARGET;
    void *target = (void *)(intptr_t)architecture; // NOLINT(performance-no-int-to-ptr)
    if (strcmp(how, "link") == 0) {
        static CUlinkState link;
        CHECK(cuLinkCreate(0, NULL, NULL, &link));
        CHECK(cuLinkAddData(link, CU_JIT_INPUT_FATBINARY, image, size, "input", 0, NULL, NULL));
        CHECK(cuLinkComplete(link, &image, &size));
    }
    if (strcmp(how, "library") == 0) {
        CUlibrary library;
        CHECK(cuLibraryLoadData(&library, image, NULL, NULL, 0, NULL, NULL, 0));
        CHECK(cuLibraryGetModule(&module, library));
    } else {
        CHECK(cuModuleLoadDataEx(&module, image, strcmp(how, "target") == 0, &key, &target));
    }
    CHECK(cuModuleGetFunction(&function, module, "fold"));
    return function;
}

int main(int count, char **arguments)
{
    static uint64_t image[LARGEST_FILE / sizeof(uint64_t)], linked[LARGEST_FILE / sizeof(uint64_t)];
    struct {
        int32_t magic, version;
        const void *image, **linked;
    } wrapper = {WRAPPER_MAGIC, 2, image, (const void *[]){linked, NULL}};
    size_t size = read_file(arguments[2], image);
    if (count > 3)
        read_file(arguments[3], linked);

    CUcontext context;
    CUdeviceptr state;
    int major, minor;
    uint32_t value = 7;
    CHECK(cuInit(0));
    CHECK(cuDevicePrimaryCtxRetain(&context, 0));
    CHECK(cuCtxSetCurrent(context));
    CHECK(cuDeviceGetAttribute(&major, CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR, 0));
    CHECK(cuDeviceGetAttribute(&minor, CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MINOR, 0));
    printf("sm_%d%d\n", major, minor);
    CUfunction fold = load(arguments[1], count > 3 ? (void *)&wrapper : image, size, 10 * major + minor);
    CHECK(cuMemAlloc(&state, sizeof value));
    CHECK(cuMemsetD32(state, 0, 1));
    CHECK(cuLaunchKernel(fold, 1, 1, 1, 1, 1, 1, 0, NULL, (void *[]){&state, &value}, NULL));
    CHECK(cuMemcpyDtoH(&value, state, sizeof value));
    printf("result %u\n", value);
    return EXIT_SUCCESS;
}
