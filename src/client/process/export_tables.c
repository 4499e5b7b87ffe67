/* The undocumented tables of functions that NVIDIA's libraries fetch with cuGetExportTable. Their functions take
 * pointers into the calling process, so the client answers them. docs/internals/architecture.md has the list. */
#include <stdio.h>
#include <stdlib.h>

#include "base/log.h"
#include "client/cupti/cupti.h"
#include "client/kernel/compile_cache.h"
#include "client/model/context_storage.h"
#include "client/model/device.h"
#include "client/model/visit.h"
#include "client/preload/table.h"
#include "client/session/entry.h"
#include "cudart/handshake.h"
#include "generated/client_calls.h"

enum { MAX_SLOTS = 100 };

typedef enum table_name {
    RUNTIME,
    TOOL_HOOKS,
    TOOL_THREAD_STATE,
    CONTEXT_STORAGE,
    CONTEXT_CHECKS,
    HANDSHAKE,
    CONTEXT_IDS,
    TOPOLOGY,
    MODULES,
    COMPILE_CACHE,
    TABLE_COUNT
} table_name;

static const struct table {
    const char *id;
    unsigned slots;
} tables[TABLE_COUNT] = {
    [RUNTIME] = {"6bd5fb6c5bf4e74a8987d93912fd9df9", 13},
    [TOOL_HOOKS] = {"a094798c2e742e7493f20800200c0a66", 7},
    [TOOL_THREAD_STATE] = {"42d85a8123f6cb478298f6e78a3aecdc", 4},
    [CONTEXT_STORAGE] = {"c693336e1121df11a8c368f355d89593", 4},
    [CONTEXT_CHECKS] = {"263e88607cd2614392f6bbd5006dfa7e", 15},
    [HANDSHAKE] = {"d4082055bde6704b8d34ba123c66e1f2", 3},
    [CONTEXT_IDS] = {"21318c60971432488ca641ff7324c8f2", 93},
    [TOPOLOGY] = {"1734dc26800d47458726c0f1e7dd8bca", 17},
    [MODULES] = {"6e163fbeb958444d835ce182aff1991e", 8},
    [COMPILE_CACHE] = {"da9151d33ae6cc41a5c04f26d533e328", 7},
};

static void *slots[TABLE_COUNT][MAX_SLOTS];

static CUresult refuse_slot(table_name table, int slot)
{
    char what[80];
    snprintf(what, sizeof what, "function %d of the undocumented driver table %.8s", slot, tables[table].id);
    return ob_unsupported(what);
}

/* A function for every slot of every table, which knows which one it is. */
#define TEN(X, table, tens)                                                                                            \
    X(table, tens, 0)                                                                                                  \
    X(table, tens, 1)                                                                                                  \
    X(table, tens, 2)                                                                                                  \
    X(table, tens, 3)                                                                                                  \
    X(table, tens, 4) X(table, tens, 5) X(table, tens, 6) X(table, tens, 7) X(table, tens, 8) X(table, tens, 9)
#define HUNDRED(X, table)                                                                                              \
    TEN(X, table, 0)                                                                                                   \
    TEN(X, table, 1)                                                                                                   \
    TEN(X, table, 2)                                                                                                   \
    TEN(X, table, 3)                                                                                                   \
    TEN(X, table, 4) TEN(X, table, 5) TEN(X, table, 6) TEN(X, table, 7) TEN(X, table, 8) TEN(X, table, 9)
#define ALL_SLOTS(X)                                                                                                   \
    HUNDRED(X, RUNTIME)                                                                                                \
    HUNDRED(X, TOOL_HOOKS)                                                                                             \
    HUNDRED(X, TOOL_THREAD_STATE)                                                                                      \
    HUNDRED(X, CONTEXT_STORAGE)                                                                                        \
    HUNDRED(X, CONTEXT_CHECKS)                                                                                         \
    HUNDRED(X, HANDSHAKE) HUNDRED(X, CONTEXT_IDS) HUNDRED(X, TOPOLOGY) HUNDRED(X, MODULES) HUNDRED(X, COMPILE_CACHE)
#define DEFINE_REFUSAL(table, tens, ones)                                                                              \
    static CUresult refuse_##table##tens##ones(void)                                                                   \
    {                                                                                                                  \
        return refuse_slot(table, (tens)*10 + (ones));                                                                 \
    }
#define LIST_REFUSAL(table, tens, ones) [table][(tens)*10 + (ones)] = refuse_##table##tens##ones,
ALL_SLOTS(DEFINE_REFUSAL)
static CUresult (*const refusals[TABLE_COUNT][MAX_SLOTS])(void) = {ALL_SLOTS(LIST_REFUSAL)};

