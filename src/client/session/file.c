#include "client/session/file.h"

#include <stdio.h>
#include <sys/stat.h>

#include "client/session/entry.h"

enum { READ_SIZE = 1 << 20 };

CUresult ob_file_read(const char *path, ob_buffer *contents)
{
    if (path == NULL)
        return CUDA_ERROR_INVALID_VALUE;
    FILE *file = fopen(path, "rbe");
    if (file == NULL)
        return CUDA_ERROR_FILE_NOT_FOUND;
    struct stat known;
    size_t known_size = fstat(fileno(file), &known) == 0 ? (size_t)known.st_size : 0;
    CUresult result = CUDA_SUCCESS;
    for (size_t got = READ_SIZE; got == READ_SIZE;) {
        bool fits = ob_max(contents->size, known_size) < OB_MAX_COMMAND;
        uint8_t *to = fits ? ob_buffer_extend(contents, READ_SIZE + 1) : NULL;
        if (to == NULL) {
            result = fits ? CUDA_ERROR_OUT_OF_MEMORY : ob_past_limit(OB_MAX_COMMAND >> 30, "GiB in a module's file");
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
