/* What function.c and function_attributes.c share. */
#pragma once

#include "client/model/function.h"

typedef struct ob_kernel_on_device {
    bool described;
    uint64_t identity; /* as in ob_function */
    ob_attributes attributes;
    uint32_t set;        /* a bit for each attribute that the program has set */
    uint64_t preference; /* as in ob_function */
} ob_kernel_on_device;

typedef struct ob_kernel {
    ob_node node; /* owns its functions */
    char *name;
    ob_kernel_on_device devices[];
} ob_kernel;

/* Counts changes to any attribute, so that a description that raced with one is asked for again. */
extern uint64_t ob_attribute_changes;

void ob_function_rehash(ob_function *function);

/* Completes the record of a kernel or function that has just been looked up in `context` for the first time. */
CUresult ob_function_record_found(const ob_thread *thread, const ob_found *found, const ob_parameter *parameters,
                                  const char *name, const ob_context *context, uint64_t identity);
