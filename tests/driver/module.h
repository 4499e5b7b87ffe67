/* Modules and libraries, and the functions and kernels in them. */
#pragma once

#include "cpu/code.h"
#include "driver.h"
#include "protocol/cubin.h"

typedef struct td_attributes {
    int values[CU_FUNC_ATTRIBUTE_MAX];
    bool set[CU_FUNC_ATTRIBUTE_MAX];
} td_attributes;

/* Read from PTX text. Another image has none that can be listed. */
typedef struct td_entries {
    unsigned count;
    char names[64][32];
    unsigned threads;        /* the `.reqntid` of them all, or zero */
    bool need_clusters;      /* by `.explicitcluster` */
    unsigned variable_count; /* arrays of bytes, which only a driver that packs makes */
    struct {
        char name[32];
        size_t size;
        bool is_managed;
    } variables[8];
} td_entries;

struct CUlib_st {
    td_object object; /* owns its kernels, and a module for each context */
    td_entries entries;
    ob_cubin *cubin; /* if the image has one for sm_90 */
};

struct CUmod_st {
    td_object object;
    CUcontext context;
    uint64_t context_id;
    CUlibrary library;
    td_entries entries;
    ob_cubin *cubin; /* the same, unless it is a library's */
};

struct CUkern_st {
    td_object object; /* owns a function for each context */
    const td_code *code;
    char *name;
    int registers;
    td_attributes attributes[TD_MAX_DEVICES];
};

struct CUfunc_st {
    td_object object;
    const td_code *code;
    char *name;
    int registers;
    CUmodule module;
    CUkernel kernel;
    td_attributes attributes;
    struct { /* see old_launch.c */
        unsigned block[3], shared_bytes;
        size_t size;
        unsigned char parameters[256];
    } old;
};

extern const td_kind td_function_kind, td_kernel_kind;

/* Accepts a function, or a kernel, which it loads into `context`. */
CUresult td_function_resolve(CUfunction handle, CUcontext context, CUfunction *function);
int td_function_attribute(CUfunction function, CUfunction_attribute attribute);
int td_resident_blocks(CUfunction function, size_t threads, size_t shared); /* on one multiprocessor */
