/* The JIT linker, JIT options that list symbols, and the profiler's switches. */
#include <dlfcn.h>
#include <unistd.h>

#include "contract.h"

#define PTX_HEAD ".version 8.0\n.target sm_75\n.address_size 64\n"

/* Named as a kernel of tests/kernels is, so that the test driver finds it too. */
static char good_ptx[] = PTX_HEAD ".visible .entry nothing()\n{\nret;\n}\n";

typedef struct logged_link {
    CUlinkState state;
    char info[4096], errors[4096];
    CUjit_option keys[8];
    void *values[8];
} logged_link;

enum { INFO_USED = 1, ERRORS_USED = 3, LOG_OPTIONS = 5 };

static void *number(size_t value)
{
    return (void *)value; // NOLINT(performance-no-int-to-ptr)
}

static void ask_for_logs(logged_link *link)
{
    *link = (logged_link){
        .keys = {CU_JIT_INFO_LOG_BUFFER, CU_JIT_INFO_LOG_BUFFER_SIZE_BYTES, CU_JIT_ERROR_LOG_BUFFER,
                 CU_JIT_ERROR_LOG_BUFFER_SIZE_BYTES, CU_JIT_LOG_VERBOSE},
        .values = {link->info, number(sizeof link->info), link->errors, number(sizeof link->errors), number(1)}};
}

static void expect_a_kernel_in(const void *image)
{
    CUmodule loaded;
    CUfunction nothing;
    if (OK(cuModuleLoadData(&loaded, image)) && OK(cuModuleGetFunction(&nothing, loaded, "nothing")))
        OK(launch(nothing, 1, 1, NULL, NULL));
    OK(cuCtxSynchronize());
}

CONTRACT(a_link_gives_an_image_and_logs_until_it_ends)
{
    static logged_link link;
    ask_for_logs(&link);
    MUST(cuLinkCreate(LOG_OPTIONS, link.keys, link.values, &link.state));
    CUjit_option registers = CU_JIT_MAX_REGISTERS;
    void *limit = number(32), *image;
    size_t size = 0;
    OK(cuLinkAddData(link.state, CU_JIT_INPUT_PTX, good_ptx, sizeof good_ptx, "good", 1, &registers, &limit));
    MUST(cuLinkComplete(link.state, &image, &size));
    WITHIN(size, 64, 1 << 20);
    WITHIN(strlen(link.info), 1, sizeof link.info - 1);
    WITHIN((unsigned)(uintptr_t)link.values[INFO_USED], strlen(link.info), strlen(link.info) + 1);
    SAME_TEXT(link.errors, "");
    expect_a_kernel_in(image);
    OK(cuLinkDestroy(link.state));
}

CONTRACT(a_large_input_gives_a_whole_image)
{
    enum { SIZE = 3 << 19 };
    static char text[SIZE + sizeof good_ptx];
    memset(text, ' ', SIZE);
    memcpy(text + SIZE, good_ptx, sizeof good_ptx);
    CUlinkState link;
    void *image;
    MUST(cuLinkCreate(0, NULL, NULL, &link));
    OK(cuLinkAddData(link, CU_JIT_INPUT_PTX, text, sizeof text, "large", 0, NULL, NULL));
    if (OK(cuLinkComplete(link, &image, NULL)))
        expect_a_kernel_in(image);
    OK(cuLinkDestroy(link));
}

CONTRACT(a_bad_input_is_explained_in_the_links_log)
{
    static logged_link link;
    static char bad[] = "this is not PTX\n";
    ask_for_logs(&link);
    MUST(cuLinkCreate(LOG_OPTIONS, link.keys, link.values, &link.state));
    HOLDS(cuLinkAddData(link.state, CU_JIT_INPUT_PTX, bad, sizeof bad, "bad", 0, NULL, NULL) != CUDA_SUCCESS);
    note("the log is \"%s\"", link.errors);
    HOLDS(strlen(link.errors) > 0);
    WITHIN((unsigned)(uintptr_t)link.values[ERRORS_USED], strlen(link.errors), strlen(link.errors) + 1);
    OK(cuLinkDestroy(link.state));
}

