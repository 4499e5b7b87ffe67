/* What our own commands share. The headers in this folder declare them; api/cuda/ annotates them. */
#pragma once

#include <cuda.h>
#include <stdbool.h>
#include <stdint.h>

/* A handle as the client knows it, where the worker is not to translate it on the way in. */
typedef uint64_t ob_handle;

/* Names a point in a stream that the client wants to hear of; zero for none. */
typedef uint64_t ob_ticket;

static inline ob_handle ob_handle_of(const void *handle)
{
    return (uintptr_t)handle;
}

static inline void *ob_pointer_to(uint64_t address)
{
    return (void *)(uintptr_t)address; // NOLINT(performance-no-int-to-ptr)
}

/* Errors that ruin a context: all later work in it fails with the same one. */
static inline bool ob_result_is_sticky(CUresult result)
{
    switch (result) {
    case CUDA_ERROR_ECC_UNCORRECTABLE:
    case CUDA_ERROR_CONTAINED:
    case CUDA_ERROR_ILLEGAL_ADDRESS:
    case CUDA_ERROR_LAUNCH_TIMEOUT:
    case CUDA_ERROR_ASSERT:
    case CUDA_ERROR_HARDWARE_STACK_ERROR:
    case CUDA_ERROR_ILLEGAL_INSTRUCTION:
    case CUDA_ERROR_MISALIGNED_ADDRESS:
    case CUDA_ERROR_INVALID_ADDRESS_SPACE:
    case CUDA_ERROR_INVALID_PC:
    case CUDA_ERROR_LAUNCH_FAILED:
    case CUDA_ERROR_TENSOR_MEMORY_LEAK:
    case CUDA_ERROR_MPS_CLIENT_TERMINATED:
    case CUDA_ERROR_EXTERNAL_DEVICE:
        return true;
    default:
        return false;
    }
}
