/* The test driver's inside: objects, the lock, devices and contexts. It stands in for NVIDIA's libcuda.so.1.
 *
 * To add a topic, add a .c file here and spell each entry point by its exported name (cuMemAlloc_v2). The build derives
 * the per-thread variants and cuGetProcAddress's table from those definitions. One lock guards everything: entry points
 * take it with TD_ENTER, and every td_ function expects it held unless it says otherwise. */
#pragma once

#include <cuda.h>
#include <pthread.h>
#include <stdbool.h>
#include <stdint.h>
#include <stdlib.h>
#include <string.h>
#include <sys/queue.h>

#include "base/compiler.h"

#define TD_TRY(call)                                                                                                   \
    do {                                                                                                               \
        CUresult failure = (call);                                                                                     \
        if (failure != CUDA_SUCCESS)                                                                                   \
            return failure;                                                                                            \
    } while (0)
#define TD_REQUIRE(condition, error) TD_TRY((condition) ? CUDA_SUCCESS : (error))
#define TD_VALID(condition) TD_REQUIRE(condition, CUDA_ERROR_INVALID_VALUE)

/* Holds the lock until the enclosing block ends. */
#define TD_LOCKED() int td_guard __attribute__((cleanup(td_unlock_guard), unused)) = td_lock()
#define TD_ENTER()                                                                                                     \
    TD_LOCKED();                                                                                                       \
    TD_TRY(td_check_ready())
/* Also declares `context` as the thread's current one, and fails if its device has faulted. */
#define TD_ENTER_CONTEXT(context)                                                                                      \
    TD_ENTER();                                                                                                        \
    CUcontext context = NULL;                                                                                          \
    TD_TRY(td_context_resolve(&(context)));                                                                            \
    TD_TRY((context)->device->fault)
/* Also declares `device` as the one numbered `ordinal`. */
#define TD_ENTER_DEVICE(device, ordinal)                                                                               \
    TD_ENTER();                                                                                                        \
    td_device *device; /* NOLINT(bugprone-macro-parentheses): a declaration */                                         \
    TD_TRY(td_device_find(ordinal, &(device)))

/* ---- object.c ---- */

int td_lock(void);
void td_unlock(void);
void td_unlock_guard(const int *guard);
void td_sleep(pthread_cond_t *condition); /* gives up the lock meanwhile */

void *td_allocate(size_t size); /* zeroed; aborts when the host has no memory */
void *td_grow(void *array, size_t count, size_t element_size);
uint64_t td_next_id(void);
extern uint64_t td_latest_graph_launch; /* an id */

/* One static instance for each kind of handle. `release` frees the object, after its children have gone. */
typedef struct td_kind {
    void (*release)(void *object);
} td_kind;

/* The first member of everything that has a handle. An object dies with its owner. */
typedef struct td_object {
    const td_kind *kind;
    struct td_object *owner, *children, *next, *previous;
} td_object;

void *td_object_create(const td_kind *kind, size_t size, void *owner);
void *td_object_adopt(void *blank, const td_kind *kind, void *owner);
bool td_object_is(const void *handle, const td_kind *kind); /* safe on any value */
void td_object_destroy(void *handle);
void td_object_destroy_children(void *handle);
void *td_object_next(void *owner, void *previous, const td_kind *kind);
#define TD_FOR_CHILDREN(type, child, owner, kind)                                                                      \
    for (type child = td_object_next(owner, NULL, kind); (child) != NULL; (child) = td_object_next(owner, child, kind))

/* ---- init.c ---- */

extern _Thread_local bool td_in_host_function;
extern _Thread_local bool td_per_thread_default; /* inside a _ptsz or _ptds variant */
extern bool td_any_kernel;
extern int td_launch_microseconds;
CUresult td_check_started(void);
CUresult td_check_ready(void); /* also waits while the process is locked for a checkpoint */
int td_setting(const char *name, int fallback, int highest); /* -1, and a message, if it is out of range */
int td_driver_version(void);

/* ---- checkpoint.c ---- */

void td_checkpoint_await_unlock(void);

/* ---- core_dump.c ---- */

void td_core_dump_write(unsigned context_flags); /* if one was asked for; then it may abort */

/* ---- tools.c ---- */

void td_log_error(const char *message);

/* ---- device.c, device_attributes.c ---- */

enum { TD_MAX_DEVICES = 8 };
#define TD_DEVICE_MEMORY ((size_t)81079 << 20)

typedef struct td_device {
    CUdevice ordinal;
    int slot; /* its place before CUDA_VISIBLE_DEVICES */
    size_t used_memory;
    CUresult fault; /* sticky */
    CUcontext primary;
    unsigned primary_references, primary_flags;
} td_device;

CUresult td_devices_discover(void);
CUresult td_device_find(CUdevice ordinal, td_device **device);
int td_device_attribute(const td_device *device, CUdevice_attribute attribute);

/* ---- context.c ---- */

/* Never freed, so that a thread's stack may outlive it. */
struct CUctx_st {
    td_object object;
    td_device *device;
    uint64_t id; /* changes when a primary context is reset */
    bool active;
    unsigned flags;
    size_t limits[CU_LIMIT_MAX];
    CUfunc_cache cache_config;
    CUcontext parent;         /* of a green context, which is only a view of this primary one */
    unsigned multiprocessors; /* of a green context */
    CUstream barrier;         /* new work waits for all that is in it */
    CUstream legacy_stream;
    uint64_t peers[TD_MAX_DEVICES];   /* the id of the context on each device that this one may reach */
    LIST_HEAD(, CUstream_st) streams; /* those that exist or still have work */
    LIST_HEAD(, CUstream_st) busy_streams;
};

/* Checks `*context`; null stands for the current one, and a green one for its parent. */
CUresult td_context_resolve(CUcontext *context);
CUcontext td_context_create(td_device *device);
CUcontext td_context_green(CUcontext context); /* `context`, or the current one for null, if it is green; else null */
