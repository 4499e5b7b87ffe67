/* Finding a kernel or function by name. Its description comes with it, because a launch follows nearly every look-up.
 * One that an earlier session has made, or that was foreseen or predicted, is posted, under handles that we pick. */
#include "client/kernel/lookup.h"

#include <stdlib.h>

#include "client/kernel/prediction.h"
#include "client/model/function_record.h"
#include "client/model/remembered.h"
#include "client/session/records.h"
#include "generated/client_calls.h"

typedef struct named {
    ob_handle handle;
    char name[];
} named;

typedef struct search {
    int kind; /* of the library or module */
    void *code;
    const char *name;
    uint64_t name_hash;
    ob_context *context;
    uint64_t life, key;
} search;

static size_t size_of(const ob_description *d)
{
    return sizeof d->found + d->found.count * sizeof *d->parameters;
}

static ob_description without_handles(const ob_description *d)
{
    ob_description lasting = *d;
    lasting.found.handle = lasting.found.function = 0;
    return lasting;
}

static uint64_t key_of(uint64_t identity, uint64_t history, uint64_t name_hash)
{
    uint64_t details[] = {name_hash, history};
    return ob_remembered_key(OB_QUESTION_LOOK_UP, identity, details, sizeof details);
}

static void learn(ob_thread *thread, const ob_context *context, const ob_code *code, uint64_t name_hash,
                  const ob_description *d)
{
    ob_remember(thread, key_of(code->identity, context->history, name_hash), d, size_of(d));
    ob_prediction_note_look_up(thread, context, code, name_hash, d);
}

ob_foresight ob_foresight_begin(const ob_thread *thread, unsigned most)
{
    uint8_t *list = most > 0 && ob_remembered_has_room(thread) ? malloc(OB_MAX_FORESEEN_BYTES) : NULL;
    return (ob_foresight){list != NULL ? most : 0, 0, list};
}

/* A kernel that the program has already found may have been changed since it was loaded. */
void ob_foresight_end(ob_thread *thread, ob_foresight *foresight, ob_code *code, const ob_context *context)
{
    bool holds =
        code != NULL && !code->has_strangers && foresight->list != NULL && foresight->size <= OB_MAX_FORESEEN_BYTES;
    for (ob_reader list = ob_reader_over(foresight->list, holds ? foresight->size : 0); holds && list.at != list.end;) {
        ob_foreseen kernel;
        size_t size;
        ob_get_value(&list, &kernel, sizeof kernel);
        const void *parameters = ob_get_block(&list, &size);
        ob_description d = {.found = kernel.found};
        if (parameters == NULL || size > sizeof d.parameters || size != d.found.count * sizeof *d.parameters)
            break;
        memcpy(d.parameters, parameters, size);
        if (ob_table_get(&code->names, kernel.name_hash) == NULL)
            learn(thread, context, code, kernel.name_hash, &d);
        code->is_foreseen = true;
    }
    free(foresight->list);
}

static ob_code *find_code(const search *s)
{
    return ob_record_find(s->kind, s->code);
}

static ob_handle find_named(const search *s)
{
    const ob_code *code = find_code(s);
    const named *found = code != NULL ? ob_table_get(&code->names, s->name_hash) : NULL;
    return found != NULL && strcmp(found->name, s->name) == 0 ? found->handle : 0;
}

/* Without this note, the next look-up of the name would pick a second handle. */
static void keep_name(ob_code *code, const search *s, ob_handle handle)
{
    size_t size = strlen(s->name) + 1;
    named *kept = ob_table_get(&code->names, s->name_hash) == NULL ? malloc(sizeof *kept + size) : NULL;
    if (kept != NULL && ob_table_put(&code->names, s->name_hash, kept)) {
        kept->handle = handle;
        memcpy(kept->name, s->name, size);
    } else {
        free(kept);
        code->has_strangers = true;
    }
}

/* Whether nothing can have touched what the name stands for since it was loaded. */
static bool is_untouched(const search *s)
{
    const ob_code *code = find_code(s);
    return code != NULL && !code->has_strangers && find_named(s) == 0 && s->context->life == s->life;
}

