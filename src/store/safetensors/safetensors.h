/* Reads and writes safetensors files: 8 bytes of length, a JSON header, then the tensors' bytes with no gap.
 *
 * Types are DLPack's. One that the format cannot name is written as bytes (U8), with its type and shape in the metadata
 * under "outboard.v1.type:NAME", so other readers open the file and this one restores the tensor.
 *
 * The format's F4 counts single values, and PyTorch's float4_e2m1fn_x2 pairs along the last dimension. Both are written
 * as F4, with that entry to tell them apart. */
#pragma once

#include <outboard/store.h>
#include <stdbool.h>
#include <stdint.h>

#include "base/buffer.h"
#include "base/error.h"

enum {
    OB_SAFETENSORS_MAX_HEADER = 100000000, /* the format's own limit, in bytes */
    OB_SAFETENSORS_MAX_TENSORS = 500000,
    OB_SAFETENSORS_MAX_DIMS = 64,
};

typedef struct ob_safetensors_type {
    uint8_t code, bits;
    uint16_t lanes;
} ob_safetensors_type;

typedef struct ob_safetensors_tensor {
    const char *name; /* UTF-8 */
    ob_safetensors_type type;
    int32_t ndim;
    const int64_t *shape;
    uint64_t offset, size; /* from the start of the file. The writer fills both */
    const void *data;      /* for the writer; null from the reader */
    bool has_type_note;    /* from the reader */
} ob_safetensors_tensor;

typedef struct ob_safetensors_note {
    const char *key, *value;
} ob_safetensors_note;

/* A header. To write one, fill the first four fields. A reader's has its tensors in the order of their bytes. */
typedef struct ob_safetensors {
    ob_safetensors_tensor *tensors;
    size_t count;
    ob_safetensors_note *metadata;
    size_t metadata_count;
    struct yyjson_doc *json; /* the reader's: holds the strings */
} ob_safetensors;

/* Reading. A bad file is OB_INVALID. Free a header that was read, whatever the result. */

/* `bytes` is the start of a file of `file_size` bytes, at least as far as the end of its header. */
ob_status ob_safetensors_parse(const void *bytes, size_t size, uint64_t file_size, ob_safetensors *header,
                               ob_error *error);

/* Reads the header of the regular file `fd`. `path` is for messages. */
ob_status ob_safetensors_read(int fd, const char *path, ob_safetensors *header, ob_error *error);

/* Reads `tensor->size` bytes. */
ob_status ob_safetensors_read_tensor(int fd, const ob_safetensors_tensor *tensor, void *into, ob_error *error);

/* The value of a metadata entry, or null. */
const char *ob_safetensors_metadata(const ob_safetensors *header, const char *key);

void ob_safetensors_free(ob_safetensors *header);

/* Writing. Each tensor is aligned to its element's size. */

/* Places the tensors, and appends the length and the JSON to `bytes`. Ignores `data`. */
ob_status ob_safetensors_format(ob_safetensors *header, ob_buffer *bytes, ob_error *error);

/* Writes a whole file into the empty, seekable `fd`. The caller syncs and renames. */
ob_status ob_safetensors_write(int fd, ob_safetensors *header, ob_error *error);

/* Types. */

/* The format's name for `type` ("BF16"), or null. */
const char *ob_safetensors_type_name(ob_safetensors_type type);
bool ob_safetensors_type_parse(const char *name, ob_safetensors_type *type);

static inline bool ob_safetensors_is_fp4(const ob_safetensors_tensor *tensor, uint16_t lanes)
{
    return tensor->type.code == OB_TYPE_FLOAT4_E2M1FN && tensor->type.bits == 4 && tensor->type.lanes == lanes;
}

/* A tensor's bits, packed. False if a dimension is negative or the count overflows. */
bool ob_safetensors_bits(const ob_safetensors_tensor *tensor, uint64_t *bits);

#define OB_SAFETENSORS_METADATA "__metadata__"
#define OB_SAFETENSORS_TYPE_NOTE "outboard.v1.type:"
