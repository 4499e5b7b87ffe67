#include <errno.h>
#include <inttypes.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#include "base/fd.h"
#include "store/safetensors.h"
#include "store/safetensors_json.h"

enum { WIDEST = 16 }; /* bytes in a complex128; the data starts at a multiple */

/* Takes `value`. False when out of memory. */
static bool add(json_object *object, const char *key, json_object *value)
{
    if (object != NULL && value != NULL && json_object_object_add(object, key, value) == 0)
        return true;
    json_object_put(value);
    return false;
}

static json_object *new_counts(const int64_t *counts, int32_t length)
{
    json_object *array = json_object_new_array_ext(length + 1);
    for (int32_t i = 0; array != NULL && i < length; i++) {
        json_object *count = json_object_new_int64(counts[i]);
        if (count == NULL || json_object_array_add(array, count) != 0) {
            json_object_put(count);
            json_object_put(array);
            return NULL;
        }
    }
    return array;
}

static bool add_type_note(json_object *metadata, const ob_safetensors_tensor *tensor)
{
    char note[21 * (3 + OB_SAFETENSORS_MAX_DIMS)], *key;
    int length = sprintf(note, "%u %u %u", tensor->type.code, tensor->type.bits, tensor->type.lanes);
    for (int32_t i = 0; i < tensor->ndim; i++)
        length += sprintf(note + length, " %" PRId64, tensor->shape[i]);
    if (asprintf(&key, OB_SAFETENSORS_TYPE_NOTE "%s", tensor->name) < 0)
        return false;
    bool added = add(metadata, key, json_object_new_string(note));
    free(key);
    return added;
}

static bool add_tensor(json_object *root, json_object *metadata, const ob_safetensors_tensor *tensor)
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
    json_object *entry = json_object_new_object();
    return add(root, tensor->name, entry) &&
           add(entry, "dtype", json_object_new_string(dtype != NULL ? dtype : "U8")) &&
           add(entry, "shape", dtype != NULL ? new_counts(named.shape, named.ndim) : new_counts(&size, 1)) &&
           add(entry, "data_offsets", new_counts(offsets, 2)) && (!needs_note || add_type_note(metadata, tensor));
}

static bool is_text(const char *text)
{
    return ob_safetensors_is_utf8(text, strlen(text));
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
        if (!is_text(tensor->name) || strcmp(tensor->name, OB_SAFETENSORS_METADATA) == 0)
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

static ob_status describe(const ob_safetensors *header, json_object *root, ob_error *error)
{
    json_object *metadata = json_object_new_object();
    bool added = add(root, OB_SAFETENSORS_METADATA, metadata);
    for (size_t i = 0; added && i < header->metadata_count; i++) {
        const ob_safetensors_note *note = &header->metadata[i];
        if (!is_text(note->key) || !is_text(note->value) ||
            strncmp(note->key, OB_SAFETENSORS_TYPE_NOTE, strlen(OB_SAFETENSORS_TYPE_NOTE)) == 0)
            return ob_error_set(error, OB_INVALID, "metadata entry '%.200s' is reserved, or not UTF-8", note->key);
        added = add(metadata, note->key, json_object_new_string(note->value));
    }
    for (size_t i = 0; added && i < header->count; i++) {
        if (json_object_object_get_ex(root, header->tensors[i].name, NULL))
            return ob_error_set(error, OB_INVALID, "two tensors are named '%.200s'", header->tensors[i].name);
        added = add_tensor(root, metadata, &header->tensors[i]);
    }
    if (!added)
        return ob_error_set(error, OB_NO_MEMORY, "out of memory");
    if (json_object_object_length(metadata) == 0)
        json_object_object_del(root, OB_SAFETENSORS_METADATA);
    return OB_OK;
}

static ob_status append_json(json_object *root, ob_buffer *bytes, uint64_t *data_start, ob_error *error)
{
    size_t size;
    const char *text = ob_safetensors_json_format(root, &size);
    if (text == NULL)
        return ob_error_set(error, OB_NO_MEMORY, "out of memory");
    *data_start = ob_align_up(sizeof(uint64_t) + size, WIDEST);
    uint64_t length = *data_start - sizeof length;
    if (length > OB_SAFETENSORS_MAX_HEADER || !ob_safetensors_json_fits(text, size))
        return ob_error_set(error, OB_INVALID, "too many tensors, or names too long, for one safetensors file");
    uint8_t *start = ob_buffer_extend(bytes, *data_start);
    if (start == NULL)
        return ob_error_set(error, OB_NO_MEMORY, "out of memory");
    memset(start, ' ', *data_start);
    memcpy(mempcpy(start, &length, sizeof length), text, size);
    return OB_OK;
}

ob_status ob_safetensors_format(ob_safetensors *header, ob_buffer *bytes, ob_error *error)
{
    if (header->count > OB_SAFETENSORS_MAX_TENSORS)
        return ob_error_set(error, OB_INVALID, "one file holds at most %d tensors", OB_SAFETENSORS_MAX_TENSORS);
    json_object *root = json_object_new_object();
    uint64_t data_start = 0;
    ob_status status = place(header, error);
    if (status == OB_OK)
        status = describe(header, root, error);
    if (status == OB_OK)
        status = append_json(root, bytes, &data_start, error);
    json_object_put(root);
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
