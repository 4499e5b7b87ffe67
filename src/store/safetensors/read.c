/* Reading a header, and checking it against the file's size before any tensor is read. */
#include <errno.h>
#include <inttypes.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/stat.h>
#include <unistd.h>

#include "store/safetensors/safetensors.h"
#include "store/safetensors/strict_json.h"

enum { LENGTH_SIZE = sizeof(uint64_t) };

static ob_status no_memory(ob_error *error)
{
    return ob_error_set(error, OB_NO_MEMORY, "out of memory");
}

static ob_status bad_tensor(const ob_safetensors_tensor *tensor, const char *fault, ob_error *error)
{
    return ob_error_set(error, OB_INVALID, "tensor '%.200s' %s", tensor->name, fault);
}

/* The parser makes a real number of an integer that is over 64 bits. */
static bool read_count(yyjson_val *array, size_t index, int64_t *count)
{
    yyjson_val *value = yyjson_arr_get(array, index);
    *count = yyjson_get_sint(value);
    return yyjson_is_int(value) && *count >= 0 && *count < INT64_MAX;
}

static bool keep_shape(ob_safetensors_tensor *tensor, const int64_t *shape)
{
    int64_t *copy = calloc(tensor->ndim + 1, sizeof *copy);
    if (copy != NULL)
        tensor->shape = memcpy(copy, shape, tensor->ndim * sizeof *copy);
    return copy != NULL;
}

/* `note` is "CODE BITS LANES DIM...". */
static bool restore_type(const char *note, ob_safetensors_tensor *tensor, int64_t *shape)
{
    int64_t numbers[3 + OB_SAFETENSORS_MAX_DIMS];
    int count = 0;
    for (char *end; *note != '\0'; note = end) {
        errno = 0;
        long long number = strtoll(note, &end, 10);
        if (errno != 0 || end == note || number < 0 || count == OB_COUNT(numbers))
            return false;
        numbers[count++] = number;
    }
    if (count < 3 || numbers[0] > UINT8_MAX || numbers[1] < 1 || numbers[1] > UINT8_MAX || numbers[2] < 1 ||
        numbers[2] > UINT16_MAX)
        return false;
    tensor->type = (ob_safetensors_type){numbers[0], numbers[1], numbers[2]};
    tensor->ndim = count - 3;
    memcpy(shape, numbers + 3, tensor->ndim * sizeof *shape);
    return true;
}

static ob_status read_tensor(yyjson_val *entry, const char *note, ob_safetensors_tensor *tensor, ob_error *error)
{
    const char *dtype = yyjson_get_str(yyjson_obj_get(entry, "dtype"));
    yyjson_val *dims = yyjson_obj_get(entry, "shape"), *offsets = yyjson_obj_get(entry, "data_offsets");
    if (dtype == NULL || !yyjson_is_arr(dims) || !yyjson_is_arr(offsets))
        return bad_tensor(tensor, "needs a dtype, a shape and data_offsets", error);
    if (!ob_safetensors_type_parse(dtype, &tensor->type))
        return ob_error_set(error, OB_INVALID, "tensor '%.200s' has the unknown dtype '%.40s'", tensor->name, dtype);
    if (yyjson_arr_size(dims) > OB_SAFETENSORS_MAX_DIMS)
        return bad_tensor(tensor, "has more than 64 dimensions", error);

    int64_t shape[OB_SAFETENSORS_MAX_DIMS], start, end;
    tensor->ndim = (int32_t)yyjson_arr_size(dims);
    for (int32_t i = 0; i < tensor->ndim; i++)
        if (!read_count(dims, i, &shape[i]))
            return bad_tensor(tensor, "has a dimension that is not a count", error);
    if (yyjson_arr_size(offsets) != 2 || !read_count(offsets, 0, &start) || !read_count(offsets, 1, &end) ||
        end < start)
        return bad_tensor(tensor, "has data_offsets that are not a start and an end", error);
    tensor->offset = start;
    tensor->size = end - start;

    ob_safetensors_tensor shaped = *tensor;
    shaped.shape = shape;
    uint64_t bits;
    if (!ob_safetensors_bits(&shaped, &bits) || bits % 8 != 0 || bits / 8 != tensor->size)
        return bad_tensor(tensor, "has a shape and dtype that do not match its data_offsets", error);

    if (note != NULL &&
        (!restore_type(note, &shaped, shape) || !ob_safetensors_bits(&shaped, &bits) || (bits + 7) / 8 != tensor->size))
        return bad_tensor(tensor, "does not match its entry in the metadata", error);
    tensor->type = shaped.type;
    tensor->ndim = shaped.ndim;
    tensor->has_type_note = note != NULL;
    return keep_shape(tensor, shape) ? OB_OK : no_memory(error);
}

