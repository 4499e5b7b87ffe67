/* Learn when memory goes away, and keep registrations of it no longer than that. Link with -loutboard_memory.
 * Every function is thread-safe. docs/reference/memory-events.md says what each source of events can see. */
#pragma once

#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

#ifdef __cplusplus
extern "C" {
#endif
#pragma GCC visibility push(default)

typedef enum ob_memory_event_kind {
    OB_MEMORY_UNMAPPING,  /* a hooked call is about to unmap, move or discard the range */
    OB_MEMORY_UNMAPPED,   /* the kernel reports that watched memory is unmapped, moved or discarded */
    OB_MEMORY_CUDA_FREE,  /* a hooked call is about to free this CUDA allocation, or to queue its freeing */
    OB_MEMORY_CUDA_RESET, /* a hooked call is about to destroy a context; the range is the whole address space */
} ob_memory_event_kind;

/* Later versions may add kinds and fields. */
typedef struct ob_memory_event {
    ob_memory_event_kind kind;
    uintptr_t address;
    size_t size;
    const char *cause; /* the function's name, or "kernel"; never freed */
} ob_memory_event;

/* Handlers run one at a time, on the releasing thread or on a thread of the library's. A release waits for them, maybe
 * inside the allocator: so a handler must not allocate, free, unmap, call this library, or wait for a thread that may.
 */
typedef void ob_memory_handler(const ob_memory_event *event, void *context);

/* False if memory ran out. A forked child starts with no subscribers and no watches. */
bool ob_memory_subscribe(ob_memory_handler *handler, void *context);
/* Once this returns, the handler is not running and is not called again. */
void ob_memory_unsubscribe(ob_memory_handler *handler, void *context);

/* Hooks the releasing calls of every library, present and future, for the life of the process. Call it before the first
 * CUDA call. False if some call could not be hooked. */
bool ob_memory_install_hooks(void);

/* Has the kernel report releases of the mappings that hold this range, whoever makes it, for as long as they last.
 * False if that cannot be promised. */
bool ob_memory_watch(const void *address, size_t size);
/* Waits until the handlers have seen every release of watched memory that has begun. False if the watches are lost. */
bool ob_memory_settle(void);

typedef struct ob_memory_cache ob_memory_cache;
typedef struct ob_memory_region ob_memory_region;

/* A promise that the program puts no guard (MADV_GUARD_INSTALL, Linux 6.13) on a registered buffer, unless through the
 * hooks. Without it, a kernel that has guards lets only a process with CAP_SYS_ADMIN keep registrations. */
enum { OB_MEMORY_CACHE_NO_GUARDS = 1 };

/* These two structs only ever grow at their end. Set `struct_size` to their sizeof, and zero what you do not use. */

/* The two functions run on the threads that call the cache, with no lock held. */
typedef struct ob_memory_cache_options {
    size_t struct_size;
    void *(*register_pages)(void *context, void *address, size_t size); /* returns a handle, or null on failure */
    void (*deregister)(void *context, void *handle);
    void *context;
    size_t max_regions, max_bytes; /* past either, the idle regions that were used longest ago are deregistered */
    uint64_t flags;
} ob_memory_cache_options;

typedef struct ob_memory_cache_counts {
    size_t struct_size;
    uint64_t hits, misses;
    uint64_t unwatched;   /* misses that could not be kept */
    uint64_t invalidated; /* regions whose memory went away */
} ob_memory_cache_counts;

/* Null if memory ran out, a function is missing, or `options` has a wrong size or sets what a later version added. */
ob_memory_cache *ob_memory_cache_create(const ob_memory_cache_options *options);
/* Every region must have been released. */
void ob_memory_cache_destroy(ob_memory_cache *cache);

/* A registration of the pages that are at this range now. Null if the range is empty or cannot be registered. */
ob_memory_region *ob_memory_cache_acquire(ob_memory_cache *cache, const void *address, size_t size);
void ob_memory_cache_release(ob_memory_cache *cache, ob_memory_region *region);
void *ob_memory_region_handle(const ob_memory_region *region);
/* False if `counts` has a wrong size. */
bool ob_memory_cache_count(ob_memory_cache *cache, ob_memory_cache_counts *counts);

#pragma GCC visibility pop
#ifdef __cplusplus
}
#endif
