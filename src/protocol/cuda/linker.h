/* Commands of the JIT linker. The driver goes on writing to the options and logs that a link was created with, so each
 * step returns them as they then stand: `report`, and the two logs. */
#pragma once

#include "protocol/cuda/module.h"

CUresult obLinkCreate(ob_handle handle, ob_jit_options *options, const void *symbols, char *info_log, char *error_log);
/* `input` is a list of one image, as obLoad takes. */
CUresult obLinkAdd(ob_handle handle, CUjitInputType type, const void *input, size_t size, const char *name,
                   ob_jit_options *options, const void *symbols, ob_jit_options *report, char *info_log,
                   uint32_t info_size, char *error_log, uint32_t error_size);

/* `start` is as much of the image as fits in OB_LINK_IMAGE_START bytes, which is usually all. */
enum { OB_LINK_IMAGE_START = 1 << 20 };
CUresult obLinkComplete(ob_handle handle, size_t *image_size, void *start, ob_jit_options *report, char *info_log,
                        uint32_t info_size, char *error_log, uint32_t error_size);

/* A further piece of the completed image, which may be larger than one reply. */
CUresult obLinkRead(ob_handle handle, size_t offset, void *bytes, size_t size);
CUresult obLinkDestroy(ob_handle handle);