/* Our own entries are left out. */
static ob_status read_metadata(ob_safetensors *header, yyjson_val *metadata, ob_error *error)
{
    if (metadata == NULL || yyjson_is_null(metadata))
        return OB_OK;
    if (!yyjson_is_obj(metadata))
        return ob_error_set(error, OB_INVALID, "its metadata is not an object");
    header->metadata = calloc(yyjson_obj_size(metadata) + 1, sizeof *header->metadata);
    if (header->metadata == NULL)
        return no_memory(error);
    yyjson_obj_iter members = yyjson_obj_iter_with(metadata);
    for (yyjson_val *name; (name = yyjson_obj_iter_next(&members)) != NULL;) {
        ob_safetensors_note note = {yyjson_get_str(name), yyjson_get_str(yyjson_obj_iter_get_val(name))};
        if (note.value == NULL)
            return ob_error_set(error, OB_INVALID, "its metadata entry '%.200s' is not a string", note.key);
        if (strncmp(note.key, OB_SAFETENSORS_TYPE_NOTE, strlen(OB_SAFETENSORS_TYPE_NOTE)) != 0)
            header->metadata[header->metadata_count++] = note;
    }
    return OB_OK;
}

static ob_status read_tensors(ob_safetensors *header, yyjson_val *root, const ob_json_names *metadata, ob_error *error)
{
    header->tensors = calloc(yyjson_obj_size(root) + 1, sizeof *header->tensors);
    ob_status status = header->tensors != NULL && metadata->sorted != NULL ? OB_OK : no_memory(error);
    yyjson_obj_iter members = yyjson_obj_iter_with(root);
    for (yyjson_val *name; status == OB_OK && (name = yyjson_obj_iter_next(&members)) != NULL;) {
        if (yyjson_equals_str(name, OB_SAFETENSORS_METADATA))
            continue;
        ob_safetensors_tensor *tensor = &header->tensors[header->count++];
        tensor->name = yyjson_get_str(name);
        char *note_name;
        if (asprintf(&note_name, OB_SAFETENSORS_TYPE_NOTE "%s", tensor->name) < 0)
            return no_memory(error);
        yyjson_val **found = ob_json_names_find(metadata, note_name);
        free(note_name);
        const char *note = found != NULL ? yyjson_get_str(yyjson_obj_iter_get_val(*found)) : NULL;
        status = read_tensor(yyjson_obj_iter_get_val(name), note, tensor, error);
    }
    return status;
}

static int by_position(const void *left, const void *right)
{
    const ob_safetensors_tensor *a = left, *b = right;
    if (a->offset != b->offset)
        return a->offset < b->offset ? -1 : 1;
    return a->size != b->size ? (a->size < b->size ? -1 : 1) : strcmp(a->name, b->name);
}

/* The tensors must tile the rest of the file, so that it holds nothing else. */
static ob_status place_tensors(ob_safetensors *header, uint64_t data_start, uint64_t file_size, ob_error *error)
{
    qsort(header->tensors, header->count, sizeof *header->tensors, by_position);
    uint64_t end = data_start;
    for (size_t i = 0; i < header->count; i++) {
        ob_safetensors_tensor *tensor = &header->tensors[i];
        tensor->offset += data_start;
        if (tensor->offset != end)
            return bad_tensor(tensor, tensor->offset < end ? "overlaps another" : "follows a gap", error);
        end += tensor->size;
    }
    if (end > file_size)
        return ob_error_set(error, OB_INVALID, "it is cut off: it has %" PRIu64 " of %" PRIu64 " bytes", file_size,
                            end);
    if (end < file_size)
        return ob_error_set(error, OB_INVALID, "it has %" PRIu64 " bytes after its last tensor", file_size - end);
    return OB_OK;
}

static bool starts_with(const void *bytes, size_t size, const char *prefix)
{
    return size >= strlen(prefix) && memcmp(bytes, prefix, strlen(prefix)) == 0;
}

static ob_status read_length(const void *bytes, size_t size, uint64_t file_size, uint64_t *length, ob_error *error)
{
    if (size < LENGTH_SIZE || file_size < LENGTH_SIZE)
        return ob_error_set(error, OB_INVALID, "it is %s", file_size == 0 ? "empty" : "cut off before its header");
    memcpy(length, bytes, LENGTH_SIZE);
    if (*length <= OB_SAFETENSORS_MAX_HEADER)
        return *length <= file_size - LENGTH_SIZE ? OB_OK
                                                  : ob_error_set(error, OB_INVALID, "it is cut off in its header");
    if (starts_with(bytes, size, "PK\3\4") || starts_with(bytes, size, "\x80\2"))
        return ob_error_set(error, OB_INVALID,
                            "it is a zip or a pickle, as torch.save writes, and those are never loaded; save it with "
                            "safetensors");
    if (starts_with(bytes, size, "version "))
        return ob_error_set(error, OB_INVALID, "it looks like a Git LFS pointer; fetch the data with 'git lfs pull'");
    return ob_error_set(error, OB_INVALID, "it is not a safetensors file, or its header is over 100 MB");
}

