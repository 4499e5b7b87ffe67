/* Running programs on whichever libcuda.so.1 the process has. */
#pragma once

#include <stdatomic.h>

#include "program.h"

/* What lasts from one program to the next. */
typedef struct resources {
    CUcontext context;
    CUfunction fill, fill_through, add, stall, await_word;
    CUstream capturing;
    CUdeviceptr short_block; /* of SHORT_BLOCK_SIZE bytes, for invalid calls */
    CUdeviceptr one;         /* a word that holds it */
} resources;

enum { SHORT_BLOCK_SIZE = 1000 };

extern resources lasting;
extern uint8_t *addresses[MAX_BUFFERS];

/* Pinned words, one for each step, that start each program as zeros. The device sees the address of only the second. */
extern uint32_t *copied_flags, *mapped_flags;

/* Managed memory with room for an address for each step, or null. */
extern CUdeviceptr *address_slots;

void resources_set_up(void);                   /* on the last device; exits on failure, as does the next */
void resources_provide(const program *needer); /* its kept buffers */
CUresult buffer_allocate(const buffer *wanted, CUstream stream, uint8_t **address);
CUresult buffer_free(const buffer *freed, CUstream stream, uint8_t *address);

CUresult mapping_make(const buffer *wanted, uint8_t **address);
CUresult mapping_free(uint8_t *address);

/* The same as a launch of two blocks of 64 threads. The first may wait for the context. */
CUresult launch_from_fresh_code(const char *name, bool in_library, bool is_new, CUstream stream, void **parameters);
CUresult launch_in_fresh_graph(CUfunction function, bool is_nested, CUstream stream, void **parameters);

/* Makes the step's calls on this thread. A host function gives its value later. */
void step_take(const program *running, int number, outcome *got);
