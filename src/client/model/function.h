/* Functions, and the kernels that stand for one function in each context. The caller holds the client's lock. */
#pragma once

#include "client/model/context.h"
#include "client/session/records.h"

typedef struct ob_occupancy {
    uint64_t life, settings;
    size_t shared_bytes;
    int block_size;
    unsigned flags;
    int blocks;
} ob_occupancy;

typedef struct ob_function {
    ob_node node; /* owned by its kernel if that is known, else by its module */
    char *name;
    bool described;
    uint64_t life;     /* of the context that it was looked up in, or in which a kernel stands for it */
    uint64_t identity; /* the same in every session, or else zero; see remembered.h */
    CUdevice device;

    ob_attributes attributes; /* as a launch sees them */
    uint32_t overridden;      /* a bit for each that was set on the function itself, and so beats the kernel's */
    uint64_t preference;      /* the cache configuration plus one, once that was set */
    bool has_own_preference;
    uint64_t settings; /* a hash of all the above */

    ob_parameter *parameters;
    unsigned parameter_count;
    size_t parameters_size;

    uint64_t launched_in; /* the life of the context of its last launch, or zero: in another it may not exist */
    size_t packed_size;   /* of the `extra` buffer that it was last launched with, plus one */

    ob_occupancy last_occupancy;
    struct ob_old_launch *old_launch; /* see old_launch.c */
} ob_function;

/* A library, which owns its kernels, modules and variables, or a module. */
typedef struct ob_code {
    ob_node node;
    uint64_t identity;  /* a hash of its images and options, or zero; see remembered.h */
    ob_table names;     /* see lookup.c */
    bool has_strangers; /* the program may hold kernels or functions of it that it did not look up by name */
    bool has_modules, has_managed_variable;
    struct ob_cubin *cubin;           /* if it was read: see kernel/prediction.h */
    struct ob_library_copies *copies; /* on other servers: see kernel/library.h */
    unsigned look_ups_under_way;
    bool is_foreseen;       /* its kernels have been described ahead */
    unsigned sweep;         /* how many look-ups have waited in a row, */
    uint64_t sweep_since;   /* with no work queued after this */
    bool was_searched;      /* for a variable */
    uint64_t variable_name; /* if not zero, the hash of the name of: */
    ob_variable variable;
} ob_code;

/* `code` may be null. */
void ob_code_admit_strangers(ob_code *code);

/* Records for handles that the worker knows; nulls among them are passed over. `kind` is that of a library or a module
 * that was loaded just now. */
bool ob_code_record(int kind, ob_handle handle, ob_node *owner, uint64_t identity);
bool ob_module_record(CUmodule module, ob_node *owner); /* of one that was found some other way */
CUresult ob_function_record_all(const CUfunction *functions, size_t count, ob_node *module);
CUresult ob_kernel_record_all(const CUkernel *kernels, size_t count, ob_node *library);

OB_INLINE bool ob_function_is_described(const ob_node *node)
{
    return node != NULL && node->kind == OB_HANDLE_CUfunction && ((const ob_function *)node)->described;
}

/* The slow part of `ob_function_resolve`. `node` is the handle's record, or null. */
CUresult ob_function_resolve_record(ob_thread *thread, CUfunction handle, ob_node *node, ob_function **function);

/* The described function that `handle` names. For a kernel, its function in the context of this call. */
OB_INLINE CUresult ob_function_resolve(ob_thread *thread, CUfunction handle, ob_function **function)
{
    ob_node *node = ob_registry_find(&ob_records, ob_handle_of(handle));
    *function = (ob_function *)node;
    return ob_function_is_described(node) ? CUDA_SUCCESS : ob_function_resolve_record(thread, handle, node, function);
}

/* Lays out a launch's `kernelParams` in the thread's scratch buffer, or finds the buffer in `extra`. */
CUresult ob_function_pack(ob_thread *thread, const ob_function *function, void *const *parameters, void *const *extra,
                          const void **bytes, size_t *size, bool *packed);
