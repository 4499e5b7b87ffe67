/* MD2 (RFC 1319), which the CUDA runtime's start-up handshake is built on and OpenSSL leaves out. It protects
 * nothing of ours. */
#pragma once

#include <stddef.h>
#include <stdint.h>

enum { OB_MD2_SIZE = 16 };

void ob_md2(const void *bytes, size_t size, uint8_t digest[OB_MD2_SIZE]);
