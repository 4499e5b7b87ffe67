/* Copies of boxes between any two kinds of memory, by the rules of copy.h. The caller holds the client's lock. */
#pragma once

#include "client/transfer/box_transfer.h"

/* Given `box`, `kind` and `stream`, fills in the places. Fails if the driver would refuse the copy at once. */
CUresult ob_box_copy_plan(const ob_thread *thread, ob_box_copy *copy);

CUresult ob_box_copy_run(ob_thread *thread, ob_box_copy *copy, bool blocking);

/* What the driver's functions are restated as. `box` is a CUDA_MEMCPY3D or a CUDA_MEMCPY3D_PEER; a row is for arrays of
 * one dimension. */
CUresult ob_copy_3d(ob_thread *thread, const void *box, ob_box_call kind, CUstream handle, bool blocking);
CUresult ob_copy_2d(ob_thread *thread, const CUDA_MEMCPY2D *flat, CUstream handle, bool blocking);
CUresult ob_copy_row(ob_thread *thread, ob_box_end to, ob_box_end from, size_t size, CUstream handle, bool blocking);

static inline ob_box_end ob_end_in_array(CUarray array, size_t offset)
{
    return (ob_box_end){.type = CU_MEMORYTYPE_ARRAY, .array = array, .x = offset};
}

static inline ob_box_end ob_end_on_device(CUdeviceptr address)
{
    return (ob_box_end){.type = CU_MEMORYTYPE_DEVICE, .device = address};
}

static inline ob_box_end ob_end_on_host(const void *address)
{
    return (ob_box_end){.type = CU_MEMORYTYPE_HOST, .host = ob_handle_of(address)};
}
