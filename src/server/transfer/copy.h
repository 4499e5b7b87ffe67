/* What the worker's copies have in common. */
#pragma once

#include "generated/calls.h"

/* Whether the driver may be given this address where it accepts host and device memory alike. It would take anything
 * that it does not know for the worker's own memory, and copy from or over that. */
bool ob_copy_may_touch(CUdeviceptr address, size_t size);

/* Queues the driver's copy between `size` staged bytes and the far end, whatever that describes. */
typedef CUresult (*ob_mover)(const void *far_end, void *staged, size_t size, CUstream stream);

/* The mover whose far end is a CUdeviceptr. */
CUresult ob_copy_move_to_device(const void *to, void *staged, size_t size, CUstream stream);

/* As obUpload, obUploadLater and obDownload. */
CUresult ob_copy_upload(ob_mover move, const void *to, const void *bytes, size_t size, CUstream stream,
                        ob_ticket ticket);
CUresult ob_copy_upload_later(ob_mover move, const void *to, size_t size, CUstream stream, uint64_t id);
CUresult ob_copy_download(ob_mover move, const void *from, size_t size, CUstream stream, ob_ticket ticket);
