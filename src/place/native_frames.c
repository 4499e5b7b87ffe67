#include "place/native_frames.h"

#include <execinfo.h>
#include <limits.h>
#include <link.h>
#include <stdlib.h>

#include "place/frames.h"

/* The CUDA runtime, which may be linked into any file, takes up to five of the few. */
enum { DEEPEST = 96, FEW = 8 };

static char executable[PATH_MAX];

typedef struct location {
    uintptr_t address, offset;
    const char *file; /* null if the address is in none, and empty for the executable */
} location;

static int check_object(struct dl_phdr_info *object, size_t size, void *argument)
{
    (void)size;
    location *sought = argument;
    uintptr_t offset = sought->address - object->dlpi_addr;
    for (const ElfW(Phdr) *each = object->dlpi_phdr; each < object->dlpi_phdr + object->dlpi_phnum; each++) {
        if (each->p_type == PT_LOAD && offset - each->p_vaddr < each->p_memsz) {
            *sought = (location){sought->address, offset, object->dlpi_name};
            return 1;
        }
    }
    return 0;
}

/* Not `dladdr`: its lock is held while another thread's `dlopen` runs constructors, and those may wait for the CUDA
 * runtime that has called us. */
static location locate(uintptr_t address)
{
    location sought = {.address = address};
    dl_iterate_phdr(check_object, &sought);
    return sought;
}

void ob_native_frames_start(void)
{
    if (realpath("/proc/self/exe", executable) == NULL)
        executable[0] = '\0';
    backtrace(&(void *){NULL}, 1); /* the first call loads the unwinder */
}

void ob_native_frames_find_here(ob_job_place *place)
{
    void *returns[DEEPEST];
    int depth = backtrace(returns, DEEPEST), innermost = 0, in_executable = 0;
    const char *self = locate((uintptr_t)executable).file, *previous = NULL;
    bool has_met_self = false; /* a sanitizer's `backtrace` adds a frame */
    place->kind = OB_PLACE_NATIVE;
    for (int i = 0; i < depth && in_executable < FEW; i++) {
        location call = locate((uintptr_t)returns[i] - 1);
        has_met_self |= call.file == self;
        if (!has_met_self || call.file == NULL || call.file == self)
            continue;
        bool is_executable = call.file[0] == '\0';
        in_executable += is_executable;
        if (innermost++ >= FEW && !is_executable)
            continue;
        const char *file = is_executable ? executable : call.file;
        ob_frames_append(place, file != previous ? file : "", call.offset, is_executable ? OB_PLACE_OWN : "");
        previous = file;
    }
}

void ob_native_frames_find_code(ob_job_place *place, const void *code)
{
    location found = locate((uintptr_t)code);
    place->kind = OB_PLACE_NATIVE;
    if (found.file != NULL)
        ob_frames_append(place, found.file[0] != '\0' ? found.file : executable, found.offset, "");
}
