/* The undocumented tables (see client/process/export_tables.c). Each slot of ours passes its call on to the same slot
 * of one shim: that of the current context, unless `exceptions` says otherwise. No slot takes more than six words. */
#include <pthread.h>
#include <stdio.h>
#include <string.h>

#include "cudart/handshake.h"
#include "router/route.h"

enum { MAX_TABLES = 32, MAX_SLOTS = 100, CURRENT = -1 };

#define RUNTIME "6bd5fb6c"
#define HANDSHAKE "d4082055"
#define CONTEXT_STORAGE "c693336e"
#define CONTEXT_IDS "21318c60"

typedef uintptr_t word;
typedef word slot_function(word, word, word, word, word, word);

typedef struct table {
    CUuuid id;
    char name[sizeof RUNTIME];
    void *const *shims[OB_MAX_SERVERS];
    void *slots[MAX_SLOTS];
} table;

/* What one of our functions stands for. */
typedef struct forwarding {
    const table *table;
    int slot;
    int handle; /* the argument that names the server */
} forwarding;

static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;
static table tables[MAX_TABLES];
static forwarding forwardings[512];
static size_t table_count, forwarding_count;

static __attribute__((noinline)) word forward(word a, word b, word c, word d, word e, word f, const forwarding *to)
{
    int server = to->handle == CURRENT ? OB_NO_SERVER : ob_server_at(to->handle == 0 ? a : b);
    return ((slot_function *)to->table->shims[server != OB_NO_SERVER ? server : ob_current_server()][to->slot])(
        a, b, c, d, e, f);
}

/* A function for each forwarding, numbered in octal. */
#define EIGHT(X, n) X(n##0) X(n##1) X(n##2) X(n##3) X(n##4) X(n##5) X(n##6) X(n##7)
#define SIXTY_FOUR(X, n)                                                                                               \
    EIGHT(X, n##0)                                                                                                     \
    EIGHT(X, n##1) EIGHT(X, n##2) EIGHT(X, n##3) EIGHT(X, n##4) EIGHT(X, n##5) EIGHT(X, n##6) EIGHT(X, n##7)
#define ALL(X)                                                                                                         \
    SIXTY_FOUR(X, 00)                                                                                                  \
    SIXTY_FOUR(X, 01)                                                                                                  \
    SIXTY_FOUR(X, 02) SIXTY_FOUR(X, 03) SIXTY_FOUR(X, 04) SIXTY_FOUR(X, 05) SIXTY_FOUR(X, 06) SIXTY_FOUR(X, 07)
#define DEFINE_FORWARDER(n)                                                                                            \
    static word forward_##n(word a, word b, word c, word d, word e, word f)                                            \
    {                                                                                                                  \
        return forward(a, b, c, d, e, f, &forwardings[n]);                                                             \
    }
#define LIST_FORWARDER(n) forward_##n,
ALL(DEFINE_FORWARDER)
static slot_function *const forwarders[OB_COUNT(forwardings)] = {ALL(LIST_FORWARDER)};

/* Null if the program never asked for it. */
static const table *table_named(const char *name)
{
    for (size_t i = 0; i < MAX_TABLES; i++)
        if (strcmp(tables[i].name, name) == 0)
            return &tables[i];
    return NULL;
}

static CUresult get_primary_context(CUcontext *handle, CUdevice ordinal)
{
    if (!ob_router_is_ready())
        return ob_router_refusal();
    ob_device device = ob_device_at(ordinal);
    if (device.server == OB_NO_SERVER)
        return CUDA_ERROR_INVALID_DEVICE;
    return ((__typeof__(get_primary_context) *)table_named(RUNTIME)->shims[device.server][2])(handle, device.ordinal);
}

static CUresult handshake(uint32_t version, uint64_t unix_seconds, uint64_t answer[2])
{
    const table *runtime = table_named(RUNTIME);
    const void *addresses[] = {runtime != NULL ? runtime->slots : NULL, table_named(HANDSHAKE)->slots,
                               (void *)handshake};
    return ob_runtime_handshake(version, unix_seconds, addresses, answer);
}

static CUresult get_context_id(CUcontext context, unsigned long long *id)
{
    *id = 0;
    return context != NULL || ob_current_context != NULL ? cuCtxGetId(context, id) : CUDA_SUCCESS;
}

static CUresult get_stream_id(CUcontext context, CUstream stream, unsigned long long *id)
{
    (void)context;
    return cuStreamGetId(stream, id);
}

static const struct {
    const char *table;
    int slot, handle;
    void *function;
} exceptions[] = {
    {RUNTIME, 2, CURRENT, (void *)get_primary_context},
    {HANDSHAKE, 1, CURRENT, (void *)handshake},
    {CONTEXT_IDS, 4, CURRENT, (void *)get_context_id},
    {CONTEXT_IDS, 39, CURRENT, (void *)get_stream_id},
    {CONTEXT_STORAGE, 0, 0, NULL},
    {CONTEXT_STORAGE, 1, 0, NULL},
    {CONTEXT_STORAGE, 2, 1, NULL},
    {"6e163fbe", 7, 1, NULL},
};

static void *function_for(const table *owner, int slot)
{
    forwarding wanted = {owner, slot, CURRENT};
    for (size_t i = 0; i < OB_COUNT(exceptions); i++) {
        if (exceptions[i].slot != slot || strcmp(exceptions[i].table, owner->name) != 0)
            continue;
        if (exceptions[i].function != NULL)
            return exceptions[i].function;
        wanted.handle = exceptions[i].handle;
    }
    forwardings[forwarding_count] = wanted;
    return (void *)forwarders[forwarding_count++];
}

static CUresult add_table(const CUuuid *id)
{
    enum { SLOTS_WITHOUT_SIZE = 4 };
    table made = {.id = *id};
    for (int server = 0; server < ob_server_count; server++) {
        CUresult result = ob_shims[server].cuGetExportTable((const void **)&made.shims[server], id);
        if (result != CUDA_SUCCESS)
            return result;
    }
    if (table_count == MAX_TABLES || forwarding_count + MAX_SLOTS > OB_COUNT(forwardings))
        return ob_router_refuse("one more undocumented driver table");
    for (size_t i = 0; 2 * i + 1 < sizeof made.name; i++)
        snprintf(made.name + 2 * i, 3, "%02x", (uint8_t)id->bytes[i]);
    table *added = memcpy(&tables[table_count++], &made, sizeof made);
    uint64_t size = ob_handle_of(made.shims[0][0]) / sizeof(void *);
    bool has_size = size <= MAX_SLOTS;
    memcpy(added->slots, made.shims[0], sizeof added->slots); /* its size, and refusals past that */
    for (int slot = has_size; slot < (has_size ? (int)size : SLOTS_WITHOUT_SIZE); slot++)
        added->slots[slot] = function_for(added, slot);
    return CUDA_SUCCESS;
}

CUresult ob_router_cuGetExportTable(const void **ppExportTable, const CUuuid *pExportTableId)
{
    if (ppExportTable == NULL || pExportTableId == NULL)
        return CUDA_ERROR_INVALID_VALUE;
    pthread_mutex_lock(&lock);
    size_t i = 0;
    while (i < table_count && memcmp(&tables[i].id, pExportTableId, sizeof *pExportTableId) != 0)
        i++;
    CUresult result = i < table_count ? CUDA_SUCCESS : add_table(pExportTableId);
    *ppExportTable = result == CUDA_SUCCESS ? tables[i].slots : NULL;
    pthread_mutex_unlock(&lock);
    return result;
}