static CUresult record(const ob_thread *thread, const search *s, const ob_description *d, bool described)
{
    ob_code *code = find_code(s);
    void *handle = ob_pointer_to(d->found.handle);
    bool is_kernel = s->kind == OB_HANDLE_CUlibrary;
    CUresult result = is_kernel ? ob_kernel_record_all(&(CUkernel){handle}, 1, (ob_node *)code)
                                : ob_function_record_all(&(CUfunction){handle}, 1, (ob_node *)code);
    if (result != CUDA_SUCCESS || code == NULL || find_named(s) != 0)
        return result;
    keep_name(code, s, d->found.handle);
    return described ? ob_function_record_found(thread, &d->found, d->parameters, s->name, s->context, s->key)
                     : CUDA_SUCCESS;
}

static bool recall(const ob_thread *thread, uint64_t key, ob_description *d)
{
    size_t size;
    const void *answer = ob_remembered_find(thread, key, &size);
    if (answer == NULL || size < sizeof d->found || size > sizeof *d)
        return false;
    memcpy(d, answer, size);
    return size == size_of(d);
}

static CUresult post(ob_thread *thread, const search *s, ob_description *d, uint64_t doubt)
{
    d->found.handle = ob_session_pick_handle(thread->session);
    d->found.function = s->kind == OB_HANDLE_CUlibrary ? ob_session_pick_handle(thread->session) : d->found.handle;
    CUresult result = ob_submit_obLookUpAgain(thread, OB_POST, ob_handle_of(s->code), s->name, &d->found, d->parameters,
                                              d->found.count, doubt);
    return result == CUDA_SUCCESS ? record(thread, s, d, is_untouched(s)) : result;
}

/* The worker ends the session before it would remember a wrong one. */
static CUresult post_predicted(ob_thread *thread, const search *s, ob_description *d)
{
    CUresult result = post(thread, s, d, ob_prediction_key_of_doubt(s->context, find_code(s)->cubin));
    ob_description lasting = without_handles(d);
    if (result == CUDA_SUCCESS)
        ob_remember(thread, s->key, &lasting, size_of(d));
    return result;
}

/* A program that finds kernel after kernel and runs none, as NCCL does, is going through them all. So the more it has
 * asked for, the more may be loaded ahead. */
static unsigned count_to_foresee(ob_code *code)
{
    enum { FOR_EACH_ASKED = 16 };
    if (code == NULL || code->is_foreseen || code->identity == 0)
        return 0;
    code->sweep = code->sweep_since == ob_stream_latest_work() ? code->sweep + 1 : 1;
    code->sweep_since = ob_stream_latest_work();
    return code->sweep == 1 ? OB_FEW_KERNELS : code->sweep * FOR_EACH_ASKED;
}

static CUresult ask_worker(ob_thread *thread, const search *s, ob_description *d, bool describe)
{
    uint64_t history = describe ? s->context->history : 0;
    ob_foresight foresight = ob_foresight_begin(thread, describe ? count_to_foresee(find_code(s)) : 0);
    CUresult result = ob_call_obLookUp(thread, ob_handle_of(s->code), s->name, describe, &d->found, d->parameters,
                                       foresight.most, &foresight.size, foresight.list);
    bool holds = result == CUDA_SUCCESS && describe && s->context->life == s->life && s->context->history == history;
    ob_foresight_end(thread, &foresight, holds ? find_code(s) : NULL, s->context);
    return result;
}

static CUresult ask(ob_thread *thread, const search *s, ob_description *d, bool describe)
{
    CUresult result = ask_worker(thread, s, d, describe);
    if (result != CUDA_SUCCESS)
        return result;
    if (d->found.handle == 0 || d->found.count > OB_MAX_FOUND_PARAMETERS)
        return ob_session_refuse_reply(thread->session);
    bool described = describe && d->found.function != 0 && is_untouched(s);
    if ((result = record(thread, s, d, described)) == CUDA_SUCCESS && described) {
        ob_description lasting = without_handles(d);
        if (s->key == key_of(find_code(s)->identity, s->context->history, s->name_hash)) /* no limit has changed */
            learn(thread, s->context, find_code(s), s->name_hash, &lasting);
    }
    return result;
}

