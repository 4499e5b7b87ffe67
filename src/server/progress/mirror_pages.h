/* Where the mirrors are, and the pages under them. Two mirrors may share a page, but no byte. Never calls the driver.
 */
#pragma once

#include "protocol/cuda/types.h"

typedef struct ob_mirror_span {
    uint32_t id;
    uint64_t start;
    size_t size;
    bool is_drivers; /* the driver mapped it, and will unmap it */
    unsigned flags;  /* of ob_mirror_flag */
} ob_mirror_span;

/* Records the span and, unless it is the driver's, maps zeros there. CUDA_ERROR_ALREADY_MAPPED: the worker has
 * something else at those addresses. CUDA_ERROR_OUT_OF_MEMORY may be the key's limit on host memory. */
CUresult ob_mirror_pages_add(ob_mirror_span span);

bool ob_mirror_pages_find(uint32_t id, ob_mirror_span *span);
/* The first that ends above the address. */
bool ob_mirror_pages_next(uint64_t address, ob_mirror_span *span);

bool ob_mirror_pages_overlap(uint64_t start, size_t size);
void ob_mirror_pages_remove(uint32_t id);

/* Whether any mirror is of the driver's managed memory. */
bool ob_mirror_pages_have_managed(void);
