/* Commands that load code and describe its kernels. */
#pragma once

#include "base/compiler.h"
#include "protocol/cuda/types.h"

enum { OB_MAX_PARAMETER_BYTES = 32768, OB_MAX_JIT_OPTIONS = 64, OB_MAX_JIT_LOG = 4 << 20, OB_MAX_NAME = 65536 };

typedef struct ob_attributes {
    uint32_t known;           /* a bit for each attribute */
    uint16_t takes_any_block; /* of a function: it is known to demand no exact block, as `.reqntid` does */
    uint16_t block_width;     /* or else, if not zero, it is known to take one row of this many threads */
    uint32_t cluster_size;    /* of a function: it is known to take clusters of up to this many blocks */
    int values[24];           /* with room, so that a newer CUDA does not change the signature of a look-up */
} ob_attributes;
_Static_assert(CU_FUNC_ATTRIBUTE_MAX <= OB_COUNT((ob_attributes){0}.values), "every attribute needs a place");

/* The blocks and the cluster that the worker tries, to fill in a function's attributes. */
enum { OB_ODD_BLOCK = 3, OB_PORTABLE_CLUSTER = 8, OB_FIRST_WITH_CLUSTERS = 90 };
static const uint16_t ob_usual_widths[] = {128, 256, 64, 32, 512, 1024};

typedef struct ob_parameter {
    uint16_t offset, size;
} ob_parameter;

static inline size_t ob_parameters_size(const ob_parameter *parameters, size_t count)
{
    size_t size = 0;
    for (size_t i = 0; i < count; i++)
        size = ob_max(size, (size_t)parameters[i].offset + parameters[i].size);
    return size;
}

/* For an option that points at a list, the option that gives its length; else CU_JIT_NUM_OPTIONS. */
static inline CUjit_option ob_jit_list_counter(CUjit_option option)
{
    switch (option) {
    case CU_JIT_GLOBAL_SYMBOL_NAMES:
    case CU_JIT_GLOBAL_SYMBOL_ADDRESSES:
        return CU_JIT_GLOBAL_SYMBOL_COUNT;
    case CU_JIT_REFERENCED_KERNEL_NAMES:
        return CU_JIT_REFERENCED_KERNEL_COUNT;
    case CU_JIT_REFERENCED_VARIABLE_NAMES:
        return CU_JIT_REFERENCED_VARIABLE_COUNT;
    default:
        return CU_JIT_NUM_OPTIONS;
    }
}

static inline bool ob_jit_option_is_list(CUjit_option option)
{
    return ob_jit_list_counter(option) != CU_JIT_NUM_OPTIONS;
}

static inline bool ob_jit_option_is_number(CUjit_option option)
{
    return (unsigned)option < CU_JIT_NUM_OPTIONS && option != CU_JIT_INFO_LOG_BUFFER &&
           option != CU_JIT_ERROR_LOG_BUFFER && !ob_jit_option_is_list(option);
}

/* JIT options without their pointers. Each log travels beside them, and so do the `symbols`: the entries of each list
 * that is not null, in order, a wire string for a name and a word for an address. A list's value says if it is there.
 */
typedef struct ob_jit_options {
    uint32_t count;
    uint32_t info_log_size, error_log_size, symbols_size;
    CUjit_option keys[OB_MAX_JIT_OPTIONS];
    uint64_t values[OB_MAX_JIT_OPTIONS];
} ob_jit_options;

/* The greatest length that any option states for `list`. */
static inline uint32_t ob_jit_list_length(const ob_jit_options *options, CUjit_option list)
{
    size_t length = 0;
    for (uint32_t i = 0; i < options->count; i++)
        if (options->keys[i] == ob_jit_list_counter(list))
            length = ob_max(length, (uint32_t)options->values[i]);
    return (uint32_t)length;
}

/* It has no padding, so two can be compared as bytes. */
typedef struct ob_found {
    ob_handle handle;   /* a library's kernel, or a module's function */
    ob_handle function; /* in the current context; zero if it was not described, and so is all below */
    ob_attributes of_kernel, of_function;
    unsigned count;         /* of its parameters */
    unsigned has_that_name; /* the driver calls it what it was looked up by */
} ob_found;

enum { OB_MAX_FOUND_PARAMETERS = 512 };

/* A kernel that was described ahead, as a look-up would describe it but with no handles. A list of these has each
 * one's parameters behind it, as a wire block. */
typedef struct ob_foreseen {
    uint64_t name_hash;
    ob_found found;
} ob_foreseen;

enum { OB_MAX_FORESEEN_BYTES = 128 << 10 };

/* `images` holds `count` images as wire blocks: the one to load, then any that were linked into it. A null block
 * is followed by the name of an image that came by obImageParcel. Exactly one of `module` and `library` is wanted.
 * If it has at most `most` kernels, the worker may load them at once, and lists them in `foreseen`. */
CUresult obLoad(const void *images, size_t size, unsigned count, ob_jit_options *options, const void *symbols,
                char *info_log, char *error_log, ob_handle *module, ob_handle *library, unsigned most,
                size_t *foreseen_size, uint8_t *foreseen);

/* `handle` is a function, or a kernel, which stands for its function in the current context. */
CUresult obDescribeFunction(ob_handle handle, ob_handle *function, ob_attributes *attributes, unsigned *count,
                            ob_parameter *parameters);
CUresult obDescribeKernel(CUkernel kernel, CUdevice device, ob_attributes *attributes);
CUresult obFunctionName(CUfunction function, int is_kernel, char *name);

/* obLoad, when the client knows that it succeeds and has picked the handle. No option has an output. The worker
 * remembers a success under `key`, unless that is zero. */
CUresult obLoadAgain(const void *images, size_t size, unsigned count, const ob_jit_options *options, int is_module,
                     ob_handle handle, uint64_t key);

/* `code` is a library or a module. The last three are as in obLoad. */
CUresult obLookUp(ob_handle code, const char *name, int describe_it, ob_found *found, ob_parameter *parameters,
                  unsigned most, size_t *foreseen_size, uint8_t *foreseen);

/* The same, when the client knows the answer and has picked the handles in it. `doubt` is zero if the answer was
 * remembered. For a predicted one, it is the key to remember if the driver gives another. */
CUresult obLookUpAgain(ob_handle code, const char *name, const ob_found *remembered,
                       const ob_parameter *remembered_parameters, unsigned count, uint64_t doubt);

typedef struct ob_variable {
    CUdeviceptr address;
    size_t size;
    uint32_t exists, is_managed;
} ob_variable;

typedef enum ob_variable_place { OB_VARIABLE_IN_MODULE, OB_VARIABLE_IN_LIBRARY, OB_VARIABLE_MANAGED } ob_variable_place;

/* That there is no such variable is an answer, and no failure. */
CUresult obFindVariable(CUmodule module, CUlibrary library, unsigned place, const char *name, ob_variable *found);

typedef struct ob_module_copy {
    ob_handle module;
    ob_variable variable;
} ob_module_copy;

enum { OB_MAX_MODULE_COPIES = 32 };

/* Loads one image, with no options, up to `*count` times, and finds the variable `name` in each module. It stops early
 * if they take much memory. */
CUresult obLoadCopies(const void *images, size_t size, const char *name, unsigned *count, ob_module_copy *copies);
