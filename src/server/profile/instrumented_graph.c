#include "server/profile/instrumented_graph.h"

#include <pthread.h>
#include <stdlib.h>

#include "base/table.h"
#include "server/core/call.h"
#include "server/core/driver.h"
#include "server/profile/describe.h"
#include "server/profile/event_timing.h"
#include "server/profile/profile.h"

enum { MOST_NODES = 32768 }; /* of all copies together */

typedef struct timed_node {
    CUgraphNode node;     /* null in the first, which is a blank */
    CUgraphNode marks[2]; /* record its events */
    ob_work_record record;
    ob_timing *timing; /* these two for the launch in hand */
    CUevent events[2];
} timed_node;

typedef struct instrumented {
    CUgraphExec original, executable; /* the second is made at the first timed launch */
    CUgraph graph;
    cuuint64_t flags;
    ob_handle context;
    size_t node_count, timed_count;
    timed_node *timed;
} instrumented;

static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;
static ob_table by_original;
static _Atomic size_t kept_nodes;
static ob_driver_functions unwatched;

/* The caller holds the lock. */
static void discard(instrumented *found)
{
    if (found == NULL)
        return;
    ob_table_remove(&by_original, ob_handle_of(found->original));
    if (found->executable != NULL)
        unwatched.cuGraphExecDestroy(found->executable);
    ob_driver.cuGraphDestroy(found->graph);
    kept_nodes -= found->node_count;
    free(found->timed);
    free(found);
}

static void forget(CUgraphExec original)
{
    if (kept_nodes == 0)
        return;
    pthread_mutex_lock(&lock);
    discard(ob_table_get(&by_original, ob_handle_of(original)));
    pthread_mutex_unlock(&lock);
}

void ob_instrumented_graph_forget_context(ob_handle context)
{
    pthread_mutex_lock(&lock);
    for (size_t slot = 0; slot < by_original.capacity; slot++) /* a removal may move a later one here */
        while (by_original.slots[slot].key != 0 && ((instrumented *)by_original.slots[slot].value)->context == context)
            discard(by_original.slots[slot].value);
    pthread_mutex_unlock(&lock);
}

/* Every function by which the worker changes or ends an executable graph. A test checks that none is missing. */
// clang-format off
#define CHANGES(ROW)                                                                                                   \
    ROW(cuGraphExecDestroy, (CUgraphExec e), (e))                                                                      \
    ROW(cuGraphExecUpdate_v2, (CUgraphExec e, CUgraph g, CUgraphExecUpdateResultInfo *info), (e, g, info))             \
    ROW(cuGraphNodeSetEnabled, (CUgraphExec e, CUgraphNode n, unsigned is_on), (e, n, is_on))                          \
    ROW(cuGraphExecNodeSetParams, (CUgraphExec e, CUgraphNode n, CUgraphNodeParams *p), (e, n, p))                     \
    ROW(cuGraphExecChildGraphNodeSetParams, (CUgraphExec e, CUgraphNode n, CUgraph g), (e, n, g))                      \
    ROW(cuGraphExecKernelNodeSetParams_v2, (CUgraphExec e, CUgraphNode n, const CUDA_KERNEL_NODE_PARAMS *p),           \
        (e, n, p))                                                                                                     \
    ROW(cuGraphExecMemcpyNodeSetParams, (CUgraphExec e, CUgraphNode n, const CUDA_MEMCPY3D *p, CUcontext c),           \
        (e, n, p, c))                                                                                                  \
    ROW(cuGraphExecMemsetNodeSetParams, (CUgraphExec e, CUgraphNode n, const CUDA_MEMSET_NODE_PARAMS *p, CUcontext c), \
        (e, n, p, c))
// clang-format on

#define DEFINE(function, parameters, names)                                                                            \
    static CUresult watched_##function parameters                                                                      \
    {                                                                                                                  \
        forget(e);                                                                                                     \
        return unwatched.function names;                                                                               \
    }
CHANGES(DEFINE)

static void watch_changes(void)
{
    unwatched = ob_driver;
#define INSTALL(function, ...) __atomic_store_n(&ob_driver.function, watched_##function, __ATOMIC_RELEASE);
    CHANGES(INSTALL)
}

