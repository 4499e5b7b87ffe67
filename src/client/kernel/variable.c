#include "client/kernel/variable.h"

#include <stdlib.h>

#include "client/memory/managed.h"
#include "client/model/function.h"
#include "client/model/remembered.h"
#include "generated/client_calls.h"

enum { MAX_SERIES = 8, SEARCHES_BEFORE_COPYING = 2 };

/* The loads of one module in one context. Copies that are never taken go with the context. */
typedef struct series {
    uint64_t identity, life;
    char *name;        /* of the first variable that was found in it */
    unsigned searches; /* of different loads, for that name */
    unsigned count;
    bool is_filling;
    ob_module_copy copies[OB_MAX_MODULE_COPIES];
} series;

static series all_series[MAX_SERIES];

static series *find_series(uint64_t identity, uint64_t life)
{
    for (series *s = all_series; s < all_series + MAX_SERIES; s++)
        if (s->name != NULL && s->identity == identity && s->life == life)
            return s;
    return NULL;
}

static bool holds_copies(const series *s)
{
    const ob_context *context = ob_context_newest();
    while (context != NULL && context->life != s->life)
        context = context->older;
    return s->is_filling || (s->count > 0 && context != NULL);
}

static void note_search(const ob_code *module, const ob_context *context, const char *name)
{
    static unsigned next;
    series *s = find_series(module->identity, context->life);
    for (unsigned tries = 0; s == NULL && tries < MAX_SERIES; tries++) {
        series *oldest = &all_series[next++ % MAX_SERIES];
        if (holds_copies(oldest))
            continue;
        free(oldest->name);
        *(s = oldest) = (series){.identity = module->identity, .life = context->life, .name = strdup(name)};
    }
    if (s != NULL && s->name != NULL && strcmp(s->name, name) == 0)
        s->searches++;
}

static void fill(ob_thread *thread, series *s, const ob_images *images)
{
    ob_module_copy copies[OB_MAX_MODULE_COPIES];
    unsigned count = ob_min(4 * s->searches, OB_MAX_MODULE_COPIES), wanted = count;
    s->is_filling = true;
    CUresult result = ob_call_obLoadCopies(thread, images->list.bytes, images->list.size, s->name, &count, copies);
    s->is_filling = false;
    s->count = result == CUDA_SUCCESS ? ob_min(count, wanted) : 0;
    memcpy(s->copies, copies, s->count * sizeof *copies);
}

bool ob_module_take_copy(ob_thread *thread, const ob_images *images, uint64_t identity, ob_handle *module)
{
    ob_context *context = thread->context;
    if (!images->is_inline || find_series(identity, context->life) == NULL || !ob_may_load_ahead(thread, context))
        return false;
    series *s = find_series(identity, context->life);
    if (s != NULL && s->count == 0 && s->searches >= SEARCHES_BEFORE_COPYING && !s->is_filling)
        fill(thread, s, images);
    if (s == NULL || s->count == 0 || s->life != context->life)
        return false;
    const ob_module_copy *copy = &s->copies[--s->count];
    if (!ob_code_record(OB_HANDLE_CUmodule, copy->module, &context->node, identity))
        return false;
    ob_code *code = ob_record_find(OB_HANDLE_CUmodule, ob_pointer_to(copy->module));
    code->variable_name = ob_hash(0, s->name, strlen(s->name));
    code->variable = copy->variable;
    *module = copy->module;
    return true;
}

/* `kind` is that of `handle`. */
static CUresult find(ob_thread *thread, int kind, const void *handle, const char *name, bool wants_managed,
                     CUdeviceptr *dptr, size_t *bytes)
{
    ob_code *code = ob_record_find(kind, handle);
    ob_context *context = thread->context;
    bool is_at_home = code != NULL && context != NULL && code->node.owner == &context->node && name != NULL;
    ob_variable found = {0};
    CUresult result = CUDA_SUCCESS;
    if (is_at_home && code->variable_name == ob_hash(0, name, strlen(name)) && context->fault == CUDA_SUCCESS)
        found = code->variable;
    else
        result = ob_recall_obFindVariable(thread, code != NULL, kind == OB_HANDLE_CUmodule ? (CUmodule)handle : NULL,
                                          kind == OB_HANDLE_CUlibrary ? (CUlibrary)handle : NULL,
                                          kind == OB_HANDLE_CUmodule ? OB_VARIABLE_IN_MODULE
                                          : wants_managed            ? OB_VARIABLE_MANAGED
                                                                     : OB_VARIABLE_IN_LIBRARY,
                                          name, &found);
    if (result != CUDA_SUCCESS || !found.exists)
        return result != CUDA_SUCCESS ? result : CUDA_ERROR_NOT_FOUND;
    if (is_at_home && !code->was_searched && code->identity != 0 && !found.is_managed) {
        code->was_searched = true;
        note_search(code, context, name);
    }
    result = ob_variable_record(thread, ob_record_find(kind, handle), found.address, found.size, found.is_managed);
    if (result != CUDA_SUCCESS)
        return result;
    if (wants_managed && code != NULL)
        code->has_managed_variable = true;
    if (dptr != NULL)
        *dptr = found.address;
    if (bytes != NULL)
        *bytes = found.size;
    return dptr != NULL || bytes != NULL ? CUDA_SUCCESS : CUDA_ERROR_INVALID_VALUE;
}

CUresult ob_cuModuleGetGlobal_v2(ob_thread *thread, CUdeviceptr *dptr, size_t *bytes, CUmodule hmod, const char *name)
{
    return find(thread, OB_HANDLE_CUmodule, hmod, name, false, dptr, bytes);
}

CUresult ob_cuLibraryGetGlobal(ob_thread *thread, CUdeviceptr *dptr, size_t *bytes, CUlibrary library, const char *name)
{
    return find(thread, OB_HANDLE_CUlibrary, library, name, false, dptr, bytes);
}

CUresult ob_cuLibraryGetManaged(ob_thread *thread, CUdeviceptr *dptr, size_t *bytes, CUlibrary library,
                                const char *name)
{
    return find(thread, OB_HANDLE_CUlibrary, library, name, true, dptr, bytes);
}
