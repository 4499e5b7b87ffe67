/* What the driver takes by itself: for contexts, their stacks and heaps, and modules. */
#include <stdlib.h>

#include "server/quota/books.h"

/* What an empty context takes beside its stacks. With 132 multiprocessors the whole comes to 504 MiB, and NVML says
 * 518. */
#define BASE_A_MULTIPROCESSOR (7 * OB_MIB / 4)

typedef struct limits {
    size_t stack, heap, printing;
} limits;

static const limits usual_limits = {1024, 8 * OB_MIB, OB_MIB};

ob_place *ob_places;

/* Every thread that the GPU can hold at once gets a whole stack. */
static uint64_t estimate(CUdevice device, limits set)
{
    int multiprocessors = 0, threads = 0;
    ob_unmetered.cuDeviceGetAttribute(&multiprocessors, CU_DEVICE_ATTRIBUTE_MULTIPROCESSOR_COUNT, device);
    ob_unmetered.cuDeviceGetAttribute(&threads, CU_DEVICE_ATTRIBUTE_MAX_THREADS_PER_MULTIPROCESSOR, device);
    uint64_t huge = UINT64_C(1) << 50; /* keeps the sum from wrapping round */
    return (uint64_t)multiprocessors * (BASE_A_MULTIPROCESSOR + (uint64_t)threads * ob_min(set.stack, UINT32_MAX)) +
           ob_min(set.heap, huge) + ob_min(set.printing, huge);
}

static limits read_limits(void)
{
    limits set = usual_limits;
    ob_unmetered.cuCtxGetLimit(&set.stack, CU_LIMIT_STACK_SIZE);
    ob_unmetered.cuCtxGetLimit(&set.heap, CU_LIMIT_MALLOC_HEAP_SIZE);
    ob_unmetered.cuCtxGetLimit(&set.printing, CU_LIMIT_PRINTF_FIFO_SIZE);
    return set;
}

/* The place of `context`, or else the primary one of `device`. */
static ob_place *find(CUcontext context, CUdevice device)
{
    ob_place *primary = NULL;
    for (ob_place *each = ob_places; each != NULL; each = each->next) {
        if (each->context == context)
            return each;
        primary = each->is_primary && each->device == device ? each : primary;
    }
    return primary;
}

static ob_place *add(CUcontext context, CUdevice device, bool is_primary)
{
    ob_place *added = malloc(sizeof *added);
    if (added == NULL)
        return NULL;
    *added = (ob_place){ob_places, context, device, is_primary, estimate(device, usual_limits)};
    ob_places = added;
    return added;
}

ob_place *ob_place_current(void)
{
    CUcontext context = NULL;
    CUdevice device;
    if (ob_unmetered.cuCtxGetCurrent(&context) != CUDA_SUCCESS || context == NULL ||
        ob_unmetered.cuCtxGetDevice(&device) != CUDA_SUCCESS || !ob_books_has_device(device))
        return NULL;
    ob_place *found = find(context, device);
    unsigned flags;
    int is_active = 0;
    /* A primary context may be alive without our having seen it retained: for a green one, or after a reset. */
    if (found == NULL && ob_unmetered.cuDevicePrimaryCtxGetState(device, &flags, &is_active) == CUDA_SUCCESS &&
        is_active && ob_unmetered.cuDevicePrimaryCtxRetain(&context, device) == CUDA_SUCCESS) {
        found = add(context, device, true);
        ob_unmetered.cuDevicePrimaryCtxRelease_v2(device);
    }
    return found;
}

void ob_place_estimate_current(void)
{
    CUcontext context = NULL;
    ob_unmetered.cuCtxGetCurrent(&context);
    ob_place *place = find(context, -1);
    if (place != NULL)
        place->estimate = estimate(place->device, read_limits());
}

size_t ob_quota_list_contexts(CUcontext *contexts, size_t capacity)
{
    OB_BOOKS_LOCKED();
    size_t count = 0;
    for (const ob_place *each = ob_places; each != NULL; each = each->next, count++) {
        if (count < capacity)
            contexts[count] = each->context;
    }
    return count;
}

/* ---- Making and ending contexts. These take the lock. ---- */

typedef struct opening {
    CUdevice device;
    bool is_primary, is_new, is_refused;
    uint64_t advance;
} opening;

static opening begin(CUdevice device, bool is_primary)
{
    OB_BOOKS_LOCKED();
    opening begun = {.device = device, .is_primary = is_primary};
    begun.is_new = ob_books_has_device(device) && ob_unmetered.cuDeviceGet(&(CUdevice){0}, device) == CUDA_SUCCESS &&
                   !(is_primary && find(NULL, device) != NULL);
    begun.advance = begun.is_new ? estimate(device, usual_limits) : 0;
    begun.is_refused = begun.is_new && !ob_books_take(device, begun.advance);
    return begun;
}

static CUresult finish(opening begun, CUresult result, const CUcontext *context)
{
    if (!begun.is_new)
        return result;
    OB_BOOKS_LOCKED();
    if (result == CUDA_SUCCESS && find(*context, -1) == NULL)
        add(*context, begun.device, begun.is_primary);
    ob_books_survey(true);
    ob_books_subtract(begun.device, begun.advance);
    return result;
}

static CUresult retain_primary(CUcontext *context, CUdevice device)
{
    opening begun = begin(device, true);
    return begun.is_refused ? CUDA_ERROR_OUT_OF_MEMORY
                            : finish(begun, ob_unmetered.cuDevicePrimaryCtxRetain(context, device), context);
}