/* A module's function is described in the module's own context or not at all. */
static bool can_describe(ob_thread *thread, search *s)
{
    if (find_code(s)->has_strangers || !ob_may_find_ahead(thread, s->context))
        return false;
    s->life = s->context->life;
    const ob_code *code = find_code(s);
    if (!is_untouched(s) || (s->kind == OB_HANDLE_CUmodule && code->node.owner != &s->context->node))
        return false;
    s->key = key_of(code->identity, s->context->history, s->name_hash);
    return true;
}

static CUresult look_up(ob_thread *thread, int kind, void *code, const char *name, ob_handle *handle)
{
    search s = {kind, code, name, ob_hash(0, name, strlen(name)), thread->context, 0, 0};
    if (ob_likely((*handle = find_named(&s)) != 0))
        return CUDA_SUCCESS;
    bool describe = can_describe(thread, &s);
    ob_code *record = find_code(&s);
    if (record == NULL)
        return CUDA_ERROR_INVALID_HANDLE;

    /* Another thread may be asking for this very name. */
    ob_description d;
    bool may_post = describe && record->look_ups_under_way == 0, is_known = may_post && recall(thread, s.key, &d);
    bool is_predicted = may_post && !is_known && ob_predict_look_up(thread, s.context, record, s.name_hash, &d);
    record->look_ups_under_way++;
    CUresult result = is_known       ? post(thread, &s, &d, 0)
                      : is_predicted ? post_predicted(thread, &s, &d)
                                     : ask(thread, &s, &d, describe);
    if ((record = find_code(&s)) != NULL)
        record->look_ups_under_way--;
    if (result == CUDA_SUCCESS)
        *handle = d.found.handle;
    return result;
}

CUresult ob_cuLibraryGetKernel(ob_thread *thread, CUkernel *pKernel, CUlibrary library, const char *name)
{
    if (pKernel == NULL || name == NULL || ob_record_find(OB_HANDLE_CUlibrary, library) == NULL)
        return ob_call_cuLibraryGetKernel(thread, pKernel, library, name);
    ob_handle handle;
    CUresult result = look_up(thread, OB_HANDLE_CUlibrary, library, name, &handle);
    if (result == CUDA_SUCCESS)
        *pKernel = ob_pointer_to(handle);
    return result;
}

CUresult ob_cuModuleGetFunction(ob_thread *thread, CUfunction *hfunc, CUmodule hmod, const char *name)
{
    if (hfunc == NULL || name == NULL || ob_record_find(OB_HANDLE_CUmodule, hmod) == NULL)
        return ob_call_cuModuleGetFunction(thread, hfunc, hmod, name);
    ob_handle handle;
    CUresult result = look_up(thread, OB_HANDLE_CUmodule, hmod, name, &handle);
    if (result == CUDA_SUCCESS)
        *hfunc = ob_pointer_to(handle);
    return result;
}

CUresult ob_cuModuleEnumerateFunctions(ob_thread *thread, CUfunction *functions, unsigned int numFunctions,
                                       CUmodule mod)
{
    ob_code_admit_strangers(ob_record_find(OB_HANDLE_CUmodule, mod));
    CUresult result = ob_call_cuModuleEnumerateFunctions(thread, functions, numFunctions, mod);
    return result == CUDA_SUCCESS
               ? ob_function_record_all(functions, numFunctions, ob_record_find(OB_HANDLE_CUmodule, mod))
               : result;
}

CUresult ob_cuLibraryEnumerateKernels(ob_thread *thread, CUkernel *kernels, unsigned int numKernels, CUlibrary lib)
{
    ob_code_admit_strangers(ob_record_find(OB_HANDLE_CUlibrary, lib));
    CUresult result = ob_call_cuLibraryEnumerateKernels(thread, kernels, numKernels, lib);
    return result == CUDA_SUCCESS ? ob_kernel_record_all(kernels, numKernels, ob_record_find(OB_HANDLE_CUlibrary, lib))
                                  : result;
}
