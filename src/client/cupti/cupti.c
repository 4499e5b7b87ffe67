/* Finding the functions, and those that only answer a question. */
#include "client/cupti/cupti.h"

#include "client/cupti/records.h"
#include "client/model/visit.h"
#include "client/session/entry.h"
#include "generated/client_calls.h"
#include "generated/cupti_names.h"

void *ob_cupti_find(const char *name)
{
#define MATCH(function)                                                                                                \
    if (strcmp(name, #function) == 0)                                                                                  \
        return (void *)ob_##function;
    OB_CUPTI_FUNCTIONS(MATCH)
#undef MATCH
    return NULL;
}

CUptiResult ob_cupti_refuse(const char *what)
{
    ob_unsupported(what);
    return CUPTI_ERROR_NOT_SUPPORTED;
}

static void begin_call(ob_traced_call *call)
{
    ob_cupti_call_back(call, CUPTI_API_ENTER);
    ob_cupti_begin_activity(call);
}

static void end_call(ob_traced_call *call)
{
    ob_cupti_end_activity(call);
    ob_cupti_call_back(call, CUPTI_API_EXIT);
}

static pthread_mutex_t updating = PTHREAD_MUTEX_INITIALIZER;

static void after_fork_in_child(void)
{
    pthread_mutex_init(&updating, NULL);
}

__attribute__((constructor)) static void set_up(void)
{
    pthread_atfork(NULL, NULL, after_fork_in_child);
}

void ob_cupti_update_watching(void)
{
    static const ob_observer observer = {begin_call, end_call, ob_cupti_take_work, ob_cupti_note_dropped};
    pthread_mutex_lock(&updating);
    ob_observer_watch_calls(&observer, ob_cupti_wants_callbacks() || ob_cupti_wants_calls());
    pthread_mutex_unlock(&updating);
}

CUptiResult ob_cuptiFinalize(void)
{
    ob_cupti_disable_all();
    ob_cupti_unsubscribe();
    return CUPTI_SUCCESS;
}

/* That of the records' layout, which CUDA 12's is the start of. */
CUptiResult ob_cuptiGetVersion(uint32_t *version)
{
    if (version == NULL)
        return CUPTI_ERROR_INVALID_PARAMETER;
    *version = CUPTI_API_VERSION;
    return CUPTI_SUCCESS;
}

CUptiResult ob_cuptiGetResultString(CUptiResult result, const char **text)
{
    if (text == NULL)
        return CUPTI_ERROR_INVALID_PARAMETER;
    *text = NULL;
#define MATCH(name) *text = result == (name) ? #name : *text;
    OB_CUPTI_RESULTS(MATCH)
#undef MATCH
    return *text != NULL ? CUPTI_SUCCESS : CUPTI_ERROR_INVALID_PARAMETER;
}

static ob_context *find_context(CUcontext handle)
{
    const ob_thread *thread = ob_this_thread;
    ob_context *found = handle != NULL   ? ob_context_with_handle(ob_handle_of(handle))
                        : thread != NULL ? thread->current
                                         : NULL;
    return found != NULL && found->active ? found : NULL;
}

CUptiResult ob_cuptiGetContextId(CUcontext context, uint32_t *id)
{
    const ob_context *found = context != NULL ? find_context(context) : NULL;
    if (found == NULL || id == NULL)
        return found == NULL ? CUPTI_ERROR_INVALID_CONTEXT : CUPTI_ERROR_INVALID_PARAMETER;
    *id = (uint32_t)found->facts.id;
    return CUPTI_SUCCESS;
}

CUptiResult ob_cuptiGetDeviceId(CUcontext context, uint32_t *id)
{
    const ob_context *found = find_context(context);
    if (found == NULL || id == NULL)
        return found == NULL ? CUPTI_ERROR_INVALID_CONTEXT : CUPTI_ERROR_INVALID_PARAMETER;
    *id = (uint32_t)found->facts.device;
    return CUPTI_SUCCESS;
}

/* JAX passes it executable graphs too. */
CUptiResult ob_cuptiGetGraphId(CUgraph graph, uint32_t *id)
{
    if (graph == NULL || id == NULL)
        return CUPTI_ERROR_INVALID_PARAMETER;
    *id = ob_cupti_graph_id(graph);
    return CUPTI_SUCCESS;
}

CUptiResult ob_cuptiGetGraphExecId(CUgraphExec graph, uint32_t *id)
{
    return ob_cuptiGetGraphId((CUgraph)graph, id);
}

CUptiResult ob_cuptiGetStreamIdEx(CUcontext context, CUstream stream, uint8_t is_per_thread, uint32_t *id)
{
    ob_context *found = find_context(context);
    ob_thread *thread = found != NULL ? ob_enter(OB_OP_obProfileStreamId) : NULL;
    if (thread == NULL || id == NULL)
        return thread == NULL ? CUPTI_ERROR_INVALID_CONTEXT : CUPTI_ERROR_INVALID_PARAMETER;
    ob_lock();
    ob_visit before = ob_visit_begin(thread, found->session);
    thread->context = found;
    stream = ob_stream_on_wire(thread, stream == NULL && is_per_thread ? CU_STREAM_PER_THREAD : stream);
    CUresult result = ob_visit_end(thread, before, ob_call_obProfileStreamId(thread, stream, id));
    ob_unlock();
    return result == CUDA_SUCCESS ? CUPTI_SUCCESS : CUPTI_ERROR_INVALID_STREAM;
}

CUptiResult ob_cuptiGetStreamId(CUcontext context, CUstream stream, uint32_t *id)
{
    return ob_cuptiGetStreamIdEx(context, stream, false, id);
}
