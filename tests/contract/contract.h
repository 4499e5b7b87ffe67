/* Contracts: what a program may expect of any libcuda.so.1. Each runs in a process of its own. A failed expectation
 * prints what it got and wanted, and the contract goes on. */
#pragma once

#include <cuda.h>
#include <stdatomic.h>
#include <stdbool.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "base/compiler.h"
#include "kernels/pattern.h"

typedef struct contract {
    const char *name;
    void (*run)(void);
    bool wants_setup;
    const struct contract *next;
} contract;

void contract_add(contract *entry);

#define DEFINE_CONTRACT(name, wants_setup)                                                                             \
    static void run_##name(void);                                                                                      \
    __attribute__((constructor)) static void add_##name(void)                                                          \
    {                                                                                                                  \
        static contract entry = {#name, run_##name, wants_setup, NULL};                                                \
        contract_add(&entry);                                                                                          \
    }                                                                                                                  \
    static void run_##name(void)

/* test_contract.py finds contracts by these names. */
#define CONTRACT(name) DEFINE_CONTRACT(name, true) /* starts after `set_up` */
#define CONTRACT_BEFORE_INIT(name) DEFINE_CONTRACT(name, false)
#define CONTRACT_OF_OUTBOARD(name) DEFINE_CONTRACT(name, true) /* more than NVIDIA's driver promises */
#define SUBJECT(name) DEFINE_CONTRACT(name, true)              /* a program for another test to drive */
#define SUBJECT_BEFORE_INIT(name) DEFINE_CONTRACT(name, false)

/* Each returns whether it held. */
#define RETURNS(call, wanted) expect_result(call, wanted, #call, __FILE__, __LINE__)
#define OK(call) expect_result(call, CUDA_SUCCESS, #call, __FILE__, __LINE__)
#define EQUAL(got, wanted)                                                                                             \
    expect_within((long long)(got), (long long)(wanted), (long long)(wanted), #got, __FILE__, __LINE__)
#define WITHIN(got, least, most) expect_within((long long)(got), least, most, #got, __FILE__, __LINE__)
#define HOLDS(condition) expect_within(!!(condition), 1, 1, #condition, __FILE__, __LINE__)
#define SAME_TEXT(got, wanted) expect_text(got, wanted, #got, __FILE__, __LINE__)
#define SAME_BYTES(got, wanted, size) expect_bytes(got, wanted, size, #got, __FILE__, __LINE__)
#define PATTERN(words, count, seed, plus) expect_pattern(words, count, seed, plus, #words, __FILE__, __LINE__)
/* For a call without which the rest would mean nothing. */
#define MUST(call) (expect_result(call, CUDA_SUCCESS, #call, __FILE__, __LINE__) ? (void)0 : exit(EXIT_FAILURE))

bool expect_result(CUresult got, CUresult wanted, const char *what, const char *file, int line);
bool expect_within(long long got, long long least, long long most, const char *what, const char *file, int line);
bool expect_text(const char *got, const char *wanted, const char *what, const char *file, int line);
bool expect_bytes(const void *got, const void *wanted, size_t size, const char *what, const char *file, int line);
bool expect_pattern(const uint32_t *words, size_t count, uint32_t seed, uint32_t plus, const char *what,
                    const char *file, int line);
void note(const char *format, ...) OB_PRINTF(1, 2); /* shown with this thread's later failures */
bool any_failure(void);

/* ---- support.c ---- */

extern const unsigned char kernel_image[]; /* a fat binary of tests/kernels */
extern CUcontext primary;
extern CUmodule module;

void set_up(void);                 /* makes device 0's primary context current, and loads the basic kernels */
uint32_t steps_or(uint32_t usual); /* a test sets STEPS to learn what each further step costs */
CUfunction function_named(const char *name);
CUstream new_stream(unsigned flags);
CUevent new_event(unsigned flags);
CUdeviceptr device_words(size_t count); /* zeroed */
uint32_t *pinned_words(size_t count);
uint32_t read_word(CUdeviceptr address, CUstream stream);
void on_another_thread(void (*run)(void *), void *argument);

CUresult launch(CUfunction function, unsigned grid, unsigned block, CUstream stream, void **parameters);
CUresult launch_fill(CUstream stream, CUdeviceptr words, size_t count, uint32_t seed);
CUresult launch_add(CUstream stream, CUdeviceptr to, CUdeviceptr from, size_t count, uint32_t plus);
CUresult launch_fold(CUstream stream, CUdeviceptr state, uint32_t value);
CUresult launch_stall(CUstream stream, unsigned milliseconds);

/* Holds a stream until the gate is opened, so that "still pending" does not depend on timing. A contract that is
 * blocked behind its own gate fails. */
void close_gate(CUstream stream);
void open_gate(void);
