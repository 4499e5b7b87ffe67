#include "cudart/cufile.h"

#include <execinfo.h>
#include <link.h>
#include <stdatomic.h>
#include <string.h>

#include "base/log.h"

enum { FRAMES = 5 }; /* through cuInit's caller */

typedef struct span {
    uintptr_t start, end;
} span;

static int find_code(struct dl_phdr_info *library, size_t size, void *code)
{
    (void)size;
    if (strstr(library->dlpi_name, "/libcufile.so") == NULL)
        return 0;
    for (const ElfW(Phdr) *each = library->dlpi_phdr; each < library->dlpi_phdr + library->dlpi_phnum; each++) {
        uintptr_t start = library->dlpi_addr + each->p_vaddr;
        if (each->p_type == PT_LOAD && (each->p_flags & PF_X))
            *(span *)code = (span){start, start + each->p_memsz};
    }
    return 1;
}

void ob_cufile_explain_if_caller(void)
{
    static atomic_flag said = ATOMIC_FLAG_INIT;
    span code = {0};
    void *frames[FRAMES];
    for (int count = dl_iterate_phdr(find_code, &code) ? backtrace(frames, FRAMES) : 0; count-- > 0;) {
        if ((uintptr_t)frames[count] >= code.start && (uintptr_t)frames[count] < code.end &&
            !atomic_flag_test_and_set(&said))
            ob_log("cuFile's GPUDirect Storage is not supported on a remote GPU; cuFile can use only its compatibility "
                   "mode, which copies through this process");
    }
}
