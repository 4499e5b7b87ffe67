#include "base/buffer.h"

#include <stdlib.h>

#include "base/compiler.h"

enum { FIRST_CAPACITY = 1024, KEPT_CAPACITY = 4 << 20 };

uint8_t *ob_buffer_extend(ob_buffer *buffer, size_t size)
{
    size_t needed;
    if (__builtin_add_overflow(buffer->size, size, &needed))
        return NULL;
    if (needed > buffer->capacity || buffer->bytes == NULL) {
        size_t capacity = ob_max(needed, ob_max(buffer->capacity * 2, FIRST_CAPACITY));
        uint8_t *bytes = realloc(buffer->bytes, capacity);
        if (bytes == NULL)
            return NULL;
        buffer->bytes = bytes;
        buffer->capacity = capacity;
    }
    buffer->size = needed;
    return buffer->bytes + needed - size;
}

void ob_buffer_reset(ob_buffer *buffer)
{
    if (buffer->capacity > KEPT_CAPACITY)
        ob_buffer_free(buffer);
    buffer->size = 0;
}

void ob_buffer_free(ob_buffer *buffer)
{
    free(buffer->bytes);
    *buffer = (ob_buffer){0};
}
