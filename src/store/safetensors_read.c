#include <errno.h>
#include <inttypes.h>
#include <stdlib.h>
#include <string.h>
#include <sys/stat.h>
#include <unistd.h>

#include "store/safetensors.h"
#include "store/safetensors_json.h"

enum { LENGTH_SIZE = sizeof(uint64_t) };

static ob_status no_memory(ob_error *error)
{
    return ob_error_set(error, OB_NO_MEMORY, "out of memory");
}

static ob_status bad_tensor(const ob_safetensors_tensor *tensor, const char *fault, ob_error *error)
{
    return ob_error_set(error, OB_INVALID, "tensor '%.200s' %s", tensor->name, fault);
}

/* json-c gives INT64_MAX for anything larger. */
static bool read_count(json_object *array, size_t index, int64_t *count)
{
    json_object *value = json_object_array_get_idx(array, index);
    *count = json_object_get_int64(value);
    return json_object_is_type(value, json_type_int) && *count >= 0 && *count < INT64_MAX;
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

static ob_status read_tensor(json_object *entry, json_object *types, ob_safetensors_tensor *tensor, ob_error *error)
{
    json_object *dtype = ob_safetensors_json_member(entry, "dtype", json_type_string);
    json_object *dims = ob_safetensors_json_member(entry, "shape", json_type_array);
    json_object *offsets = ob_safetensors_json_member(entry, "data_offsets", json_type_array);
    if (dtype == NULL || dims == NULL || offsets == NULL)
        return bad_tensor(tensor, "needs a dtype, a shape and data_offsets", error);
    if (!ob_safetensors_type_parse(json_object_get_string(dtype), &tensor->type))
        return ob_error_set(error, OB_INVALID, "tensor '%.200s' has the unknown dtype '%.40s'", tensor->name,
                            json_object_get_string(dtype));
    if (json_object_array_length(dims) > OB_SAFETENSORS_MAX_DIMS)
        return bad_tensor(tensor, "has more than 64 dimensions", error);

    int64_t shape[OB_SAFETENSORS_MAX_DIMS], start, end;
    tensor->ndim = (int32_t)json_object_array_length(dims);
    for (int32_t i = 0; i < tensor->ndim; i++)
        if (!read_count(dims, i, &shape[i]))
            return bad_tensor(tensor, "has a dimension that is not a count", error);
    if (json_object_array_length(offsets) != 2 || !read_count(offsets, 0, &start) || !read_count(offsets, 1, &end) ||
        end < start)
        return bad_tensor(tensor, "has data_offsets that are not a start and an end", error);
    tensor->offset = start;
    tensor->size = end - start;

    ob_safetensors_tensor shaped = *tensor;
    shaped.shape = shape;
    uint64_t bits;
    if (!ob_safetensors_bits(&shaped, &bits) || bits % 8 != 0 || bits / 8 != tensor->size)
        return bad_tensor(tensor, "has a shape and dtype that do not match its data_offsets", error);

    json_object *note = ob_safetensors_json_member(types, tensor->name, json_type_string);
    if (note != NULL && (!restore_type(json_object_get_string(note), &shaped, shape) ||
                         !ob_safetensors_bits(&shaped, &bits) || (bits + 7) / 8 != tensor->size))
        return bad_tensor(tensor, "does not match its entry in the metadata", error);
    tensor->type = shaped.type;
    tensor->ndim = shaped.ndim;
    tensor->has_type_note = note != NULL;
    return keep_shape(tensor, shape) ? OB_OK : no_memory(error);
}

/* Our own entries go to `types`, by tensor, and the rest to the header. */
static ob_status read_metadata(ob_safetensors *header, json_object *types, ob_error *error)
{
    json_object *metadata = json_object_object_get(header->json, OB_SAFETENSORS_METADATA);
    if (metadata == NULL)
        return OB_OK;
    if (!json_object_is_type(metadata, json_type_object))
        return ob_error_set(error, OB_INVALID, "its metadata is not an object");
    header->metadata = calloc(json_object_object_length(metadata) + 1, sizeof *header->metadata);
    if (header->metadata == NULL)
        return no_memory(error);
    const size_t prefix = strlen(OB_SAFETENSORS_TYPE_NOTE);
    json_object_object_foreach (metadata, key, value) {
        if (!json_object_is_type(value, json_type_string))
            return ob_error_set(error, OB_INVALID, "its metadata entry '%.200s' is not a string", key);
        if (strncmp(key, OB_SAFETENSORS_TYPE_NOTE, prefix) != 0)
            header->metadata[header->metadata_count++] = (ob_safetensors_note){key, json_object_get_string(value)};
        else if (json_object_object_add(types, key + prefix, json_object_get(value)) != 0)
            return no_memory(error);
    }
    return OB_OK;
}

static ob_status read_tensors(ob_safetensors *header, json_object *types, ob_error *error)
{
    header->tensors = calloc(json_object_object_length(header->json) + 1, sizeof *header->tensors);
    if (header->tensors == NULL)
        return no_memory(error);
    json_object_object_foreach (header->json, name, entry) {
        if (strcmp(name, OB_SAFETENSORS_METADATA) == 0)
            continue;
        ob_safetensors_tensor *tensor = &header->tensors[header->count++];
        tensor->name = name;
        ob_status status = read_tensor(entry, types, tensor, error);
        if (status != OB_OK)
            return status;
    }
    return OB_OK;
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
    json_object *types = json_object_new_object();
    if (types == NULL)
        return no_memory(error);
    status = read_metadata(header, types, error);
    if (status == OB_OK)
        status = read_tensors(header, types, error);
    json_object_put(types);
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
    json_object_put(header->json);
    *header = (ob_safetensors){0};
}
