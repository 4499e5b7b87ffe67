#include "store/connection.h"

enum { PROGRESS_STEP = 2 << 20 };

bool ob_connection_open(ob_store_connection *connection, ob_endpoint *endpoint)
{
    if (ob_byte_stream_open(endpoint, &connection->stream) == OB_RESULT_OK) {
        connection->endpoint = endpoint;
        return true;
    }
    ob_endpoint_abort(endpoint);
    ob_endpoint_close(endpoint);
    return false;
}

void ob_connection_close(ob_store_connection *connection)
{
    ob_endpoint_close(connection->endpoint);
    ob_buffer_free(&connection->header_bytes);
    ob_header_free(&connection->header);
}

bool ob_connection_refuse(ob_store_connection *connection)
{
    connection->is_broken = true;
    ob_endpoint_shutdown(connection->endpoint);
    return false;
}

static bool read_bytes(ob_store_connection *connection, void *to, size_t size)
{
    connection->is_broken |= ob_byte_stream_read(connection->stream, to, size) != OB_RESULT_OK;
    return !connection->is_broken;
}

bool ob_connection_read(ob_store_connection *connection, void *to, size_t size, _Atomic uint64_t *progress)
{
    if (size > connection->payload_left)
        ob_connection_refuse(connection); /* the read below then fails, which gives expected buffers back */
    connection->payload_left -= ob_min(size, connection->payload_left);
    for (size_t done = 0, run; done < size; done += run) {
        run = ob_min(size - done, PROGRESS_STEP);
        if (!read_bytes(connection, to != NULL ? (uint8_t *)to + done : NULL, run))
            break;
        if (progress != NULL)
            atomic_fetch_add_explicit(progress, run, memory_order_relaxed);
    }
    return !connection->is_broken;
}

bool ob_connection_next(ob_store_connection *connection)
{
    ob_store_frame *frame = &connection->frame;
    if (!ob_connection_read(connection, NULL, connection->payload_left, NULL) ||
        !read_bytes(connection, frame, sizeof *frame))
        return false;
    ob_buffer_reset(&connection->header_bytes);
    bool is_sane = frame->header_size >= sizeof(ob_params) && frame->header_size <= OB_STORE_MAX_HEADER;
    uint8_t *bytes = is_sane ? ob_buffer_extend(&connection->header_bytes, frame->header_size) : NULL;
    if (bytes == NULL || !read_bytes(connection, bytes, frame->header_size) ||
        !ob_header_parse(bytes, frame->header_size, &connection->header))
        return ob_connection_refuse(connection);
    connection->payload_left = frame->payload_size;
    return true;
}

bool ob_connection_send(ob_store_connection *connection, const void *bytes, size_t size)
{
    ob_byte_stream_write(connection->stream, bytes, size, 0);
    return ob_byte_stream_flush(connection->stream) == OB_RESULT_OK;
}
