/* Copies of boxes: rows of bytes, in layers, between pitched memory and arrays. */
#pragma once

#include "protocol/cuda/types.h"

/* Either half of a CUDA_MEMCPY3D or CUDA_MEMCPY3D_PEER, so that nothing has to be written once for each. */
typedef struct ob_box_end {
    size_t x, y, z, level;
    CUmemorytype type;
    uint64_t host;
    CUdeviceptr device;
    CUarray array;
    CUcontext context; /* only in a peer copy */
    size_t pitch, height;
} ob_box_end;

typedef union ob_box {
    struct {
        ob_box_end from, to;
        size_t width, height, depth; /* bytes, rows, layers */
    };
    CUDA_MEMCPY3D plain;
    CUDA_MEMCPY3D_PEER peer;
} ob_box;

/* Which of the driver's functions copies a box. Their rules differ in details. */
typedef enum ob_box_call { OB_BOX_2D, OB_BOX_3D, OB_BOX_PEER } ob_box_call;

/* Between ends that the worker can address. */
CUresult obBoxCopy(const ob_box *box, ob_box_call kind, CUstream stream);

/* As obUpload, obUploadLater, obUploadParcel and obDownload. The client's end of the box is ignored: its rows travel
 * packed. */
CUresult obBoxUpload(const ob_box *box, ob_box_call kind, const void *bytes, size_t size, CUstream stream);
CUresult obBoxUploadLater(const ob_box *box, ob_box_call kind, CUstream stream, uint64_t id);
CUresult obBoxUploadParcel(const ob_box *box, ob_box_call kind, size_t size, ob_handle stream, int background);
CUresult obBoxDownload(const ob_box *box, ob_box_call kind, CUstream stream, ob_ticket ticket);
