/* Commands about host memory that kernels can reach. The bytes themselves travel as MIRROR messages and notices. */
#pragma once

#include "protocol/cuda/types.h"

/* The subject of a MIRROR message. */
typedef enum ob_mirror_subject {
    OB_MIRROR_DIFF, /* the body is one, as in mirror/diff.h */
    OB_MIRROR_BUSY, /* kernels may be running: keep looking for changes */
    OB_MIRROR_IDLE,
} ob_mirror_subject;

/* Maps zeros at the client's own address, and lets every device reach them. */
CUresult obMirrorOpen(uint32_t id, uint64_t start, size_t size, int read_only);

/* For a __managed__ variable, or a mapping or pool of host memory, which the driver has already. */
CUresult obMirrorAdopt(uint32_t id, uint64_t start, size_t size);

/* The last changes arrive before the answer. */
CUresult obMirrorClose(const uint32_t *ids, size_t count);

/* Closes one of obMirrorOpen's when the client has all its changes. */
CUresult obMirrorDrop(uint32_t id);
