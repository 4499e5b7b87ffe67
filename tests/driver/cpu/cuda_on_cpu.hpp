// Enough of CUDA C++ to compile tests/kernels for the CPU.
#pragma once

#include <cmath>
#include <cstring>
#include <cuda.h>
#include <utility>

#include "code.h"

// NOLINTBEGIN(bugprone-reserved-identifier,cert-dcl37-c,cert-dcl51-cpp): CUDA's own names
#define __global__
#define __device__
#define __host__
#define __managed__
#define __grid_constant__
#define __launch_bounds__(...)
#define __syncthreads() td_thread_barrier()
#define __threadfence_system() __atomic_thread_fence(__ATOMIC_SEQ_CST)
#define __trap() td_thread_fault(CUDA_ERROR_LAUNCH_FAILED)
// NOLINTEND(bugprone-reserved-identifier,cert-dcl37-c,cert-dcl51-cpp)

#define gridDim (td_thread_position()->grid)
#define blockDim (td_thread_position()->block)
#define blockIdx (td_thread_position()->block_index)
#define threadIdx (td_thread_position()->thread_index)

template <typename T, typename U> T atomicAdd(T *address, U value)
{
    return __atomic_fetch_add(address, value, __ATOMIC_RELAXED);
}

inline uint64_t nanoseconds()
{
    return td_thread_clock();
}

// Lays a kernel's parameters out as nvcc does, and unpacks them for each thread.
template <auto kernel> struct CpuKernel;
template <typename... Parameters, void (*kernel)(Parameters...)> struct CpuKernel<kernel> {
    static_assert(sizeof...(Parameters) <= TD_MAX_PARAMETERS);
    static inline td_code code;

    static void add_parameter(size_t size, size_t alignment)
    {
        size_t offset = (code.parameter_bytes + alignment - 1) / alignment * alignment;
        code.parameters[code.parameter_count++] = {offset, size};
        code.parameter_bytes = offset + size;
    }

    template <typename T> static T unpack(const unsigned char *bytes)
    {
        T value;
        std::memcpy(&value, bytes, sizeof(T)); // NOLINT(bugprone-sizeof-expression): T may be a pointer
        return value;
    }

    template <size_t... index>
    static void call([[maybe_unused]] const unsigned char *bytes, std::index_sequence<index...>)
    {
        kernel(unpack<Parameters>(bytes + code.parameters[index].offset)...);
    }

    static void add(const char *name, int max_threads)
    {
        code.name = name;
        code.max_threads = max_threads;
        code.run_thread = [](const unsigned char *bytes) { call(bytes, std::index_sequence_for<Parameters...>()); };
        (add_parameter(sizeof(Parameters), alignof(Parameters)), ...); // NOLINT(bugprone-sizeof-expression)
        td_code_add(&code);
    }
};

#define TEST_KERNEL_BOUNDED(name, max_threads)                                                                         \
    __attribute__((constructor)) static void add_kernel_##name()                                                       \
    {                                                                                                                  \
        CpuKernel<name>::add(#name, max_threads);                                                                      \
    }

#define TEST_VARIABLE(name) DEFINE_VARIABLE(name, false)
#define TEST_MANAGED_VARIABLE(name) DEFINE_VARIABLE(name, true)
#define DEFINE_VARIABLE(name, managed)                                                                                 \
    __attribute__((constructor)) static void add_variable_##name()                                                     \
    {                                                                                                                  \
        static td_variable variable = {#name, &(name), sizeof(name), managed, nullptr};                                \
        td_variable_add(&variable);                                                                                    \
    }
