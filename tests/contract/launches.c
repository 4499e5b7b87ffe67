/* Modules, libraries, launches and faults. */
#include "contract.h"

enum { DEFAULT_SHARED = 48 << 10 };
#define SHARED CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES

static CUlibrary load_library(void)
{
    CUlibrary library;
    MUST(cuLibraryLoadData(&library, kernel_image, NULL, NULL, 0, NULL, NULL, 0));
    return library;
}

static CUresult launch_shared(void *function, unsigned shared_bytes)
{
    return cuLaunchKernel(function, 1, 1, 1, 1, 1, 1, shared_bytes, NULL, NULL, NULL);
}

CONTRACT(modules_find_functions_and_variables)
{
    CUfunction function = function_named("few");
    CUmodule other = NULL;
    const char *name = NULL;
    EQUAL(function_named("few"), function);
    OK(cuFuncGetName(&name, function));
    SAME_TEXT(name, "few");
    OK(cuFuncGetModule(&other, function));
    EQUAL(other, module);
    const size_t offsets[] = {0, 8, 16, 24}, sizes[] = {1, 8, 2, 8};
    size_t offset = 0, size = 0;
    for (size_t i = 0; i < 4; i++) {
        OK(cuFuncGetParamInfo(function, i, &offset, &size));
        EQUAL(offset, offsets[i]);
        EQUAL(size, sizes[i]);
    }
    RETURNS(cuFuncGetParamInfo(function, 4, &offset, &size), CUDA_ERROR_INVALID_VALUE);
    RETURNS(cuModuleGetFunction(&function, module, "absent"), CUDA_ERROR_NOT_FOUND);
    RETURNS(cuModuleLoadData(&other, "neither a binary nor PTX"), CUDA_ERROR_INVALID_IMAGE);

    CUdeviceptr tally;
    RETURNS(cuModuleGetGlobal(&tally, &size, module, "absent"), CUDA_ERROR_NOT_FOUND);
    MUST(cuModuleGetGlobal(&tally, &size, module, "tally"));
    EQUAL(size, 16);
    OK(cuMemcpyHtoDAsync(tally, (uint32_t[]){1, 20, 300}, 12, NULL));
    OK(launch(function_named("sum_tally"), 1, 1, NULL, NULL));
    EQUAL(read_word(tally + 12, NULL), 321);
    OK(cuModuleUnload(module));
}

CONTRACT(libraries_serve_every_context)
{
    CUlibrary library = load_library();
    CUkernel kernel, again = NULL;
    CUfunction functions[2] = {0}, by_module = NULL;
    const char *name = NULL;
    RETURNS(cuLibraryGetKernel(&kernel, library, "absent"), CUDA_ERROR_NOT_FOUND);
    MUST(cuLibraryGetKernel(&kernel, library, "count"));
    OK(cuLibraryGetKernel(&again, library, "count"));
    EQUAL(again, kernel);
    OK(cuKernelGetName(&name, kernel));
    SAME_TEXT(name, "count");
    for (int i = 0; i < 2; i++) {
        CUcontext created;
        CUmodule loaded = NULL;
        if (i == 1)
            MUST(cuCtxCreate(&created, NULL, 0, 0));
        CUdeviceptr counter = device_words(1);
        OK(launch((CUfunction)kernel, 2, 3, NULL, (void *[]){&counter}));
        MUST(cuKernelGetFunction(&functions[i], kernel));
        OK(launch(functions[i], 1, 4, NULL, (void *[]){&counter}));
        EQUAL(read_word(counter, NULL), 10);
        OK(cuLibraryGetModule(&loaded, library));
        OK(cuModuleGetFunction(&by_module, loaded, "count"));
        EQUAL(by_module, functions[i]);
    }
    HOLDS(functions[0] != functions[1]);
    OK(cuLibraryUnload(library));
}

