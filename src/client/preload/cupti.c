/* Exports every function of CUPTI, and passes each call to src/client/cupti in the shim.
 *
 * PyTorch finds NVIDIA's library by a path that beats LD_LIBRARY_PATH, so this one is preloaded. That puts it in every
 * process of a job: it needs only the C library, and does nothing until it is called. Its symbols have no version, so
 * they serve CUDA 12 and 13 alike, and NVIDIA's library is still there for any that a later version adds. */
#include <dlfcn.h>
#include <stdatomic.h>
#include <stdint.h>
#include <stdio.h>

#include "base/compiler.h"
#include "client/preload/table.h"
#include "generated/cupti_names.h"

enum { CUPTI_ERROR_NOT_INITIALIZED = 15 };

/* No supported function has more parameters than these, and all are integers or pointers, which travel in registers. */
#define PARAMETERS uintptr_t a, uintptr_t b, uintptr_t c, uintptr_t d
typedef int function(PARAMETERS);

static const ob_cupti_table *find_table(void)
{
    static _Atomic(const ob_cupti_table *) table;
    static atomic_flag has_complained;
    if (table != NULL)
        return table;
    void *shim = dlopen("libcuda.so.1", RTLD_NOW | RTLD_LOCAL);
    int (*get_table)(const ob_cupti_table **, const char *) = shim != NULL ? dlsym(shim, "cuGetExportTable") : NULL;
    const ob_cupti_table *found = NULL;
    if (get_table != NULL && get_table(&found, OB_CUPTI_TABLE_ID) == 0)
        table = found;
    else if (!atomic_flag_test_and_set(&has_complained))
        fputs("outboard: this process has Outboard's CUPTI but not its CUDA driver; set or unset LD_PRELOAD and "
              "LD_LIBRARY_PATH together\n",
              stderr);
    return table;
}

static int forward(const char *name, _Atomic(function *) *target, PARAMETERS)
{
    function *found = *target;
    if (found == NULL) {
        const ob_cupti_table *table = find_table();
        if (table == NULL)
            return CUPTI_ERROR_NOT_INITIALIZED;
        if ((found = table->find(name)) == NULL)
            return table->refuse(name);
        *target = found;
    }
    return found(a, b, c, d);
}

#define EXPORT(name)                                                                                                   \
    OB_EXPORT int name(PARAMETERS)                                                                                     \
    {                                                                                                                  \
        static _Atomic(function *) target;                                                                             \
        return forward(#name, &target, a, b, c, d);                                                                    \
    }
OB_CUPTI_NAMES(EXPORT)

/* A program built with AddressSanitizer would refuse to start behind a preloaded library, in case that replaced malloc.
 */
OB_EXPORT const char *__asan_default_options(void) // NOLINT(bugprone-reserved-identifier,cert-dcl*)
{
    return "verify_asan_link_order=0";
}
