/* Commands about host memory that kernels can reach. The bytes themselves travel as MIRROR messages and notices. */
#pragma once

#include <inttypes.h>

#include "base/clock.h"
#include "protocol/cuda/types.h"

/* The subject of a MIRROR message or notice. */
typedef enum ob_mirror_subject {
    OB_MIRROR_DIFF, /* the body is one, as in mirror/diff.h */
    OB_MIRROR_BUSY, /* kernels may be running: keep looking for changes */
    OB_MIRROR_IDLE,
    OB_MIRROR_PAGES,      /* to the worker, any number of ob_page_request; to the client, an ob_page_reply */
    OB_MIRROR_PAGE_BYTES, /* follows a reply that has any. detail: whether packed */
    OB_MIRROR_OPEN,    /* to the worker, an ob_mirror_opening, one at a time; to the client, its result as the code */
    OB_MIRROR_IN_TURN, /* what follows waits until the commands before it have been run, or for OB_MIRROR_PATIENCE */
    OB_MIRROR_PACKED_DIFF, /* to the worker, as in mirror/packed_diff.h */
} ob_mirror_subject;

/* Short, because the driver may be waiting for the very change that is held back. */
#define OB_MIRROR_PATIENCE (20 * OB_MILLISECOND)

typedef enum ob_mirror_flag {
    OB_MIRROR_READ_ONLY = 1,
    OB_MIRROR_MANAGED = 2,
    OB_MIRROR_PAGED = 4, /* see mirror/pager.h */
} ob_mirror_flag;

/* What either end says when it finds that both have changed the same bytes. */
#define OB_COLLISION "the program and a kernel changed the same bytes at once, near %#" PRIx64
#define OB_MANAGED_COLLISION                                                                                           \
    OB_COLLISION                                                                                                       \
    " in managed memory, so an update was lost; concurrentManagedAccess is 0, so synchronize between the two"
#define OB_MAPPED_COLLISION                                                                                            \
    OB_COLLISION                                                                                                       \
    " in mapped memory; if those were atomic operations, an update was lost, as hostNativeAtomicSupported is 0"

/* An obMirrorOpen that must come before commands that are already queued. */
typedef struct ob_mirror_opening {
    uint32_t id, flags;
    uint64_t start, size;
    ob_handle context;
} ob_mirror_opening;

/* Maps zeros at the client's own address, and lets every device reach them. */
CUresult obMirrorOpen(uint32_t id, uint64_t start, size_t size, unsigned flags);

/* For a __managed__ variable, or a mapping or pool of host memory, which the driver has already. */
CUresult obMirrorAdopt(uint32_t id, uint64_t start, size_t size);

/* The last changes arrive before the answer. */
CUresult obMirrorClose(const uint32_t *ids, size_t count);

/* Closes one when the client has all its changes. */
CUresult obMirrorDrop(uint32_t id);

/* Whole pages of the driver's managed memory, with a paged mirror. CUDA_ERROR_NOT_SUPPORTED: the driver's own will not
 * do. */
CUresult obManagedAllocate(CUdeviceptr *address, size_t size, uint32_t id);

/* Its mirror is closed. */
CUresult obManagedFree(CUdeviceptr address);

/* Hints about such memory. The client has checked them, so a refusal by the driver is no error. */
CUresult obManagedAdvise(CUdeviceptr address, size_t size, CUmem_advise advice, CUdevice device);
CUresult obManagedPrefetch(CUdeviceptr address, size_t size, CUdevice device, CUstream stream);
