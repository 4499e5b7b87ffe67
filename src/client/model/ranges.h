/* The allocations that the driver knows of, by address. The caller holds the session's lock. */
#pragma once

#include "client/model/context.h"

typedef enum ob_range_kind {
    OB_RANGE_DEVICE,     /* a whole allocation: a copy that runs past it is an error */
    OB_RANGE_PART,       /* device memory whose neighbours may be part of the same thing: a variable, a mapping */
    OB_RANGE_PINNED,     /* host memory that we allocated */
    OB_RANGE_REGISTERED, /* host memory of the program's */
    OB_RANGE_MANAGED,
} ob_range_kind;

typedef struct ob_range {
    ob_node node;
    uint64_t base;
    size_t size;
    ob_range_kind kind;
    ob_context *context; /* null for memory that belongs to no context */
    CUdevice device;
    unsigned flags;  /* of host memory, as it was allocated or registered */
    uint64_t serial; /* never used twice */
    bool sync_memops;
    bool frees_surely;                  /* pool memory that cuMemFreeAsync is known to accept */
    ob_handle pool;                     /* of host or managed memory that stands in for a pool's, */
    uint64_t in_pool;                   /* and the address of that */
    unsigned opens;                     /* of another process's memory */
    bool is_anonymous;                  /* registered memory that is private, and of no file */
    bool is_shared_mapping;             /* registered memory that other processes may have mapped */
    bool shared;                        /* host memory that the worker has a mirror of */
    _Atomic unsigned pending_downloads; /* into host memory that is not shared */
    void (*let_go)(struct ob_range *);  /* if not null, called when the record dies */
    uint32_t mirror;                    /* its id, while `shared` */
    struct ob_advice *advice;           /* for each page of managed memory, or null */
} ob_range;

static inline bool ob_range_is_host(const ob_range *range)
{
    return range->kind == OB_RANGE_PINNED || range->kind == OB_RANGE_REGISTERED;
}

static inline bool ob_range_is_read_only(const ob_range *range)
{
    return range != NULL && range->kind == OB_RANGE_REGISTERED && (range->flags & CU_MEMHOSTREGISTER_READ_ONLY);
}

static inline bool ob_range_holds(const ob_range *range, uint64_t address, size_t size)
{
    return address - range->base <= range->size && size <= range->size - (address - range->base);
}

/* A record that dies with `owner`, if that is not null. Any that it overlaps are stale, and go. Null when out of
 * memory. */
ob_range *ob_range_add(uint64_t base, size_t size, ob_range_kind kind, ob_context *context, ob_node *owner);

/* The same for device memory, which must first be clear of the program's own addresses. */
CUresult ob_range_add_device(uint64_t base, size_t size, ob_range_kind kind, ob_context *context, ob_node *owner,
                             ob_range **range);

void ob_range_remove(ob_range *range);

/* The range that holds `address`, or null. */
ob_range *ob_range_at(uint64_t address);

/* The first range that ends after `address`, or null. */
ob_range *ob_range_from(uint64_t address);

/* Whether the worker is known to have memory at all of these addresses. */
bool ob_ranges_cover(uint64_t address, size_t size);
