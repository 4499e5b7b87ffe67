#include "server/move/user_objects.h"

#include <limits.h>
#include <pthread.h>
#include <stdlib.h>
#include <sys/queue.h>

#include "base/table.h"
#include "server/core/handles.h"
#include "server/graph/graph.h"
#include "server/handover/outlet.h"

/* It lasts until its destructor has returned: until then the client may answer this worker's host call. */
typedef struct object {
    LIST_ENTRY(object) link;
    CUuserObject real;
    CUhostFn destroy;
    void *data;
    uint64_t destructor;
    int64_t references; /* the program's own */
    ob_table holders;   /* each value is a count */
    bool is_untracked;
} object;

static ob_driver_functions inner;
static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;
static LIST_HEAD(, object) objects; /* newest first */

/* ---- Counting. The caller holds the lock. ---- */

static int64_t held_by(const object *held, const void *holder)
{
    return holder != NULL ? (int64_t)ob_handle_of(ob_table_get(&held->holders, ob_handle_of(holder))) : 0;
}

static void set_held(object *held, const void *holder, int64_t count)
{
    if (count > 0)
        held->is_untracked |= !ob_table_put(&held->holders, ob_handle_of(holder), ob_pointer_to((uint64_t)count));
    else if (holder != NULL)
        ob_table_remove(&held->holders, ob_handle_of(holder));
}

/* ---- Following the program. A call that may end an object is counted first. ---- */

typedef struct change {
    int64_t references;
    CUgraph graph;
    int64_t held;
    bool loses_track;
} change;

static void note(CUuserObject real, change made)
{
    pthread_mutex_lock(&lock);
    object *found = LIST_FIRST(&objects);
    while (found != NULL && found->real != real)
        found = LIST_NEXT(found, link);
    if (found != NULL) {
        int64_t held = held_by(found, made.graph) + made.held;
        found->references += made.references;
        found->is_untracked |= made.loses_track || found->references < 0 || held < 0;
        set_held(found, made.graph, held);
    }
    pthread_mutex_unlock(&lock);
}

static void destroy(void *argument)
{
    object *gone = argument;
    gone->destroy(gone->data);
    pthread_mutex_lock(&lock);
    LIST_REMOVE(gone, link);
    pthread_mutex_unlock(&lock);
    ob_table_clear(&gone->holders, NULL);
    free(gone);
}

static CUresult create(CUuserObject *real, void *data, CUhostFn function, unsigned references, unsigned flags)
{
    object *added = malloc(sizeof *added);
    CUresult result =
        added != NULL ? inner.cuUserObjectCreate(real, added, destroy, references, flags) : CUDA_ERROR_OUT_OF_MEMORY;
    if (result != CUDA_SUCCESS) {
        free(added);
        return result;
    }
    *added = (object){.real = *real,
                      .destroy = function,
                      .data = data,
                      .destructor = ((const ob_user_object *)data)->destructor,
                      .references = references};
    pthread_mutex_lock(&lock);
    LIST_INSERT_HEAD(&objects, added, link);
    pthread_mutex_unlock(&lock);
    return result;
}

static CUresult retain(CUuserObject real, unsigned count)
{
    CUresult result = inner.cuUserObjectRetain(real, count);
    if (result == CUDA_SUCCESS)
        note(real, (change){.references = count});
    return result;
}

static CUresult confirm(CUresult result, CUuserObject real)
{
    if (result != CUDA_SUCCESS)
        note(real, (change){.loses_track = true});
    return result;
}

static CUresult release(CUuserObject real, unsigned count)
{
    note(real, (change){.references = -(int64_t)count});
    return confirm(inner.cuUserObjectRelease(real, count), real);
}

static CUresult retain_in_graph(CUgraph graph, CUuserObject real, unsigned count, unsigned flags)
{
    ob_handle owner = ob_handles_owner(ob_handles_name_of(OB_HANDLE_CUgraph, graph));
    bool is_child = owner != 0 && !ob_handles_import(OB_HANDLE_CUstream, owner, &(void *){0}); /* as in a capture */
    CUresult result = inner.cuGraphRetainUserObject(graph, real, count, flags);
    if (result == CUDA_SUCCESS)
        note(real, (change){flags == CU_GRAPH_USER_OBJECT_MOVE ? -(int64_t)count : 0, graph, count, is_child});
    return result;
}

static CUresult release_in_graph(CUgraph graph, CUuserObject real, unsigned count)
{
    note(real, (change){.graph = graph, .held = -(int64_t)count});
    return confirm(inner.cuGraphReleaseUserObject(graph, real, count), real);
}

void ob_user_objects_start(void)
{
    inner = ob_driver;
    ob_driver.cuUserObjectCreate = create;
    ob_driver.cuUserObjectRetain = retain;
    ob_driver.cuUserObjectRelease = release;
    ob_driver.cuGraphRetainUserObject = retain_in_graph;
    ob_driver.cuGraphReleaseUserObject = release_in_graph;
}

void ob_user_objects_note_copy(const void *copy, CUgraph original)
{
    pthread_mutex_lock(&lock);
    object *each;
    LIST_FOREACH (each, &objects, link)
        set_held(each, copy, held_by(each, original));
    pthread_mutex_unlock(&lock);
}

void ob_user_objects_note_end(const void *holder)
{
    ob_user_objects_note_copy(holder, NULL);
}

