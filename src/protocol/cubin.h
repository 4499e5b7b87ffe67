/* Reading what a cubin says of its kernels. It is an ELF file, with sections that NVIDIA does not document. So whatever
 * is not understood is still listed, as a *trait*, and a caller believes only what a driver has borne out for the same
 * traits. docs/internals/cache.md has the rules. */
#pragma once

#include <stdbool.h>

#include "base/buffer.h"

enum { OB_CUBIN_TAGS = 128, OB_CUBIN_MAX_TRAITS = 192 };

typedef struct ob_cubin_parameter {
    uint16_t offset, size;
} ob_cubin_parameter;

/* A limit or a demand that it does not have is zero. */
typedef struct ob_cubin_kernel {
    uint64_t name_hash;
    uint64_t tags[OB_CUBIN_TAGS / 64]; /* a bit for each kind of attribute that it has */
    uint32_t registers, stack_bytes;
    uint32_t shared_bytes; /* from sm_90 on, with what the system reserves */
    uint32_t most_threads, block[3];
    uint32_t most_blocks, cluster[3];
    bool needs_cluster;
    uint32_t first_parameter, parameter_count;
} ob_cubin_kernel;

typedef struct ob_cubin {
    unsigned architecture, ptx_architecture; /* 90 for sm_90 */
    uint32_t constant_bytes;
    uint64_t data_bytes; /* of all its variables */
    uint64_t format;     /* a hash of all that its head says of its kind */
    size_t trait_count;
    uint64_t traits[OB_CUBIN_MAX_TRAITS]; /* a hash for each kind of section, symbol, relocation and attribute in it */
    ob_buffer kernels, parameters;
} ob_cubin;

/* Takes any `size` bytes. Null unless they are a linked cubin in which every offset and index is in its place, or when
 * out of memory. */
ob_cubin *ob_cubin_read(const void *image, size_t size);

/* Takes null too. */
void ob_cubin_free(ob_cubin *cubin);

/* Null if there is none with that `ob_hash` of its name. */
const ob_cubin_kernel *ob_cubin_find(const ob_cubin *cubin, uint64_t name_hash);

static inline const ob_cubin_parameter *ob_cubin_parameters(const ob_cubin *cubin, const ob_cubin_kernel *kernel)
{
    return kernel->parameter_count > 0 ? (const ob_cubin_parameter *)cubin->parameters.bytes + kernel->first_parameter
                                       : NULL;
}

static inline bool ob_cubin_kernel_has_tag(const ob_cubin_kernel *kernel, unsigned tag)
{
    return kernel->tags[tag / 64] >> tag % 64 & 1;
}
