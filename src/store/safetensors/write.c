/* Laying tensors out in a file, and writing its header. */
#include <errno.h>
#include <inttypes.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#include "base/fd.h"
#include "base/json.h"
#include "store/safetensors/safetensors.h"
#include "store/safetensors/strict_json.h"

enum { WIDEST = 16 }; /* bytes in a complex128; the data starts at a multiple */

static void add_type_note(ob_json *json, yyjson_mut_val *metadata, const ob_safetensors_tensor *tensor)
{
    char note[21 * (3 + OB_SAFETENSORS_MAX_DIMS)], *key;
    int length = sprintf(note, "%u %u %u", tensor->type.code, tensor->type.bits, tensor->type.lanes);
    for (int32_t i = 0; i < tensor->ndim; i++)
        length += sprintf(note + length, " %" PRId64, tensor->shape[i]);
    if (asprintf(&key, OB_SAFETENSORS_TYPE_NOTE "%s", tensor->name) < 0) {
        json->ran_out = true;
        return;
    }
    yyjson_mut_obj_add(metadata, yyjson_mut_strcpy(json->doc, key), yyjson_mut_strcpy(json->doc, note));
    free(key);
}

static void add_tensor(ob_json *json, yyjson_mut_val *root, yyjson_mut_val *metadata,
                       const ob_safetensors_tensor *tensor)
{
    uint64_t bits = 0;
    ob_safetensors_bits(tensor, &bits);
    ob_safetensors_tensor named = *tensor;
    int64_t shape[OB_SAFETENSORS_MAX_DIMS];
    if (ob_safetensors_is_fp4(tensor, 2) && tensor->ndim > 0) {
        named.type.lanes = 1;
        named.shape = memcpy(shape, tensor->shape, (size_t)tensor->ndim * sizeof *shape);
        shape[tensor->ndim - 1] *= 2;
    }
    const char *dtype = bits % 8 == 0 ? ob_safetensors_type_name(named.type) : NULL;
    bool needs_note = dtype == NULL || ob_safetensors_is_fp4(&named, 1);
    int64_t size = (int64_t)tensor->size;
    int64_t offsets[] = {(int64_t)tensor->offset, (int64_t)tensor->offset + size};
    yyjson_mut_doc *doc = json->doc;
    yyjson_mut_val *entry = yyjson_mut_obj_add_obj(doc, root, tensor->name);
    yyjson_mut_obj_add_str(doc, entry, "dtype", dtype != NULL ? dtype : "U8");
    yyjson_mut_obj_add_val(doc, entry, "shape",
                           dtype != NULL ? yyjson_mut_arr_with_sint64(doc, named.shape, named.ndim)
                                         : yyjson_mut_arr_with_sint64(doc, &size, 1));
    yyjson_mut_obj_add_val(doc, entry, "data_offsets", yyjson_mut_arr_with_sint64(doc, offsets, 2));
    if (needs_note)
        add_type_note(json, metadata, tensor);
}

static size_t alignment_of(const ob_safetensors_tensor *tensor)
{
    size_t bytes = tensor->type.bits / 8;
    return tensor->type.bits % 8 == 0 ? ob_min(bytes & -bytes, WIDEST) : 1;
}

/* Widest elements first, so that no padding is needed, which the format forbids. */
static ob_status place(ob_safetensors *header, ob_error *error)
{
    for (size_t i = 0; i < header->count; i++) {
        ob_safetensors_tensor *tensor = &header->tensors[i];
        uint64_t bits;
        if (strcmp(tensor->name, OB_SAFETENSORS_METADATA) == 0)
            return ob_error_set(error, OB_INVALID, "a safetensors file cannot name a tensor '%.200s'", tensor->name);
        if (tensor->ndim < 0 || tensor->ndim > OB_SAFETENSORS_MAX_DIMS || tensor->type.bits == 0 ||
            tensor->type.lanes == 0 || !ob_safetensors_bits(tensor, &bits))
            return ob_error_set(error, OB_INVALID, "tensor '%.200s' has an impossible type or shape", tensor->name);
        tensor->size = (bits + 7) / 8;
    }
    int64_t end = 0;
    for (size_t alignment = WIDEST; alignment > 0; alignment /= 2) {
        for (size_t i = 0; i < header->count; i++) {
            if (alignment_of(&header->tensors[i]) != alignment)
                continue;
            header->tensors[i].offset = end;
            if (__builtin_add_overflow(end, header->tensors[i].size, &end))
                return ob_error_set(error, OB_INVALID, "the tensors are too large for one file");
        }
    }
    return OB_OK;
}

