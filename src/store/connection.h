/* A connection between a client and the store's service: requests one way and replies the other, on a byte stream of
 * include/outboard/link.h. This reads them. One thread at a time reads, and one writes, straight to `stream`. */
#pragma once

#include <outboard/link.h>
#include <stdatomic.h>

#include "store/message.h"

typedef struct ob_store_connection {
    ob_endpoint *endpoint;
    ob_byte_stream *stream;

    /* Of the request or reply that is being read. */
    ob_store_frame frame;
    ob_buffer header_bytes;
    ob_header header;
    uint64_t payload_left;
    bool is_broken; /* for good */
} ob_store_connection;

/* Takes over `endpoint`, even on failure. False without memory, or if it is null. */
bool ob_connection_open(ob_store_connection *connection, ob_endpoint *endpoint);
void ob_connection_close(ob_store_connection *connection);

/* Drops what is left of the last payload, and waits for the next frame and header. */
bool ob_connection_next(ob_store_connection *connection);

/* From the payload. `to` null: drops the bytes. Adds to `progress`, unless that is null, as they come. */
bool ob_connection_read(ob_store_connection *connection, void *to, size_t size, _Atomic uint64_t *progress);

/* Ends the connection of a peer that broke the rules. Returns false. */
bool ob_connection_refuse(ob_store_connection *connection);

/* Writes the bytes and flushes the stream. False once the connection has ended. */
bool ob_connection_send(ob_store_connection *connection, const void *bytes, size_t size);