void ob_user_objects_note_update(CUgraphExec updated, CUgraph graph)
{
    pthread_mutex_lock(&lock);
    object *each;
    LIST_FOREACH (each, &objects, link)
        each->is_untracked |= held_by(each, updated) != held_by(each, graph);
    pthread_mutex_unlock(&lock);
}

void ob_user_objects_note_embedded(CUgraph child)
{
    ob_user_objects_note_update(NULL, child);
}

/* ---- Leaving ---- */

static ob_handle name_of_holder(uint64_t real)
{
    ob_handle name = ob_handles_name_of(OB_HANDLE_CUgraph, ob_pointer_to(real));
    return name != 0 ? name : ob_handles_name_of(OB_HANDLE_CUgraphExec, ob_pointer_to(real));
}

static bool is_in_flux(const object *held)
{
    for (size_t i = 0; i < held->holders.capacity; i++)
        if (held->holders.slots[i].key != 0 && name_of_holder(held->holders.slots[i].key) == 0)
            return true;
    return (held->references == 0 && held->holders.count == 0) ||
           ob_handles_name_of(OB_HANDLE_CUuserObject, held->real) == 0;
}

ob_status ob_user_objects_check(ob_error *error)
{
    ob_status status = OB_OK;
    pthread_mutex_lock(&lock);
    for (const object *each = LIST_FIRST(&objects); status == OB_OK && each != NULL; each = LIST_NEXT(each, link)) {
        if (each->is_untracked && ob_handles_name_of(OB_HANDLE_CUuserObject, each->real) != 0)
            status = ob_error_set(error, OB_INVALID, "it has a user object in a child graph, or in an updated graph");
        else if (is_in_flux(each))
            status = ob_error_set(error, OB_AGAIN, "it is waiting for the destructor of a user object");
    }
    pthread_mutex_unlock(&lock);
    return status;
}

ob_status ob_user_objects_send(ob_error *error)
{
    ob_draft draft = {0};
    pthread_mutex_lock(&lock);
    const object *each;
    LIST_FOREACH (each, &objects, link) {
        ob_draft_word(&draft, ob_handles_name_of(OB_HANDLE_CUuserObject, each->real));
        ob_draft_word(&draft, each->destructor);
        ob_draft_word(&draft, (uint64_t)each->references);
        for (size_t i = 0; i < each->holders.capacity; i++) {
            if (each->holders.slots[i].key != 0) {
                ob_draft_word(&draft, name_of_holder(each->holders.slots[i].key));
                ob_draft_word(&draft, ob_handle_of(each->holders.slots[i].value));
            }
        }
        ob_draft_word(&draft, 0);
    }
    pthread_mutex_unlock(&lock);
    return ob_outlet_send(OB_RECORD_USER_OBJECTS, &draft, error);
}

/* ---- Arriving ---- */

#define WHAT "a user object"

/* Without a holder, it is the reference that keeps the object until its graphs are there. */
typedef struct holding {
    CUuserObject real;
    ob_handle holder;
    uint64_t count;
} holding;

static ob_draft holdings;

static unsigned read_count(ob_reader *record)
{
    uint64_t count = ob_get_word(record);
    if (count >= INT_MAX)
        ob_arrival_refuse();
    return (unsigned)count;
}

void ob_user_objects_take(ob_reader *record)
{
    while (ob_reader_has_more(record)) {
        ob_handle name = ob_get_word(record), given;
        uint64_t destructor = ob_get_word(record);
        if (!ob_handles_is_name(name))
            ob_arrival_refuse();
        ob_handle_trail trail = {.dictated = &name, .dictated_count = 1};
        ob_handles_follow(&trail);
        CUresult result =
            ob_serve_obUserObjectCreate(&given, destructor, read_count(record) + 1, CU_USER_OBJECT_NO_DESTRUCTOR_SYNC);
        ob_handles_follow(NULL);
        ob_arrival_must(trail.is_broken ? CUDA_ERROR_INVALID_HANDLE : result, WHAT);
        ob_buffer_free(&trail.exported);
        ob_buffer_free(&trail.made);
        holding next = {.real = ob_arrival_import(OB_HANDLE_CUuserObject, name)};
        do {
            next.holder = ob_get_word(record);
            next.count = next.holder != 0 ? read_count(record) : 1;
            ob_draft_value(&holdings, &next, sizeof next);
        } while (next.holder != 0);
    }
    ob_arrival_must(holdings.has_failed ? CUDA_ERROR_OUT_OF_MEMORY : CUDA_SUCCESS, WHAT);
}

void ob_user_objects_lend(ob_handle exec, CUgraph graph, bool is_lent)
{
    for (size_t i = 0; i < holdings.buffer.size / sizeof(holding); i++) {
        const holding *each = (const holding *)holdings.buffer.bytes + i;
        if (each->holder == exec)
            ob_arrival_must(is_lent ? retain_in_graph(graph, each->real, (unsigned)each->count, 0)
                                    : release_in_graph(graph, each->real, (unsigned)each->count),
                            WHAT);
    }
}

void ob_user_objects_end_arrival(void)
{
    for (size_t i = 0; i < holdings.buffer.size / sizeof(holding); i++) {
        const holding *each = (const holding *)holdings.buffer.bytes + i;
        void *graph;
        if (each->holder == 0)
            ob_arrival_must(release(each->real, 1), WHAT);
        else if (ob_handles_import(OB_HANDLE_CUgraph, each->holder, &graph))
            ob_arrival_must(retain_in_graph(graph, each->real, (unsigned)each->count, 0), WHAT);
    }
    ob_buffer_free(&holdings.buffer);
}
