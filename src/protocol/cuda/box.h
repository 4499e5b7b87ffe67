/* Where the bytes of a box lie. Sizes that would overflow come out beyond every allocation. */
#pragma once

#include <stddef.h>

#include "protocol/cuda/pitched_copy.h"
#include "protocol/wire.h"

_Static_assert(sizeof(ob_box) == sizeof(CUDA_MEMCPY3D) && sizeof(ob_box) == sizeof(CUDA_MEMCPY3D_PEER) &&
                   offsetof(ob_box, to.context) == offsetof(CUDA_MEMCPY3D_PEER, dstContext) &&
                   offsetof(ob_box, width) == offsetof(CUDA_MEMCPY3D, WidthInBytes),
               "a box is laid out as the driver's structs are");

static inline size_t ob_box_product(size_t count, size_t size)
{
    return size != 0 && count != 0 ? ob_array_size(count, size) : 0;
}

static inline bool ob_box_is_empty(const ob_box *box)
{
    return box->width == 0 || box->height == 0 || box->depth == 0;
}

static inline size_t ob_box_size(const ob_box *box)
{
    return ob_box_product(ob_box_product(box->depth, box->height), box->width);
}

/* The members that CUDA_MEMCPY2D and CUDA_MEMCPY3D share, as initializers from either. */
#define OB_BOX_FLAT_END(end, from)                                                                                     \
    .end##XInBytes = (from).end##XInBytes, .end##Y = (from).end##Y, .end##MemoryType = (from).end##MemoryType,         \
    .end##Host = (from).end##Host, .end##Device = (from).end##Device, .end##Array = (from).end##Array,                 \
    .end##Pitch = (from).end##Pitch
#define OB_BOX_FLAT_MEMBERS(from)                                                                                      \
    OB_BOX_FLAT_END(src, from), OB_BOX_FLAT_END(dst, from), .WidthInBytes = (from).WidthInBytes, .Height = (from).Height

/* The rest are for an end that is not an array. */

/* cuda.h lets a pitch or a layer's height go unspecified. Where that matters, the least that is allowed stands in. */
static inline void ob_box_specify(const ob_box *box, ob_box_end *end)
{
    bool has_layers = box->depth > 1 || end->z > 0;
    if (end->pitch == 0 && (has_layers || box->height > 1 || end->y > 0))
        end->pitch = end->x + box->width;
    if (end->height == 0 && has_layers)
        end->height = end->y + box->height;
}

static inline uint64_t ob_box_base(const ob_box_end *end)
{
    return end->type == CU_MEMORYTYPE_HOST ? end->host : end->device;
}

static inline size_t ob_box_offset(const ob_box_end *end, size_t x, size_t y, size_t z)
{
    return ob_box_product(x, 1) + ob_box_product(y, end->pitch) +
           ob_box_product(z, ob_box_product(end->height, end->pitch));
}

/* The address of the first byte that is copied. */
static inline uint64_t ob_box_start(const ob_box_end *end)
{
    return ob_box_base(end) + ob_box_offset(end, end->x, end->y, end->z);
}

/* From there to just past the last. */
static inline size_t ob_box_span(const ob_box *box, const ob_box_end *end)
{
    return ob_box_is_empty(box) ? 0 : ob_box_offset(end, box->width, box->height - 1, box->depth - 1);
}
