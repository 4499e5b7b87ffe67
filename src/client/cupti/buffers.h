/* The profiler lends buffers for activity records, and gets them back filled. These run its code, on its own threads.
 */
#pragma once

#include <cupti_activity.h>
#include <stdbool.h>

/* Any of those that we write. */
typedef union ob_cupti_record {
    CUpti_ActivityKind kind;
    CUpti_ActivityAPI call;
    CUpti_ActivityExternalCorrelation external;
    CUpti_ActivityKernel10 kernel;
    CUpti_ActivityMemcpy6 copy;
    CUpti_ActivityMemset4 memset;
} ob_cupti_record;

/* Puts them all in one buffer. Even with none it borrows one, since PyTorch flushes only while one is out. */
void ob_cupti_buffers_add(const ob_cupti_record *records, size_t count);

void ob_cupti_buffers_give_back(void);

/* Any thread may call this one. */
void ob_cupti_note_dropped(size_t records);