/* The driver does not copy a graph that allocates or branches. One that kernels launch cannot hold events. */
void ob_instrumented_graph_prepare(CUgraphExec executable, CUgraph graph, cuuint64_t flags)
{
    static pthread_once_t watching = PTHREAD_ONCE_INIT;
    forget(executable); /* an earlier one at this address may have ended with its context */
    size_t count = 0;
    if (!ob_profile_leans_on_events() || (flags & CUDA_GRAPH_INSTANTIATE_FLAG_DEVICE_LAUNCH) ||
        ob_driver.cuGraphGetNodes(graph, NULL, &count) != CUDA_SUCCESS || count == 0 || kept_nodes + count > MOST_NODES)
        return;
    instrumented *added = calloc(1, sizeof *added);
    if (added == NULL || ob_driver.cuGraphClone(&added->graph, graph) != CUDA_SUCCESS) {
        free(added);
        return;
    }
    pthread_once(&watching, watch_changes);
    added->original = executable;
    added->flags = flags & CUDA_GRAPH_INSTANTIATE_FLAG_USE_NODE_PRIORITY;
    added->context = ob_call_current()->context;
    pthread_mutex_lock(&lock);
    kept_nodes += added->node_count = count;
    if (!ob_table_put(&by_original, ob_handle_of(executable), added))
        discard(added);
    pthread_mutex_unlock(&lock);
}

/* ---- Making and launching one. The caller holds the lock. ---- */

static bool list_timed_nodes(instrumented *self)
{
    CUgraphNode *nodes = calloc(self->node_count, sizeof(CUgraphNode));
    size_t count = self->node_count;
    self->timed = calloc(count + 1, sizeof *self->timed);
    bool is_listed =
        nodes != NULL && self->timed != NULL && ob_driver.cuGraphGetNodes(self->graph, nodes, &count) == CUDA_SUCCESS;
    self->timed_count = 1;
    for (size_t i = 0; is_listed && i < count; i++) {
        timed_node *next = &self->timed[self->timed_count];
        if (!ob_describe_node(nodes[i], &next->record))
            continue;
        next->node = nodes[i];
        next->record.graph_node = (uint32_t)i;
        self->timed_count++;
    }
    free(nodes);
    return is_listed;
}

static bool add_edge(const instrumented *self, CUgraphNode from, CUgraphNode to)
{
    return ob_driver.cuGraphAddDependencies_v2(self->graph, &from, &to, NULL, 1) == CUDA_SUCCESS;
}

/* `side` is 0 for where edges arrive at the node, and 1 for where they leave. */
static CUgraphNode mark_of(const ob_table *timed_by_node, CUgraphNode node, int side)
{
    const timed_node *found = ob_table_get(timed_by_node, ob_handle_of(node));
    return found != NULL ? found->marks[side] : node;
}

typedef struct edges {
    size_t count, root_count;
    CUgraphNode *from, *to, *roots;
    CUgraphEdgeData *kinds;
} edges;

static bool list_edges(const instrumented *self, edges *all)
{
    if (ob_driver.cuGraphGetEdges_v2(self->graph, NULL, NULL, NULL, &all->count) != CUDA_SUCCESS)
        return false;
    all->from = calloc(all->count + 1, sizeof(CUgraphNode));
    all->to = calloc(all->count + 1, sizeof(CUgraphNode));
    all->kinds = calloc(all->count + 1, sizeof *all->kinds);
    all->roots = calloc(all->root_count = self->node_count, sizeof(CUgraphNode));
    return all->from != NULL && all->to != NULL && all->kinds != NULL && all->roots != NULL &&
           ob_driver.cuGraphGetRootNodes(self->graph, all->roots, &all->root_count) == CUDA_SUCCESS &&
           (all->count == 0 ||
            ob_driver.cuGraphGetEdges_v2(self->graph, all->from, all->to, all->kinds, &all->count) == CUDA_SUCCESS);
}

/* An edge that let a kernel start early becomes an ordinary one. */
static bool reroute(const instrumented *self, const edges *all, const ob_table *timed_by_node)
{
    static const CUgraphEdgeData ordinary;
    bool is_done = true;
    for (size_t i = 0; is_done && i < all->count; i++) {
        const CUgraphEdgeData *kind = memcmp(&all->kinds[i], &ordinary, sizeof ordinary) != 0 ? &all->kinds[i] : NULL;
        CUgraphNode ends[] = {mark_of(timed_by_node, all->from[i], 1), mark_of(timed_by_node, all->to[i], 0)};
        is_done =
            ob_driver.cuGraphRemoveDependencies_v2(self->graph, &all->from[i], &all->to[i], kind, 1) == CUDA_SUCCESS &&
            add_edge(self, ends[0], ends[1]);
    }
    for (size_t i = 0; is_done && i < all->root_count; i++)
        is_done = add_edge(self, self->timed[0].marks[1], mark_of(timed_by_node, all->roots[i], 0));
    return is_done;
}