static CUresult create(CUcontext *context, unsigned flags, CUdevice device)
{
    opening begun = begin(device, false);
    return begun.is_refused ? CUDA_ERROR_OUT_OF_MEMORY
                            : finish(begun, ob_unmetered.cuCtxCreate_v2(context, flags, device), context);
}

static CUresult create_with_affinity(CUcontext *context, CUexecAffinityParam *affinities, int count, unsigned flags,
                                     CUdevice device)
{
    opening begun = begin(device, false);
    return begun.is_refused
               ? CUDA_ERROR_OUT_OF_MEMORY
               : finish(begun, ob_unmetered.cuCtxCreate_v3(context, affinities, count, flags, device), context);
}

static void forget(CUcontext context, CUdevice device)
{
    OB_BOOKS_LOCKED();
    ob_place *gone = find(context, device), **link = &ob_places;
    if (gone == NULL)
        return;
    while (*link != gone)
        link = &(*link)->next;
    *link = gone->next;
    ob_blocks_drop_all(gone);
    free(gone);
    ob_books_survey(true);
}

static CUresult release_primary(CUdevice device)
{
    CUresult result = ob_unmetered.cuDevicePrimaryCtxRelease_v2(device);
    unsigned flags;
    int is_active = 1;
    if (ob_unmetered.cuDevicePrimaryCtxGetState(device, &flags, &is_active) == CUDA_SUCCESS && !is_active)
        forget(NULL, device);
    return result;
}

static CUresult reset_primary(CUdevice device)
{
    CUresult result = ob_unmetered.cuDevicePrimaryCtxReset_v2(device);
    if (result == CUDA_SUCCESS)
        forget(NULL, device);
    return result;
}

static CUresult destroy(CUcontext context)
{
    CUresult result = ob_unmetered.cuCtxDestroy_v2(context);
    if (result == CUDA_SUCCESS)
        forget(context, -1);
    return result;
}

/* ---- What grows a context. These take the lock. ---- */

static CUresult set_limit(CUlimit limit, size_t value)
{
    CUdevice device = 0;
    uint64_t advance = 0;
    if (limit != CU_LIMIT_STACK_SIZE && limit != CU_LIMIT_MALLOC_HEAP_SIZE && limit != CU_LIMIT_PRINTF_FIFO_SIZE)
        return ob_unmetered.cuCtxSetLimit(limit, value);
    {
        OB_BOOKS_LOCKED();
        const ob_place *place = ob_place_current();
        limits set = read_limits();
        *(limit == CU_LIMIT_STACK_SIZE         ? &set.stack
          : limit == CU_LIMIT_MALLOC_HEAP_SIZE ? &set.heap
                                               : &set.printing) = value;
        if (place != NULL) {
            device = place->device;
            advance = ob_max(estimate(device, set), place->estimate) - place->estimate;
        }
        if (!ob_books_take(device, advance))
            return CUDA_ERROR_OUT_OF_MEMORY;
    }
    CUresult result = ob_unmetered.cuCtxSetLimit(limit, value);
    OB_BOOKS_LOCKED();
    ob_books_survey(true);
    ob_books_subtract(device, advance);
    return result;
}

/* Nothing tells what a module will take, so it is loaded and then measured. */
static bool has_gone_over(uint64_t held_before)
{
    OB_BOOKS_LOCKED();
    ob_books_survey(true);
    return ob_own_account->memory > held_before && !ob_books_has_room(0);
}

static CUresult load_module(CUmodule *module, const void *image, unsigned count, CUjit_option *options, void **values)
{
    uint64_t held = ob_own_account->memory;
    CUresult result = ob_unmetered.cuModuleLoadDataEx(module, image, count, options, values);
    if (result != CUDA_SUCCESS || ob_accounting_limit() == 0 || !has_gone_over(held))
        return result;
    ob_unmetered.cuModuleUnload(*module);
    ob_quota_survey(false);
    return CUDA_ERROR_OUT_OF_MEMORY;
}

static CUresult load_library(CUlibrary *library, const void *code, CUjit_option *jit_options, void **jit_values,
                             unsigned jit_count, CUlibraryOption *options, void **values, unsigned count)
{
    uint64_t held = ob_own_account->memory;
    CUresult result =
        ob_unmetered.cuLibraryLoadData(library, code, jit_options, jit_values, jit_count, options, values, count);
    if (result != CUDA_SUCCESS || ob_accounting_limit() == 0 || !has_gone_over(held))
        return result;
    ob_unmetered.cuLibraryUnload(*library);
    ob_quota_survey(false);
    return CUDA_ERROR_OUT_OF_MEMORY;
}

void ob_quota_install_contexts(void)
{
    ob_driver.cuDevicePrimaryCtxRetain = retain_primary;
    ob_driver.cuDevicePrimaryCtxRelease_v2 = release_primary;
    ob_driver.cuDevicePrimaryCtxReset_v2 = reset_primary;
    ob_driver.cuCtxCreate_v2 = create;
    ob_driver.cuCtxCreate_v3 = create_with_affinity;
    ob_driver.cuCtxDestroy_v2 = destroy;
    ob_driver.cuCtxSetLimit = set_limit;
    ob_driver.cuModuleLoadDataEx = load_module;
    ob_driver.cuLibraryLoadData = load_library;
}