/* The header's JSON, which the caller frees. Null, with errno, as from ob_json_end. */
static char *describe(const ob_safetensors *header)
{
    ob_json json;
    ob_json_begin(&json);
    yyjson_mut_val *root = yyjson_mut_obj(json.doc);
    yyjson_mut_val *metadata = yyjson_mut_obj_add_obj(json.doc, root, OB_SAFETENSORS_METADATA);
    for (size_t i = 0; i < header->metadata_count; i++)
        yyjson_mut_obj_add_str(json.doc, metadata, header->metadata[i].key, header->metadata[i].value);
    for (size_t i = 0; i < header->count; i++)
        add_tensor(&json, root, metadata, &header->tensors[i]);
    if (yyjson_mut_obj_size(metadata) == 0)
        yyjson_mut_obj_remove_key(root, OB_SAFETENSORS_METADATA);
    return ob_json_end(&json, root, 0);
}

/* Parses the text first, so that we never write what we could not read: a name twice, or too much. */
static ob_status append_json(const char *text, ob_buffer *bytes, uint64_t *data_start, ob_error *error)
{
    size_t size = strlen(text);
    *data_start = ob_align_up(sizeof(uint64_t) + size, WIDEST);
    uint64_t length = *data_start - sizeof length;
    if (length > OB_SAFETENSORS_MAX_HEADER)
        return ob_error_set(error, OB_INVALID, "too many tensors, or names too long, for one safetensors file");
    yyjson_doc *parsed;
    ob_error cause;
    if (ob_safetensors_json_parse(text, size, &parsed, &cause) != OB_OK)
        return ob_error_set(error, cause.status, "cannot make the header: %s", cause.message);
    yyjson_doc_free(parsed);
    uint8_t *start = ob_buffer_extend(bytes, *data_start);
    if (start == NULL)
        return ob_error_set(error, OB_NO_MEMORY, "out of memory");
    memset(mempcpy(mempcpy(start, &length, sizeof length), text, size), ' ', length - size);
    return OB_OK;
}

ob_status ob_safetensors_format(ob_safetensors *header, ob_buffer *bytes, ob_error *error)
{
    if (header->count > OB_SAFETENSORS_MAX_TENSORS)
        return ob_error_set(error, OB_INVALID, "one file holds at most %d tensors", OB_SAFETENSORS_MAX_TENSORS);
    for (size_t i = 0; i < header->metadata_count; i++) {
        if (strncmp(header->metadata[i].key, OB_SAFETENSORS_TYPE_NOTE, strlen(OB_SAFETENSORS_TYPE_NOTE)) == 0)
            return ob_error_set(error, OB_INVALID, "metadata entry '%.200s' is reserved", header->metadata[i].key);
    }
    ob_status status = place(header, error);
    if (status != OB_OK)
        return status;
    char *text = describe(header);
    if (text == NULL)
        return errno == EILSEQ ? ob_error_set(error, OB_INVALID, "a name or a metadata entry is not UTF-8")
                               : ob_error_set(error, OB_NO_MEMORY, "out of memory");
    uint64_t data_start = 0;
    status = append_json(text, bytes, &data_start, error);
    free(text);
    for (size_t i = 0; status == OB_OK && i < header->count; i++)
        header->tensors[i].offset += data_start;
    return status;
}

ob_status ob_safetensors_write(int fd, ob_safetensors *header, ob_error *error)
{
    ob_buffer bytes = {0};
    ob_status status = ob_safetensors_format(header, &bytes, error);
    bool written = status == OB_OK && ob_fd_write(fd, bytes.bytes, bytes.size);
    for (size_t i = 0; written && i < header->count; i++) {
        const ob_safetensors_tensor *tensor = &header->tensors[i];
        written = lseek(fd, (off_t)tensor->offset, SEEK_SET) >= 0 && ob_fd_write(fd, tensor->data, tensor->size);
    }
    if (status == OB_OK && !written)
        status = ob_error_set(error, OB_SYSTEM, "cannot write the tensors (%s)", strerror(errno));
    ob_buffer_free(&bytes);
    return status;
}