/* The driver wants every unused byte to be zero. */
static CUgraphNodeParams recording_of(CUevent event)
{
    CUgraphNodeParams node;
    memset(&node, 0, sizeof node);
    node.type = CU_GRAPH_NODE_TYPE_EVENT_RECORD;
    node.eventRecord.event = event;
    return node;
}

static bool add_marks(const instrumented *self, timed_node *timed, ob_table *timed_by_node)
{
    for (int side = 0; side < 2; side++) {
        CUgraphNodeParams mark = recording_of(timed->events[side]);
        if (ob_driver.cuGraphAddNode_v2(&timed->marks[side], self->graph, NULL, NULL, 0, &mark) != CUDA_SUCCESS)
            return false;
    }
    if (timed->node == NULL)
        return add_edge(self, timed->marks[0], timed->marks[1]);
    return add_edge(self, timed->marks[0], timed->node) && add_edge(self, timed->node, timed->marks[1]) &&
           ob_table_put(timed_by_node, ob_handle_of(timed->node), timed);
}

static bool instantiate(instrumented *self)
{
    edges all = {0};
    ob_table timed_by_node = {0};
    bool is_done = list_edges(self, &all);
    for (size_t i = 0; is_done && i < self->timed_count; i++)
        is_done = add_marks(self, &self->timed[i], &timed_by_node);
    CUgraphExec made;
    is_done = is_done && reroute(self, &all, &timed_by_node) &&
              ob_driver.cuGraphInstantiateWithFlags(&made, self->graph, self->flags) == CUDA_SUCCESS;
    self->executable = is_done ? made : NULL;
    ob_table_clear(&timed_by_node, NULL);
    free(all.from);
    free(all.to);
    free(all.kinds);
    free(all.roots);
    return is_done;
}

/* Each launch has events of its own, since an earlier one's may not have been read yet. */
static bool renew_events(const instrumented *self)
{
    for (const timed_node *each = self->timed; each < self->timed + self->timed_count; each++)
        for (int side = 0; side < 2; side++) {
            CUgraphNodeParams mark = recording_of(each->events[side]);
            if (unwatched.cuGraphExecNodeSetParams(self->executable, each->marks[side], &mark) != CUDA_SUCCESS)
                return false;
        }
    return true;
}

/* Launches of one executable graph never overlap, even in two streams. Uploads take their turn among them, and so keep
 * this launch in line. */
static bool launch_in_turn(const instrumented *self, CUstream stream, CUresult (*launch)(CUgraphExec, CUstream))
{
    if (ob_driver.cuGraphUpload(self->original, stream) != CUDA_SUCCESS ||
        launch(self->executable, stream) != CUDA_SUCCESS)
        return false;
    ob_driver.cuGraphUpload(self->original, stream);
    return true;
}

static bool launch_copy(instrumented *self, CUstream stream, CUresult (*launch)(CUgraphExec, CUstream))
{
    bool is_sound = self->timed != NULL || list_timed_nodes(self);
    size_t begun = 0;
    for (timed_node *each = self->timed; is_sound && begun < self->timed_count; each++, begun++)
        if ((each->timing = ob_event_timing_begin_node(stream, begun > 0 ? &each->record : NULL, each->events)) == NULL)
            break;
    bool is_launched = false;
    if (is_sound && begun == self->timed_count)
        is_sound = is_launched =
            (self->executable != NULL ? renew_events(self) : instantiate(self)) && launch_in_turn(self, stream, launch);
    for (size_t i = 0; i < begun; i++)
        ob_event_timing_end_node(self->timed[i].timing, is_launched);
    if (!is_sound)
        discard(self);
    return is_launched;
}

bool ob_instrumented_graph_launch(CUgraphExec executable, CUstream stream, CUresult (*launch)(CUgraphExec, CUstream))
{
    CUstreamCaptureMode mode = ob_driver_relax_mode();
    pthread_mutex_lock(&lock);
    instrumented *found = ob_table_get(&by_original, ob_handle_of(executable));
    bool is_launched =
        found != NULL && found->context == ob_call_current()->context && launch_copy(found, stream, launch);
    pthread_mutex_unlock(&lock);
    ob_driver_restore_mode(mode);
    return is_launched;
}
