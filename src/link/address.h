/* HOST:PORT, as people write it. */
#pragma once

#include <stdbool.h>
#include <stdint.h>

#include "base/error.h"

enum { OB_MAX_HOST = 256, OB_MAX_ADDRESS_TEXT = OB_MAX_HOST + sizeof "[]:65535" };

typedef struct ob_address {
    char host[OB_MAX_HOST]; /* empty: every interface */
    uint16_t port;
} ob_address;

typedef struct ob_address_text {
    char text[OB_MAX_ADDRESS_TEXT];
} ob_address_text;

/* Reads HOST, HOST:PORT, [IPV6]:PORT, a bare IPv6 address, :PORT or PORT, with or without "tcp://". */
bool ob_address_parse(const char *text, uint16_t default_port, ob_address *address);

ob_address_text ob_address_format(const ob_address *address);