ob_status ob_safetensors_parse(const void *bytes, size_t size, uint64_t file_size, ob_safetensors *header,
                               ob_error *error)
{
    *header = (ob_safetensors){0};
    uint64_t length = 0;
    ob_status status = read_length(bytes, size, ob_min(size, file_size), &length, error);
    if (status == OB_OK)
        status = ob_safetensors_json_parse((const char *)bytes + LENGTH_SIZE, length, &header->json, error);
    if (status != OB_OK)
        return status;
    yyjson_val *root = yyjson_doc_get_root(header->json), *metadata = yyjson_obj_get(root, OB_SAFETENSORS_METADATA);
    if (yyjson_obj_size(root) - (metadata != NULL) > OB_SAFETENSORS_MAX_TENSORS)
        return ob_error_set(error, OB_INVALID, "it has too many entries: one file holds at most %d tensors",
                            OB_SAFETENSORS_MAX_TENSORS);
    if ((status = read_metadata(header, metadata, error)) != OB_OK)
        return status;
    ob_json_names notes = ob_json_names_sort(metadata);
    status = read_tensors(header, root, &notes, error);
    free(notes.sorted);
    return status == OB_OK ? place_tensors(header, LENGTH_SIZE + length, file_size, error) : status;
}

static ob_status read_at(int fd, void *into, uint64_t size, uint64_t offset, ob_error *error)
{
    for (uint64_t done = 0; done < size;) {
        ssize_t got = pread(fd, (char *)into + done, size - done, (off_t)(offset + done));
        if (got == 0)
            return ob_error_set(error, OB_INVALID, "the file was cut off while it was being read");
        if (got < 0 && errno != EINTR)
            return ob_error_set(error, OB_SYSTEM, "%s", strerror(errno));
        done += got > 0 ? got : 0;
    }
    return OB_OK;
}

static ob_status read_header(int fd, ob_safetensors *header, ob_error *error)
{
    struct stat file;
    if (fstat(fd, &file) != 0)
        return ob_error_set(error, OB_SYSTEM, "%s", strerror(errno));
    if (!S_ISREG(file.st_mode))
        return ob_error_set(error, OB_INVALID, "it is not a regular file");
    char first[LENGTH_SIZE];
    size_t size = ob_min(sizeof first, file.st_size);
    uint64_t length = 0;
    ob_status status = read_at(fd, first, size, 0, error);
    if (status == OB_OK)
        status = read_length(first, size, file.st_size, &length, error);
    if (status != OB_OK)
        return status;
    size = LENGTH_SIZE + length;
    char *bytes = malloc(size);
    if (bytes == NULL)
        return no_memory(error);
    status = read_at(fd, bytes, size, 0, error);
    if (status == OB_OK)
        status = ob_safetensors_parse(bytes, size, file.st_size, header, error);
    free(bytes);
    return status;
}

ob_status ob_safetensors_read(int fd, const char *path, ob_safetensors *header, ob_error *error)
{
    *header = (ob_safetensors){0};
    ob_error cause;
    ob_status status = read_header(fd, header, &cause);
    return status == OB_OK ? OB_OK : ob_error_set(error, status, "cannot read %.200s: %s", path, cause.message);
}

ob_status ob_safetensors_read_tensor(int fd, const ob_safetensors_tensor *tensor, void *into, ob_error *error)
{
    ob_error cause;
    ob_status status = read_at(fd, into, tensor->size, tensor->offset, &cause);
    return status == OB_OK
               ? OB_OK
               : ob_error_set(error, status, "cannot read tensor '%.200s': %s", tensor->name, cause.message);
}

const char *ob_safetensors_metadata(const ob_safetensors *header, const char *key)
{
    for (size_t i = 0; i < header->metadata_count; i++)
        if (strcmp(header->metadata[i].key, key) == 0)
            return header->metadata[i].value;
    return NULL;
}

void ob_safetensors_free(ob_safetensors *header)
{
    for (size_t i = 0; i < header->count; i++)
        free((void *)header->tensors[i].shape);
    free(header->tensors);
    free(header->metadata);
    yyjson_doc_free(header->json);
    *header = (ob_safetensors){0};
}
