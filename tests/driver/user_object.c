/* User objects. A graph lets go of its references when it dies, even if a launch of it is still running. */
#include "base/thread.h"
#include "stream.h"

struct CUuserObject_st {
    td_object object;
    CUDA_HOST_NODE_PARAMS destructor;
    size_t references;
};

static void *run_destructor(void *argument)
{
    CUuserObject object = argument;
    object->destructor.fn(object->destructor.userData);
    free(object);
    return NULL;
}

static void release(void *object)
{
    if (!ob_thread_start("test-destructor", run_destructor, object))
        abort();
}

static const td_kind user_object_kind = {release};

static void drop(CUuserObject object, size_t count)
{
    if ((object->references -= count) == 0)
        td_object_destroy(object);
}

static void hold(CUgraph graph, CUuserObject object)
{
    graph->references = td_grow(graph->references, graph->reference_count + 1, sizeof(CUuserObject));
    graph->references[graph->reference_count++] = object;
    object->references++;
}

void td_graph_copy_references(CUgraph graph, CUgraph source)
{
    while (graph->reference_count > 0)
        drop(graph->references[--graph->reference_count], 1);
    free(graph->references);
    graph->references = NULL;
    for (size_t i = 0; source != NULL && i < source->reference_count; i++)
        hold(graph, source->references[i]);
}

CUresult cuUserObjectCreate(CUuserObject *object, void *data, CUhostFn destroy, unsigned references, unsigned flags)
{
    TD_ENTER();
    TD_VALID(object != NULL && destroy != NULL && references > 0 && flags == CU_USER_OBJECT_NO_DESTRUCTOR_SYNC);
    *object = td_object_create(&user_object_kind, sizeof **object, NULL);
    (*object)->destructor = (CUDA_HOST_NODE_PARAMS){destroy, data};
    (*object)->references = references;
    return CUDA_SUCCESS;
}

CUresult cuUserObjectRetain(CUuserObject object, unsigned count)
{
    TD_ENTER();
    TD_VALID(td_object_is(object, &user_object_kind) && count > 0);
    object->references += count;
    return CUDA_SUCCESS;
}

CUresult cuUserObjectRelease(CUuserObject object, unsigned count)
{
    TD_ENTER();
    TD_VALID(td_object_is(object, &user_object_kind) && count > 0 && count <= object->references);
    drop(object, count);
    return CUDA_SUCCESS;
}

CUresult cuGraphRetainUserObject(CUgraph graph, CUuserObject object, unsigned count, unsigned flags)
{
    TD_ENTER();
    TD_VALID(td_object_is(graph, &td_graph_kind) && td_object_is(object, &user_object_kind) && count > 0);
    for (unsigned i = 0; i < count; i++)
        hold(graph, object);
    drop(object, flags == CU_GRAPH_USER_OBJECT_MOVE ? count : 0);
    return CUDA_SUCCESS;
}

CUresult cuGraphReleaseUserObject(CUgraph graph, CUuserObject object, unsigned count)
{
    TD_ENTER();
    TD_VALID(td_object_is(graph, &td_graph_kind) && td_object_is(object, &user_object_kind) && count > 0);
    size_t dropped = 0;
    for (size_t i = graph->reference_count; i-- > 0 && dropped < count;)
        if (graph->references[i] == object) {
            graph->references[i] = graph->references[--graph->reference_count];
            dropped++;
        }
    drop(object, dropped);
    return CUDA_SUCCESS;
}
