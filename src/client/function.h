/* Functions, and the kernels that stand for one function in each context. The caller holds the session's lock. */
#pragma once

#include "client/context.h"

typedef struct ob_function {
    ob_node node; /* owned by its kernel if that is known, else by its module */
    char *name;
    bool described;
    uint64_t life; /* of the context in which a kernel stands for it */
    CUdevice device;

    ob_attributes attributes; /* as a launch sees them */
    uint32_t overridden;      /* a bit for each that was set on the function itself, and so beats the kernel's */
    uint64_t preference;      /* the cache configuration plus one, once that was set */
    bool has_own_preference;
    uint64_t settings; /* a hash of all the above */

    ob_parameter *parameters;
    unsigned parameter_count;
    size_t parameters_size;

    bool launched;        /* so it is loaded, and fits the device */
    uint64_t launched_in; /* the life of the context of its last launch: in another it may not exist */
    size_t packed_size;   /* of the `extra` buffer that it was last launched with, plus one */

    struct ob_old_launch *old_launch; /* see old_launch.c */
} ob_function;

typedef struct ob_library {
    ob_node node; /* owns its kernels, modules and variables */
    bool has_modules;
} ob_library;

/* Records for handles that the worker returned; nulls among them are passed over. */
bool ob_module_record(CUmodule module, ob_node *owner);
CUresult ob_function_record_all(const CUfunction *functions, size_t count, ob_node *module);
CUresult ob_kernel_record_all(const CUkernel *kernels, size_t count, ob_node *library);

/* The described function that `handle` names. For a kernel, its function in the context of this call. */
CUresult ob_function_resolve(ob_thread *thread, CUfunction handle, ob_function **function);

/* Lays out a launch's `kernelParams` in the thread's scratch buffer, or finds the buffer in `extra`. */
CUresult ob_function_pack(ob_thread *thread, const ob_function *function, void *const *parameters, void *const *extra,
                          const void **bytes, size_t *size, bool *packed);
