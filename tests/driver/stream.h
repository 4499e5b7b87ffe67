/* Work, and the streams, captures and graphs that carry it. */
#pragma once

#include "cpu/code.h"
#include "driver.h"

/* Also declares `stream` as what `handle` means, and fails if its device has faulted. */
#define TD_ENTER_STREAM(stream, handle)                                                                                \
    TD_ENTER();                                                                                                        \
    CUstream stream = NULL;                                                                                            \
    TD_TRY(td_stream_resolve(handle, &(stream)));                                                                      \
    TD_TRY((stream)->context->device->fault)

enum { TD_GREATEST_PRIORITY = -5 };

typedef struct td_box {
    char *start;
    size_t row_pitch, slice_pitch;
    bool pageable; /* when the work was made */
} td_box;

/* One step of a stream or node of a graph. It owns nothing, so it is copied as bytes and freed with free. */
typedef struct td_work {
    /* Runs on the stream's thread, without the lock; null does nothing. An error faults the device. */
    CUresult (*run)(const struct td_work *work, CUstream stream);
    CUgraphNodeType type;
    bool runs_after_fault;
    union {
        struct {
            CUfunction function;
            const td_code *code;
            td_shape grid, block;
            unsigned shared_bytes;
        } kernel;
        struct {
            td_box to, from; /* a null `from.start` means the payload */
            size_t width, height, depth;
        } copy;
        CUDA_MEMSET_NODE_PARAMS fill;
        CUDA_HOST_NODE_PARAMS host;
        struct {
            CUstreamCallback function;
            CUstream handle;
            void *data;
        } callback;
        struct {
            void *address;
            uint64_t value;
            unsigned size, flags;
        } word;
        struct {
            CUevent event;
            uint64_t id;
        } record;
    };
    size_t payload_size;
    unsigned char payload[]; /* a kernel's parameters, or staged bytes */
} td_work;

/* The moment when `stream` has finished `count` steps. A null stream is the distant past. */
typedef struct td_point {
    CUstream stream;
    uint64_t count;
} td_point;

typedef struct td_nodes {
    CUgraphNode *items;
    size_t count;
} td_nodes;

typedef struct td_capture td_capture;

/* Never freed, and counts on when it is used again, so that points stay valid. */
struct CUstream_st {
    td_object object;
    CUcontext context;
    CUcontext green;
    LIST_ENTRY(CUstream_st) in_context, among_busy;
    STAILQ_ENTRY(CUstream_st) among_retired;
    uint64_t id;
    unsigned flags;
    int priority;
    CUsynchronizationPolicy policy;
    uint64_t per_thread_owner; /* set only in a thread's own default stream */
    bool destroyed, has_thread;
    bool is_scratch; /* the driver's own, whose capture no call of the program's may notice */
    struct td_step *first, *last;
    uint64_t submitted, finished;
    pthread_cond_t more_work;
    td_capture *capture;
    td_nodes capture_tails; /* what the next captured node depends on */
};

/* ---- queue.c ---- */

td_work *td_work_create(CUgraphNodeType type, CUresult (*run)(const td_work *, CUstream), size_t payload_size);
td_work *td_work_clone(const td_work *work);

/* Takes `work`, and queues or captures it. Blocks while the queue is full. */
CUresult td_stream_submit(CUstream stream, td_work *work);
CUresult td_stream_submit_after(CUstream stream, td_work *work, td_point after);
td_point td_stream_end(CUstream stream);
bool td_point_reached(td_point point);
void td_point_wait(td_point point);
CUresult td_stream_drain(CUstream stream); /* these two return the device's fault */
CUresult td_context_drain(CUcontext context);
bool td_streams_ordered(CUstream a, CUstream b); /* the legacy stream and a blocking one */

/* ---- stream.c ---- */

CUstream td_stream_create(CUcontext context, unsigned flags, int priority);
void td_stream_retire(CUstream stream); /* a destroyed one */
CUresult td_stream_resolve(CUstream handle, CUstream *stream);

/* ---- launch.c ---- */

/* Checks a launch and copies its parameters. */
CUresult td_work_for_launch(CUcontext context, const CUlaunchConfig *config, CUfunction function, void **parameters,
                            void **extra, td_work **result);

/* ---- capture.c ---- */

CUresult td_capture_add(CUstream stream, td_work *work);
CUresult td_capture_refuse(CUstream stream);           /* for a call that no capture allows on this stream */
CUresult td_capture_refuse_context(CUcontext context); /* for a call that waits for every stream */
CUresult td_capture_refuse_unsafe(void);               /* for a call that the capture mode may forbid */
CUresult td_capture_refuse_event(uint64_t capture_id);
void td_capture_leave(CUstream stream);
CUresult td_capture_mark(CUstream stream, uint64_t *capture_id, td_nodes *nodes);
CUresult td_capture_join(CUstream stream, uint64_t capture_id, const td_nodes *nodes);

/* ---- graph.c ---- */

typedef struct td_graph_heap td_graph_heap;

struct CUgraph_st {
    td_object object; /* owned by the node that embeds it, if one does */
    td_nodes nodes;
    CUuserObject *references;
    size_t reference_count;
    td_graph_heap *heap;
};

struct CUgraphNode_st {
    td_object object;
    td_work *work;            /* for the types that a launch queues as they are; else it does nothing */
    CUgraphNodeParams params; /* for the rest */
    CUgraph bodies[4];        /* a child graph, or those of a conditional node */
    td_nodes dependencies;
    uint64_t id, original; /* its own, and that of the node that it is a clone of */
    bool disabled;
    int pageable_ends; /* of a copy that was given its parameters: 1 for the source, 2 for the target */
    CUlaunchAttributeValue priority;
    CUmemAccessDesc accesses[TD_MAX_DEVICES]; /* of an allocation */
    void **pointers;                          /* what a getter has handed out */
};

struct CUgraphExec_st {
    td_object object;
    CUgraph graph; /* a clone */
    cuuint64_t flags;
    td_point last_launch;
};

extern const td_kind td_graph_kind, td_node_kind, td_graph_exec_kind;
bool td_nodes_contain(const td_nodes *nodes, CUgraphNode node);
void td_nodes_add(td_nodes *nodes, CUgraphNode node);
void td_nodes_merge(td_nodes *nodes, const td_nodes *more);
void td_nodes_clear(td_nodes *nodes);
CUgraph td_graph_create(void);
CUgraphNode td_graph_add(CUgraph graph, td_work *work, const td_nodes *dependencies);
CUresult td_graph_take_nodes(CUgraph graph, const CUgraphNode *given, size_t count, td_nodes *nodes);
CUgraph td_graph_clone(CUgraph original, void *owner);
CUgraphNode td_graph_find_clone(CUgraph clone, CUgraphNode original);

/* ---- graph_exec.c, user_object.c ---- */

CUresult td_graph_update(CUgraph graph, CUgraph source, CUgraphExecUpdateResultInfo *info);
void td_graph_copy_references(CUgraph graph, CUgraph source); /* in place of its own; `source` may be null */
