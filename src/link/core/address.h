/* HOST:PORT, as people write it. */
#pragma once

#include <stdbool.h>
#include <stdint.h>

#include "base/error.h"

enum { OB_MAX_HOST = 256, OB_MAX_ADDRESS_TEXT = OB_MAX_HOST + sizeof "scheme://[]:65535" };

/* These numbers cross the wire. */
typedef enum ob_scheme { OB_SCHEME_TCP, OB_SCHEME_UNIX, OB_SCHEME_RDMA, OB_SCHEME_COUNT } ob_scheme;

/* Whether its addresses are paths, kept in `host`, rather than HOST:PORT. */
static inline bool ob_scheme_has_path(unsigned scheme)
{
    return scheme == OB_SCHEME_UNIX;
}

typedef struct ob_address {
    char host[OB_MAX_HOST]; /* empty: every interface */
    uint16_t port;
    uint8_t scheme; /* an ob_scheme */
} ob_address;

typedef struct ob_address_text {
    char text[OB_MAX_ADDRESS_TEXT];
} ob_address_text;

/* Reads HOST, HOST:PORT, [IPV6]:PORT, a bare IPv6 address, :PORT or PORT, with or without a scheme such as
 * "tcp://"; or a scheme and a path. */
bool ob_address_parse(const char *text, uint16_t default_port, ob_address *address);

ob_address_text ob_address_format(const ob_address *address);
