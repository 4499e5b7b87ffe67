/* Pinned and registered host memory. It is plain memory of the client's until its address escapes to the device. */
#pragma once

#include "client/memory/escape.h"

/* Registered ranges that other processes may write too. */
extern size_t ob_shared_mapping_ranges;

/* Shares each host range that these bytes point into: they are on their way to device code. */
CUresult ob_host_memory_scan(ob_thread *thread, const void *bytes, size_t size);

/* The same for a launch's parameters. */
CUresult ob_host_memory_scan_launch(ob_thread *thread, const void *parameters, size_t size);

/* The same for a long upload, which is posted between these two, so that the link's threads do part of it. */
typedef struct ob_host_scan {
    ob_escape_search search;
    ob_buffer found;
    bool is_shared; /* with those threads, so that little is left of it once the bytes have been sent */
} ob_host_scan;

void ob_host_memory_begin_scan(ob_thread *thread, const void *bytes, size_t size, ob_host_scan *scan);
CUresult ob_host_memory_end_scan(ob_thread *thread, ob_host_scan *scan, bool was_posted);

/* Pinned or managed memory of the current context, which is usable. */
CUresult ob_host_memory_allocate(ob_thread *thread, size_t size, ob_range_kind kind, unsigned flags, uint64_t *base);

/* The session of this call has a new context, and so may now need the host memory that others have made. */
void ob_host_memory_welcome(ob_thread *thread);

/* Frees the memory of that `kind` that was allocated at `base`. */
CUresult ob_host_memory_free(ob_thread *thread, uint64_t base, ob_range_kind kind);