static CUresult load_module(CUmodule *module, const void *wrapper)
{
    return cuModuleLoadData(module, wrapper);
}

static CUresult load_module_with_options(CUmodule *module, const void *wrapper, CUjit_option *keys, void **values,
                                         unsigned count)
{
    return cuModuleLoadDataEx(module, wrapper, count, keys, values);
}

static CUresult load_fat_binary(const void *image, CUmodule *module, CUjit_option *keys, void **values, unsigned count)
{
    return cuModuleLoadDataEx(module, image, count, keys, values);
}

/* Gives the handle without retaining it, and so without starting the context. */
static CUresult get_primary_context(CUcontext *handle, CUdevice device)
{
    if (ob_entry_status != CUDA_SUCCESS)
        return ob_entry_refusal();
    if (!ob_device_exists(device))
        return CUDA_ERROR_INVALID_DEVICE;
    *handle = ob_pointer_to(ob_devices[device].primary->node.id);
    return CUDA_SUCCESS;
}

/* For requests to prepare this process's driver, such as to load its compilers. The server's does that when it must. */
static CUresult nothing_to_prepare(void)
{
    return CUDA_SUCCESS;
}

/* The runtime looks in these two arrays for flags that a profiler has set. None is attached. */
static void get_runtime_hook_flags(void **flags, size_t *count)
{
    static uint32_t none[1024];
    *flags = none;
    *count = OB_COUNT(none);
}

static void get_other_hook_flags(void **flags, size_t *count)
{
    static uint32_t none[14];
    *flags = none;
    *count = OB_COUNT(none);
}

/* Both ask about modes that a context made through us is never in. */
static CUresult check_context(CUcontext context, uint32_t *mode, const void **details)
{
    (void)context;
    (void)details;
    *mode = 0;
    return CUDA_SUCCESS;
}

static uint32_t check_process(void)
{
    return 0;
}

static CUresult handshake(uint32_t version, uint64_t unix_seconds, uint64_t answer[2])
{
    const void *addresses[] = {slots[RUNTIME], slots[HANDSHAKE], (void *)handshake};
    return ob_runtime_handshake(version, unix_seconds, addresses, answer);
}

static CUresult get_context_id(CUcontext context, unsigned long long *id)
{
    if (context == NULL && (ob_this_thread == NULL || ob_this_thread->current == NULL)) {
        *id = 0;
        return CUDA_SUCCESS;
    }
    return cuCtxGetId(context, id);
}

/* cuBLAS keeps a workspace for each stream, by id. It asks for the driver's own object for a stream, and then for that
 * object's id; a handle that means the same on every call serves as the object. */
static CUresult get_stream_object(CUcontext context, CUstream stream, CUstream *object, int per_thread)
{
    (void)context;
    *object = stream != NULL ? stream : per_thread ? CU_STREAM_PER_THREAD : CU_STREAM_LEGACY;
    return CUDA_SUCCESS;
}

static CUresult get_stream_id(CUcontext context, CUstream object, unsigned long long *id)
{
    (void)context;
    return cuStreamGetId(object, id);
}

/* Which cluster of the chip each pair of multiprocessors is in. cuBLAS plans its kernels by it, so it is the real one.
 */
static CUresult get_topology(uint8_t **bytes, void **token)
{
    ob_thread *thread = ob_enter(OB_OP_cuGetExportTable);
    if (thread == NULL)
        return ob_entry_refusal();
    size_t size;
    uint8_t *found = calloc(OB_MAX_TOPOLOGY, 1);
    ob_visit before = ob_visit_begin(thread, thread->current != NULL ? thread->current->session : ob_devices->session);
    ob_lock();
    CUresult result = found != NULL ? ob_recall_obTopology(thread, 0, found, &size) : CUDA_ERROR_OUT_OF_MEMORY;
    ob_unlock();
    if (result == CUDA_SUCCESS)
        *token = *bytes = found;
    else
        free(found);
    return ob_leave(thread, ob_visit_end(thread, before, result));
}

static CUresult free_topology(uint8_t *bytes)
{
    free(bytes);
    return CUDA_SUCCESS;
}

