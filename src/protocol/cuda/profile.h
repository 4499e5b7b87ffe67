/* Commands that have the worker time the program's kernels, copies and memsets. docs/internals/profiling.md tells how.
 */
#pragma once

#include "protocol/cuda/types.h"

enum {
    OB_MAX_KERNEL_NAME = 16384,          /* with its NUL; a longer one is cut */
    OB_MAX_KERNEL_NAME_BYTES = 64 << 20, /* of all in a session; further kernels have none */
};

/* The `code` of an OB_NOTICE_PROFILE. */
typedef enum ob_profile_notice {
    OB_PROFILE_WORK,  /* detail: how many records were lost since the last; body: ob_work_record, repeated */
    OB_PROFILE_NAME,  /* body: the next name, counting from 1, without its NUL */
    OB_PROFILE_CLOCK, /* subject: what obProfileClock was given; detail: the worker's time */
} ob_profile_notice;

typedef enum ob_work_kind { OB_WORK_KERNEL, OB_WORK_COPY, OB_WORK_MEMSET, OB_WORK_KINDS } ob_work_kind;

typedef enum ob_work_memory {
    OB_WORK_DEVICE,
    OB_WORK_HOST,
    OB_WORK_ARRAY,
    OB_WORK_PEER, /* another device's */
    OB_WORK_MEMORIES,
} ob_work_memory;

/* One kernel, copy or memset that has finished. */
typedef struct ob_work_record {
    int64_t start, end;   /* by the worker's ob_now */
    uint64_t bytes;       /* copied or set */
    uint32_t correlation; /* what obProfileCorrelate had given its thread */
    int32_t device;
    uint32_t context, stream; /* ids */
    uint32_t graph_node;      /* differs for each node of a graph */
    uint32_t name;            /* zero for none */
    uint32_t grid[3], block[3];
    uint32_t static_shared, dynamic_shared, local_bytes;
    uint32_t value; /* of a memset */
    uint32_t registers;
    uint8_t kind, from, to, unused;
} ob_work_record;

CUresult obProfileStart(void);
CUresult obProfileStop(void); /* work that is under way is still reported */

/* The work of this thread's next commands gets that number. With zero it is not timed. */
CUresult obProfileCorrelate(uint32_t correlation);

CUresult obProfileClock(int64_t asked_at);

/* Sends the records of finished work before its reply. If `is_forced`, gives up any that hold those back. */
CUresult obProfileFlush(int is_forced);

/* What the records call it. */
CUresult obProfileStreamId(CUstream stream, uint32_t *id);
