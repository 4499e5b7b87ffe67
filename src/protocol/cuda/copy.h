/* Commands that move bytes between the client's memory and the device's. */
#pragma once

#include "protocol/cuda/types.h"

/* A larger copy travels in pieces of this size, so that the network, the cipher and the bus overlap. */
#define OB_COPY_PIECE ((size_t)1 << 20)

/* Those of a long copy grow up to this, if they need not pass through the ring. */
#define OB_COPY_LARGEST_PIECE ((size_t)8 << 20)

/* A shorter copy, or piece of one, is not worth following or abandoning. */
enum { OB_TRANSFER_MIN = 128 << 10 };

/* The error for a transfer that the user has abandoned. It is not sticky. */
#define OB_ABANDONED CUDA_ERROR_TIMEOUT

CUresult obUpload(CUdeviceptr to, const void *bytes, size_t size, CUstream stream, ob_ticket ticket);

/* The same, of the bulk bytes that came just before. If none did, the upload was abandoned. */
CUresult obUploadBulk(CUdeviceptr to, size_t size, CUstream stream, ob_ticket ticket);

/* The same, of bytes that host call `id` fetches when the stream gets here. */
CUresult obUploadLater(CUdeviceptr to, size_t size, CUstream stream, uint64_t id);

/* The same, but it takes these bytes unless the worker has had more than `diffs` changes to mirrors by then. The host
 * call then wants no answer. */
CUresult obUploadUnlessStale(CUdeviceptr to, const void *bytes, size_t size, CUstream stream, uint64_t id,
                             uint64_t diffs);

/* The bytes come back with the ticket. */
CUresult obDownload(CUdeviceptr from, size_t size, CUstream stream, ob_ticket ticket);

/* Copies and synchronizes the stream. */
CUresult obDownloadNow(void *bytes, CUdeviceptr from, size_t size, CUstream stream);

typedef struct ob_device_span {
    uint64_t address, size;
} ob_device_span;

enum { OB_READ_AHEAD_MAX_SPANS = 256 };

/* The ticket brings a word, and then the bytes of each span: at most OB_COPY_LARGEST_PIECE in all. Nobody has asked
 * for them yet, so this never fails; the word is zero if they could not be read. */
CUresult obReadAhead(const ob_device_span *spans, size_t count, CUstream stream, ob_ticket ticket);