/* cuFFT finds the kernel in a module that it has just compiled this way. Returns how many were visited. */
static unsigned visit_functions(CUcontext context, CUmodule module, void (*visit)(void *, CUfunction, CUmodule),
                                void *data)
{
    (void)context;
    unsigned count;
    if (cuModuleGetFunctionCount(&count, module) != CUDA_SUCCESS || count == 0)
        return 0;
    CUfunction *functions = calloc(count, sizeof(CUfunction));
    if (functions == NULL || cuModuleEnumerateFunctions(functions, count, module) != CUDA_SUCCESS)
        count = 0;
    for (unsigned i = 0; i < count; i++)
        visit(data, functions[i], module);
    free(functions);
    return count;
}

static void fill_tables(void)
{
    for (table_name table = 0; table < TABLE_COUNT; table++) {
        slots[table][0] = ob_pointer_to(tables[table].slots * sizeof(void *));
        for (unsigned slot = 1; slot < MAX_SLOTS; slot++)
            slots[table][slot] = (void *)refusals[table][slot];
    }
    slots[RUNTIME][1] = (void *)load_module;
    slots[RUNTIME][2] = (void *)get_primary_context;
    slots[RUNTIME][6] = (void *)load_module_with_options;
    slots[RUNTIME][7] = (void *)nothing_to_prepare;
    slots[RUNTIME][8] = (void *)load_fat_binary;
    slots[RUNTIME][12] = (void *)nothing_to_prepare;
    slots[TOOL_HOOKS][2] = (void *)get_runtime_hook_flags;
    slots[TOOL_HOOKS][6] = (void *)get_other_hook_flags;
    slots[TOOL_THREAD_STATE][2] = (void *)cuCtxGetCurrent;
    slots[CONTEXT_STORAGE][0] = (void *)ob_context_storage_put; /* this table does not start with its size */
    slots[CONTEXT_STORAGE][1] = (void *)ob_context_storage_delete;
    slots[CONTEXT_STORAGE][2] = (void *)ob_context_storage_get;
    slots[CONTEXT_CHECKS][2] = (void *)check_context;
    slots[CONTEXT_CHECKS][3] = (void *)check_process;
    slots[HANDSHAKE][1] = (void *)handshake;
    slots[MODULES][7] = (void *)visit_functions;
    slots[TOPOLOGY][4] = (void *)get_topology;
    slots[TOPOLOGY][13] = (void *)free_topology;
    slots[CONTEXT_IDS][4] = (void *)get_context_id;
    slots[CONTEXT_IDS][39] = (void *)get_stream_id;
    slots[CONTEXT_IDS][51] = (void *)get_stream_object;
    slots[COMPILE_CACHE][1] = (void *)ob_compile_cache_make_key;
    slots[COMPILE_CACHE][2] = (void *)ob_compile_cache_free_key;
    slots[COMPILE_CACHE][3] = (void *)ob_compile_cache_get;
    slots[COMPILE_CACHE][4] = (void *)ob_compile_cache_put;
    slots[COMPILE_CACHE][6] = (void *)ob_compile_cache_free_output;
}

CUresult ob_cuGetExportTable(ob_thread *thread, const void **ppExportTable, const CUuuid *pExportTableId)
{
    static pthread_once_t filled = PTHREAD_ONCE_INIT;
    (void)thread;
    if (ppExportTable == NULL || pExportTableId == NULL)
        return CUDA_ERROR_INVALID_VALUE;
    pthread_once(&filled, fill_tables);
    char id[2 * sizeof *pExportTableId + 1];
    for (size_t i = 0; i < sizeof *pExportTableId; i++)
        snprintf(id + 2 * i, 3, "%02x", (uint8_t)pExportTableId->bytes[i]);
    *ppExportTable = NULL;
    for (table_name table = 0; table < TABLE_COUNT; table++)
        if (strcmp(id, tables[table].id) == 0)
            *ppExportTable = slots[table];
    static const ob_cupti_table cupti = {sizeof cupti, ob_cupti_find, (int (*)(const char *))ob_cupti_refuse};
    if (memcmp(pExportTableId, OB_CUPTI_TABLE_ID, sizeof *pExportTableId) == 0)
        *ppExportTable = &cupti;
    if (strcmp(id, "2c8e0ad80710ab4e90dd54719fe5f74b") == 0) /* the first of NVIDIA's CUPTI, which then gives up */
        ob_unsupported(
            "NVIDIA's own CUPTI (for Outboard's, start with `outboard run` or the variables of `outboard env`)");
    if (*ppExportTable == NULL && ob_debug > 0)
        ob_log("no export table %s", id);
    /* As a driver without that table would answer: libraries ask for several that they can do without. */
    return *ppExportTable != NULL ? CUDA_SUCCESS : CUDA_ERROR_INVALID_VALUE;
}
