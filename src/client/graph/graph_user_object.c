/* User objects. The driver counts their references, and the worker asks for the destructor as a host call. */
#include <limits.h>
#include <stdlib.h>

#include "client/model/graph_record.h"
#include "client/model/host_call.h"
#include "client/model/posting.h"
#include "generated/client_calls.h"

/* It lasts while the program has references of its own, and so the object is sure to. */
typedef struct user_object {
    ob_node node;
    unsigned references;
} user_object;

typedef struct destructor {
    CUhostFn function;
    void *data;
    uint64_t id;
} destructor;

static void discard(destructor *self)
{
    ob_host_call_remove(self->id);
    free(self);
}

static void run_once(void *argument)
{
    destructor *self = argument;
    self->function(self->data);
    discard(self);
}

static bool is_count(unsigned count, unsigned most)
{
    return count > 0 && count <= most;
}

static bool is_sound(const ob_thread *thread)
{
    ob_context *context;
    return ob_context_usable(thread, &context) == CUDA_SUCCESS;
}

CUresult ob_cuUserObjectCreate(ob_thread *thread, CUuserObject *object_out, void *ptr, CUhostFn destroy,
                               unsigned int initialRefcount, unsigned int flags)
{
    if (object_out == NULL || destroy == NULL)
        return CUDA_ERROR_INVALID_VALUE;
    destructor *self = malloc(sizeof *self);
    if (self == NULL)
        return CUDA_ERROR_OUT_OF_MEMORY;
    *self = (destructor){destroy, ptr, 0};
    ob_handle handle = 0;
    /* Lasting, because it is ordered with no stream, and so must not count as a pending host function. */
    CUresult result =
        ob_host_call_add(thread, &(ob_host_call){.function = run_once, .data = self, .lasting = true}, &self->id);
    ob_how how = ob_post_if(flags == CU_USER_OBJECT_NO_DESTRUCTOR_SYNC && is_count(initialRefcount, INT_MAX) &&
                            is_sound(thread));
    if (result == CUDA_SUCCESS && how == OB_POST)
        result = ob_name_next(thread, &handle);
    if (result == CUDA_SUCCESS)
        result = ob_submit_obUserObjectCreate(thread, how, &handle, self->id, initialRefcount, flags);
    if (result != CUDA_SUCCESS) {
        discard(self);
        return result;
    }
    *object_out = ob_pointer_to(handle);
    user_object *record = ob_record_ensure(OB_HANDLE_CUuserObject, handle, sizeof *record, NULL, NULL);
    if (record != NULL)
        record->references = initialRefcount;
    return CUDA_SUCCESS;
}

/* Zero if unknown. */
static unsigned references_to(CUuserObject object)
{
    const user_object *record = ob_record_find(OB_HANDLE_CUuserObject, object);
    return record != NULL ? record->references : 0;
}

static bool may_add(CUuserObject object, unsigned count)
{
    return references_to(object) > 0 && is_count(count, INT_MAX - references_to(object));
}

/* Before the command, so that no other thread counts on them meanwhile. Too low a count costs only round trips. */
static void give_up(CUuserObject object, unsigned count)
{
    user_object *record = ob_record_find(OB_HANDLE_CUuserObject, object);
    if (record != NULL && count < record->references)
        record->references -= count;
    else
        ob_record_remove(OB_HANDLE_CUuserObject, object);
}

CUresult ob_cuUserObjectRetain(ob_thread *thread, CUuserObject object, unsigned int count)
{
    CUresult result =
        ob_submit_cuUserObjectRetain(thread, ob_post_if(may_add(object, count) && is_sound(thread)), object, count);
    if (result == CUDA_SUCCESS && may_add(object, count))
        ((user_object *)ob_record_find(OB_HANDLE_CUuserObject, object))->references += count;
    return result;
}

CUresult ob_cuUserObjectRelease(ob_thread *thread, CUuserObject object, unsigned int count)
{
    ob_how how = ob_post_if(is_count(count, references_to(object)) && is_sound(thread));
    give_up(object, count);
    return ob_submit_cuUserObjectRelease(thread, how, object, count);
}

CUresult ob_cuGraphRetainUserObject(ob_thread *thread, CUgraph graph, CUuserObject object, unsigned int count,
                                    unsigned int flags)
{
    const ob_graph *holder = ob_graph_find(graph);
    bool moves = flags == CU_GRAPH_USER_OBJECT_MOVE;
    bool sure = holder != NULL && holder->node.owner == NULL && is_sound(thread) &&
                (moves ? is_count(count, references_to(object)) : flags == 0 && may_add(object, count));
    if (flags != 0)
        give_up(object, count);
    return ob_submit_cuGraphRetainUserObject(thread, ob_post_if(sure), graph, object, count, flags);
}