CONTRACT(a_linked_file_is_the_programs_own)
{
    FILE *file = tmpfile(); /* no other process has it under this name */
    char path[64];
    snprintf(path, sizeof path, "/proc/self/fd/%d", fileno(file));
    fputs(good_ptx, file);
    fflush(file);
    CUlinkState link;
    void *image;
    MUST(cuLinkCreate(0, NULL, NULL, &link));
    OK(cuLinkAddFile(link, CU_JIT_INPUT_PTX, path, 0, NULL, NULL));
    if (OK(cuLinkComplete(link, &image, NULL)))
        expect_a_kernel_in(image);
    RETURNS(cuLinkAddFile(link, CU_JIT_INPUT_PTX, "/no/such/file.ptx", 0, NULL, NULL), CUDA_ERROR_INVALID_VALUE);
    OK(cuLinkDestroy(link));
    fclose(file);
}

CONTRACT_OF_OUTBOARD(the_linker_refuses_what_would_read_the_servers_memory)
{
    CUlinkState link;
    MUST(cuLinkCreate(0, NULL, NULL, &link));
    uint64_t cut_short[] = {0x00100001ba55ed50, 1 << 30}, wrapper[] = {0x1466243b1, 0x1000, 0};
    RETURNS(cuLinkAddData(link, CU_JIT_INPUT_FATBINARY, cut_short, sizeof cut_short, NULL, 0, NULL, NULL),
            CUDA_ERROR_INVALID_IMAGE);
    RETURNS(cuLinkAddData(link, CU_JIT_INPUT_FATBINARY, wrapper, sizeof wrapper, NULL, 0, NULL, NULL),
            CUDA_ERROR_INVALID_IMAGE);
    OK(cuLinkDestroy(link));
    RETURNS(cuLinkDestroy(link), CUDA_ERROR_INVALID_HANDLE);

    CUjit_option keys[] = {CU_JIT_GLOBAL_SYMBOL_NAMES, CU_JIT_GLOBAL_SYMBOL_COUNT};
    RETURNS(cuLinkCreate(2, keys, (void *[]){NULL, number(3)}, &link), CUDA_ERROR_INVALID_VALUE);
}

/* Prints what the driver makes of options that list symbols; the test driver logs them. */
SUBJECT(describe_listed_symbols)
{
    static logged_link link;
    ask_for_logs(&link);
    const char *names[] = {"first", "a_second_symbol"};
    void *addresses[] = {number(0x1000), number(0x7000)};
    memcpy(link.keys + LOG_OPTIONS,
           (CUjit_option[]){CU_JIT_GLOBAL_SYMBOL_ADDRESSES, CU_JIT_GLOBAL_SYMBOL_COUNT, CU_JIT_GLOBAL_SYMBOL_NAMES},
           3 * sizeof *link.keys);
    memcpy(link.values + LOG_OPTIONS, (void *[]){addresses, number(2), names}, 3 * sizeof *link.values);
    printf("link: %d\n", cuLinkCreate(OB_COUNT(link.keys), link.keys, link.values, &link.state));
    printf("%s", link.info);
    CUmodule loaded;
    printf("load: %d\n", cuModuleLoadDataEx(&loaded, good_ptx, 3, link.keys + LOG_OPTIONS, link.values + LOG_OPTIONS));
}

CONTRACT(the_profiler_starts_and_stops_with_none_attached)
{
    const char *names[] = {"cuProfilerStart", "cuProfilerStop"};
    for (size_t i = 0; i < OB_COUNT(names); i++) {
        CUresult (*function)(void) = dlsym(RTLD_DEFAULT, names[i]);
        note("%s", names[i]);
        HOLDS(function != NULL);
        if (function != NULL)
            OK(function());
    }
}