static void expect_shared_limits(CUkernel kernel, int of_kernel, CUfunction function, int of_function)
{
    int value = 0;
    note("wanted %d of the kernel and %d of the function", of_kernel, of_function);
    OK(cuKernelGetAttribute(&value, SHARED, kernel, 0));
    EQUAL(value, of_kernel);
    OK(cuFuncGetAttribute(&value, SHARED, function));
    EQUAL(value, of_function);
    void *handles[] = {function, kernel};
    for (size_t i = 0; i < OB_COUNT(handles); i++) {
        OK(launch_shared(handles[i], of_function));
        RETURNS(launch_shared(handles[i], of_function + 1), CUDA_ERROR_INVALID_VALUE);
    }
}

CONTRACT(a_functions_attribute_beats_its_kernels)
{
    CUkernel kernel;
    CUfunction function;
    MUST(cuLibraryGetKernel(&kernel, load_library(), "nothing"));
    MUST(cuKernelGetFunction(&function, kernel));
    expect_shared_limits(kernel, DEFAULT_SHARED, function, DEFAULT_SHARED);
    OK(cuKernelSetAttribute(SHARED, 60 << 10, kernel, 0));
    expect_shared_limits(kernel, 60 << 10, function, 60 << 10);
    OK(cuKernelSetAttribute(SHARED, 50 << 10, kernel, 0));
    expect_shared_limits(kernel, 50 << 10, function, 50 << 10);
    OK(cuFuncSetAttribute(function, SHARED, 56 << 10));
    expect_shared_limits(kernel, 50 << 10, function, 56 << 10);
    OK(cuKernelSetAttribute(SHARED, 64 << 10, kernel, 0));
    expect_shared_limits(kernel, 64 << 10, function, 56 << 10);
    RETURNS(cuFuncSetAttribute(function, SHARED, 1 << 20), CUDA_ERROR_INVALID_VALUE);
    RETURNS(cuKernelSetAttribute(SHARED, 1 << 20, kernel, 0), CUDA_ERROR_INVALID_VALUE);
    RETURNS(cuFuncSetAttribute(function, CU_FUNC_ATTRIBUTE_NUM_REGS, 8), CUDA_ERROR_INVALID_VALUE);
    expect_shared_limits(kernel, 64 << 10, function, 56 << 10);
    OK(cuCtxSynchronize());
}

static size_t shared_for_block(int threads)
{
    return threads > 256 ? 1 << 20 : 0;
}

CONTRACT(occupancy_follows_attributes)
{
    CUfunction function = function_named("nothing");
    int blocks = -1, grid = 0, block = 0;
    OK(cuOccupancyMaxActiveBlocksPerMultiprocessor(&blocks, function, 1024, 0));
    WITHIN(blocks, 1, 2);
    OK(cuOccupancyMaxActiveBlocksPerMultiprocessor(&blocks, function, 32, 60 << 10));
    EQUAL(blocks, 0);
    OK(cuFuncSetAttribute(function, SHARED, 60 << 10));
    OK(cuOccupancyMaxActiveBlocksPerMultiprocessor(&blocks, function, 32, 60 << 10));
    WITHIN(blocks, 1, 3);
    OK(cuOccupancyMaxPotentialBlockSize(&grid, &block, function_named("count"), NULL, 0, 0));
    EQUAL(block, 128);
    OK(cuOccupancyMaxPotentialBlockSize(&grid, &block, function, shared_for_block, 0, 0));
    EQUAL(block, 256);
}

