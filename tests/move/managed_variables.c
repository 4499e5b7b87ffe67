/* A program with __managed__ variables in modules and in a library, among other managed memory. */
#include "traveller.h"

enum { WORDS = 100, BYTES = WORDS * 4, LARGE = 3 << 20 };

static CUdeviceptr variables[8];
static size_t variable_count;

static const char *declare(size_t second)
{
    static char text[320];
    snprintf(text, sizeof text,
             ".version 6.0\n.target sm_50\n.address_size 64\n"
             ".visible .global .attribute(.managed) .align 4 .b8 first[%d];\n.visible .global .align 4 .b8 plain[4];\n"
             ".visible .global .attribute(.managed) .align 4 .b8 second[%zu];\n",
             BYTES, second);
    return text;
}

static void load_module(size_t second)
{
    CUmodule loaded;
    MUST(cuModuleLoadData(&loaded, declare(second)));
    MUST(cuModuleGetGlobal(&variables[variable_count++], NULL, loaded, "first"));
    MUST(cuModuleGetGlobal(&variables[variable_count++], NULL, loaded, "second"));
}

SUBJECT(has_managed_variables)
{
    CUlibrary library;
    load_module(BYTES);
    MUST(cuMemAllocManaged(&variables[variable_count++], 1 << 20, CU_MEM_ATTACH_GLOBAL));
    MUST(cuLibraryLoadData(&library, declare(BYTES), NULL, NULL, 0, NULL, NULL, 0));
    MUST(cuLibraryGetManaged(&variables[variable_count++], NULL, library, "second"));
    load_module(LARGE);
    for (size_t i = 0; i < variable_count; i++)
        MUST(launch_fill(NULL, variables[i], WORDS, (uint32_t)i));
    for (uint32_t round = 0; !any_failure() && await_the_test(); round++) {
        MUST(cuCtxSynchronize());
        for (size_t i = 0; i < variable_count; i++) {
            uint32_t *words = (uint32_t *)variables[i];
            note("variable %zu in round %u", i, round);
            PATTERN(words, WORDS, (uint32_t)i, round * 3);
            for (size_t j = 0; j < WORDS; j++)
                words[j]++;
        }
        for (size_t i = 0; i < variable_count; i++)
            MUST(launch_add(NULL, variables[i], variables[i], WORDS, 2));
    }
    OK(cuCtxSynchronize());
}
