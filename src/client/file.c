#include "client/file.h"

#include <stdio.h>

enum { READ_SIZE = 1 << 20 };

CUresult ob_file_read(const char *path, ob_buffer *contents)
{
    if (path == NULL)
        return CUDA_ERROR_INVALID_VALUE;
    FILE *file = fopen(path, "rbe");
    if (file == NULL)
        return CUDA_ERROR_FILE_NOT_FOUND;
    CUresult result = CUDA_SUCCESS;
    for (size_t got = READ_SIZE; got == READ_SIZE;) {
        uint8_t *to = contents->size < OB_MAX_COMMAND ? ob_buffer_extend(contents, READ_SIZE + 1) : NULL;
        if (to == NULL) {
            result = CUDA_ERROR_OUT_OF_MEMORY;
            break;
        }
        got = fread(to, 1, READ_SIZE, file);
        to[got] = '\0';
        contents->size -= READ_SIZE + 1 - got;
    }
    if (ferror(file))
        result = CUDA_ERROR_FILE_NOT_FOUND;
    fclose(file);
    if (result != CUDA_SUCCESS)
        ob_buffer_free(contents);
    return result;
}
