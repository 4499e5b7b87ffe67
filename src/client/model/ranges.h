/* The allocations that the driver knows of, by address. The caller holds the client's lock. */
#pragma once

#include "client/model/context.h"

typedef enum ob_range_kind {
    OB_RANGE_DEVICE,     /* a whole allocation: a copy that runs past it is an error */
    OB_RANGE_PART,       /* device memory whose neighbours may be part of the same thing: a variable, a mapping */
    OB_RANGE_PINNED,     /* host memory that we allocated */
    OB_RANGE_REGISTERED, /* host memory of the program's */
    OB_RANGE_MANAGED,
} ob_range_kind;

/* What one session has of a range of host memory. */
typedef struct ob_range_use {
    ob_context *context;                /* in which its worker keeps the mirror; may be null */
    _Atomic uint32_t mirror;            /* its id, or zero for none. A thread that sends may give it one */
    _Atomic bool is_out_of_reach;       /* it can have none */
    _Atomic bool is_opening;            /* a call is giving it one; changes only while escapes are frozen */
    bool is_paged;                      /* the client has only the pages that the program touches */
    bool is_in_copies;                  /* it has been an end of one */
    bool is_in_uploads;                 /* the link may be reading it in place */
    _Atomic unsigned pending_downloads; /* that were queued while there was none */
    _Atomic unsigned unsent_downloads;  /* calls that are queuing those, while other ranges have mirrors */
} ob_range_use;

typedef struct ob_range {
    ob_node node;
    uint64_t base;
    size_t size;
    ob_range_kind kind;
    ob_session *session; /* that made it. Host memory serves the others too */
    ob_context *context; /* null for memory that belongs to no context */
    CUdevice device;
    unsigned flags;  /* of host memory, as it was allocated or registered */
    uint64_t serial; /* never used twice */
    bool sync_memops;
    bool frees_surely;                 /* pool memory that cuMemFreeAsync is known to accept */
    ob_handle pool;                    /* of host or managed memory that stands in for a pool's, */
    uint64_t in_pool;                  /* and the address of that */
    struct ob_arena *arena;            /* of pool memory that the client carved out, */
    struct ob_trail *trail;            /* and a hold on that of the stream that it was for */
    unsigned opens;                    /* of another process's memory */
    bool is_watched;                   /* see memory/escape.h */
    bool is_for_kernels;               /* the program has asked for it to be mapped */
    bool is_ours;                      /* pinned or managed memory that the client mapped for this range alone */
    bool is_drivers;                   /* managed memory that is the driver's own on the server */
    bool is_anonymous;                 /* registered memory that is private, and of no file */
    bool is_shared_mapping;            /* registered memory that other processes may have mapped */
    void (*let_go)(struct ob_range *); /* if not null, called when the record dies */
    struct ob_advice *advice;          /* for each page of managed memory, or null */
    ob_range_use uses[OB_MAX_SERVERS];
} ob_range;

static inline bool ob_range_is_host(const ob_range *range)
{
    return range->kind == OB_RANGE_PINNED || range->kind == OB_RANGE_REGISTERED;
}

/* Whether the program's threads can touch it. Kernels then reach it through a mirror: see memory/mirror.h. */
static inline bool ob_range_is_on_client(const ob_range *range)
{
    return ob_range_is_host(range) || range->kind == OB_RANGE_MANAGED;
}

static inline ob_range_use *ob_range_use_by(const ob_thread *thread, const ob_range *range)
{
    return (ob_range_use *)&range->uses[thread->session->number];
}

static inline bool ob_range_has_mirror(const ob_thread *thread, const ob_range *range)
{
    return ob_range_use_by(thread, range)->mirror != 0;
}

static inline bool ob_range_lacks_mirror(const ob_thread *thread, const ob_range *range)
{
    return ob_range_is_on_client(range) && !ob_range_has_mirror(thread, range);
}

extern _Atomic size_t ob_ranges_on_client;

/* Whether any does. Needs no lock. */
static inline bool ob_ranges_lack_mirrors(const ob_session *session)
{
    return ob_ranges_on_client > session->model->mirror_count;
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
ob_range *ob_range_add(const ob_thread *thread, uint64_t base, size_t size, ob_range_kind kind, ob_context *context,
                       ob_node *owner);

/* The same for device memory, which must first be clear of the program's own addresses. */
CUresult ob_range_add_device(const ob_thread *thread, uint64_t base, size_t size, ob_range_kind kind,
                             ob_context *context, ob_node *owner, ob_range **range);

void ob_range_remove(ob_range *range);

/* The range that holds `address`, or null. */
ob_range *ob_range_at(uint64_t address);

/* The first range that ends after `address`, or null. */
ob_range *ob_range_from(uint64_t address);

/* Whether the worker is known to have memory at all of these addresses. */
bool ob_ranges_cover(const ob_thread *thread, uint64_t address, size_t size);

/* A call that waits lets another thread be given the address that it frees. So take the serial of the range that starts
 * there (zero for none) before the call, and find the range by it afterwards (null for none). */
uint64_t ob_memory_serial(CUdeviceptr base);
ob_range *ob_memory_with_serial(CUdeviceptr base, uint64_t serial);
void ob_memory_forget(CUdeviceptr base, uint64_t serial);
