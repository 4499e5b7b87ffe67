/* A growing run of bytes. All zeroes is an empty buffer. */
#pragma once

#include <stddef.h>
#include <stdint.h>

typedef struct ob_buffer {
    uint8_t *bytes;
    size_t size, capacity;
} ob_buffer;

/* Adds `size` uninitialised bytes and returns where they start, or null when out of memory. Earlier bytes may move. */
uint8_t *ob_buffer_extend(ob_buffer *buffer, size_t size);

/* Empties the buffer, and extends it. */
static inline uint8_t *ob_buffer_refill(ob_buffer *buffer, size_t size)
{
    buffer->size = size < buffer->capacity ? size : 0;
    return size < buffer->capacity ? buffer->bytes : ob_buffer_extend(buffer, size);
}

/* Empties the buffer, and gives its memory back if one large use made it grow. */
void ob_buffer_reset(ob_buffer *buffer);

void ob_buffer_free(ob_buffer *buffer);