CONTRACT(launches_carry_their_shape_and_parameters)
{
    CUdeviceptr out = device_words(64), scratch = device_words(64);
    uint32_t got[64] = {0};
    OK(cuLaunchKernel(function_named("report_shape"), 2, 3, 4, 5, 6, 7, 0, NULL, (void *[]){&out}, NULL));
    OK(cuMemcpyDtoH(got, out, sizeof got));
    SAME_BYTES(got, ((uint32_t[]){2, 3, 4, 5, 6, 7, 5040}), 28);
    OK(launch(function_named("mirror_block"), 1, 64, NULL, (void *[]){&out, &scratch}));
    OK(cuMemcpyDtoH(got, out, sizeof got));
    PATTERN(got, 64, 1, 0);

    CUfunction few = function_named("few");
    CUlaunchAttribute priority = {.id = CU_LAUNCH_ATTRIBUTE_PRIORITY};
    CUlaunchConfig config = {1, 1, 1, 1, 1, 1, 0, NULL, &priority, 1};
    for (int form = 0; form < 8; form++) { /* twice each, for a repeat may take another path */
        note("form %d", form);
        struct {
            char a;
            double b;
            short c;
            CUdeviceptr out;
        } packed = {7, 42, (short)form, out};
        size_t size = sizeof packed;
        void *listed[] = {&packed.a, &packed.b, &packed.c, &packed.out};
        void *buffer[] = {CU_LAUNCH_PARAM_BUFFER_SIZE, &size, CU_LAUNCH_PARAM_BUFFER_POINTER, &packed,
                          CU_LAUNCH_PARAM_END};
        void **parameters = form & 1 ? NULL : listed, **extra = form & 1 ? buffer : NULL;
        OK(launch_stall(NULL, 5));
        OK(form & 2 ? cuLaunchKernelEx(&config, few, parameters, extra)
                    : cuLaunchKernel(few, 1, 1, 1, 1, 1, 1, 0, NULL, parameters, extra));
        RETURNS(cuLaunchKernelEx(&config, few, listed, buffer), CUDA_ERROR_INVALID_VALUE);
        memset(&packed, 0, sizeof packed);
        EQUAL(read_word(out, NULL), 7042000 + form);
    }
}

CONTRACT(a_bad_launch_fails_at_once_and_is_not_sticky)
{
    static const unsigned shapes[][7] = {
        {0, 1, 1, 1, 1, 1, 0},
        {1, 1, 0, 1, 1, 1, 0},
        {1, 1, 1, 0, 1, 1, 0},
        {1, 65536, 1, 1, 1, 1, 0},
        {1, 1, 65536, 1, 1, 1, 0},
        {1U << 31, 1, 1, 1, 1, 1, 0},
        {1, 1, 1, 1025, 1, 1, 0},
        {1, 1, 1, 1, 1, 65, 0},
        {1, 1, 1, 64, 32, 1, 0},
        {1, 1, 1, 129, 1, 1, 0},
        {1, 1, 1, 1, 1, 1, DEFAULT_SHARED + 1},
    };
    CUfunction count = function_named("count");
    CUdeviceptr counter = device_words(1);
    void *parameters[] = {&counter};
    for (size_t i = 0; i < 2 * OB_COUNT(shapes); i++) {
        const unsigned *s = shapes[i % OB_COUNT(shapes)];
        note("shape %zu", i);
        RETURNS(cuLaunchKernel(count, s[0], s[1], s[2], s[3], s[4], s[5], s[6], NULL, parameters, NULL),
                CUDA_ERROR_INVALID_VALUE);
        OK(launch(count, 1, 128, NULL, parameters));
    }
    RETURNS(launch(count, 1, 128, NULL, NULL), CUDA_ERROR_INVALID_VALUE);
    RETURNS(launch(NULL, 1, 128, NULL, parameters), CUDA_ERROR_INVALID_HANDLE);
    EQUAL(read_word(counter, NULL), 2 * OB_COUNT(shapes) * 128);
}

CONTRACT(a_cooperative_launch_must_fit_on_the_device)
{
    CUfunction count = function_named("count");
    CUdeviceptr counter = device_words(1);
    void *parameters[] = {&counter};
    OK(cuLaunchCooperativeKernel(count, 2, 1, 1, 32, 1, 1, 0, NULL, parameters));
    RETURNS(cuLaunchCooperativeKernel(count, 1 << 20, 1, 1, 32, 1, 1, 0, NULL, parameters),
            CUDA_ERROR_COOPERATIVE_LAUNCH_TOO_LARGE);
    EQUAL(read_word(counter, NULL), 64);
}
