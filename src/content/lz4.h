/* LZ4's block format, in which CUDA 12 compresses the entries of fat binaries. */
#pragma once

#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

/* False unless these bytes, which may be anything, unpack to just `size`. */
bool ob_lz4_unpack(const uint8_t *packed, size_t packed_size, uint8_t *to, size_t size);
