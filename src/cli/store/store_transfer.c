/* `outboard store put`, `get`, `import` and `export`. */
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "cli/options/nearest.h"
#include "cli/options/options.h"
#include "cli/store/store.h"
#include "cli/store/store_file.h"
#include "cli/store/store_npy.h"
#include "store/safetensors/checkpoint.h"
#include "store/tensor.h"

static bool has_extension(const char *path, const char *extension)
{
    const char *dot = strrchr(path, '.');
    return dot != NULL && strcasecmp(dot, extension) == 0;
}

/* By the library's own names, so that what `ls` prints is what this takes. */
static ob_type parse_type(const char *name)
{
    ob_type pairs = {OB_TYPE_FLOAT4_E2M1FN, 4, 2};
    if (strcasecmp(name, ob_type_name(pairs)) == 0)
        return pairs;
    static const uint8_t widths[][5] = {
        [OB_TYPE_INT] = {8, 16, 32, 64}, [OB_TYPE_UINT] = {8, 16, 32, 64},  [OB_TYPE_FLOAT] = {16, 32, 64},
        [OB_TYPE_BFLOAT] = {16},         [OB_TYPE_COMPLEX] = {32, 64, 128}, [OB_TYPE_FLOAT6_E2M3FN] = {6},
        [OB_TYPE_FLOAT6_E3M2FN] = {6},   [OB_TYPE_FLOAT4_E2M1FN] = {4}};
    ob_nearest nearest = {.typed = name};
    for (size_t code = 0; code < OB_COUNT(widths); code++) {
        for (const uint8_t *bits = widths[code][0] != 0 ? widths[code] : (const uint8_t *)"\10"; *bits != 0; bits++) {
            ob_type type = {code, *bits, 1};
            if (strcasecmp(name, ob_type_name(type)) == 0)
                return type;
            ob_nearest_offer(&nearest, ob_type_name(type));
        }
    }
    ob_store_job_fail(OB_EXIT_USAGE, "--dtype is \"%.100s\", which is no type; the nearest is %s", name, nearest.name);
}

static void shape_raw_bytes(const ob_store_job *job, size_t size, ob_tensor *tensor)
{
    tensor->type = parse_type(ob_flags.dtype);
    tensor->rank = 1;
    tensor->shape[0] = (int64_t)(size * 8 / tensor->type.bits / tensor->type.lanes);
    const char *end = ob_flags.shape != NULL ? ob_shape_parse(ob_flags.shape, tensor) : "";
    if (end == NULL || *end != '\0' || ob_tensor_size(tensor) == SIZE_MAX)
        ob_store_job_fail(OB_EXIT_USAGE, "--shape is \"%.100s\"; write up to 16 counts, as in 1000,64", ob_flags.shape);
    if (ob_tensor_size(tensor) != size)
        ob_store_job_fail(EXIT_FAILURE, "%.300s has %zu bytes, but that type and shape take %zu", job->operands[1],
                          size, ob_tensor_size(tensor));
}

void ob_store_put_file(ob_store_job *job)
{
    const char *path = job->operands[1], *fault = NULL;
    size_t size;
    ob_tensor tensor = {.name = job->operands[0], .data = ob_input_map(path, &size)};
    if (ob_npy_is(tensor.data, size))
        fault = ob_flags.dtype != NULL || ob_flags.shape != NULL ? "a .npy file has its own type and shape"
                                                                 : ob_npy_parse(tensor.data, size, &tensor);
    else if (ob_flags.dtype != NULL)
        shape_raw_bytes(job, size, &tensor);
    else
        fault = "it is not a .npy file; give --dtype for raw bytes, or use `outboard store import` for safetensors";
    if (fault != NULL)
        ob_store_job_fail(EXIT_FAILURE, "cannot read %.300s: %s", path, fault);
    ob_store_job_connect(job);
    ob_store_job_report_write(job, "stored", &tensor, 1, ob_store_job_put(job, &tensor, 1));
}

/* Returns the end of the tensors that it has filled in. */
static ob_tensor *map_shard(const ob_checkpoint_shard *shard, const char *prefix, ob_tensor *next)
{
    size_t size;
    uint8_t *bytes = ob_input_map(shard->path, &size);
    for (size_t i = 0; i < shard->header.count; i++, next++) {
        const ob_safetensors_tensor *found = &shard->header.tensors[i];
        if (found->offset + found->size > size)
            ob_store_job_fail(EXIT_FAILURE, "%.300s was cut off while it was being read", shard->path);
        if (found->ndim > OB_TENSOR_MAX_RANK)
            ob_store_job_fail(EXIT_FAILURE, "'%.200s' has more than %d dimensions", found->name, OB_TENSOR_MAX_RANK);
        char *name = ob_store_job_allocate(strlen(prefix) + strlen(found->name), 1);
        stpcpy(stpcpy(name, prefix), found->name);
        *next = (ob_tensor){.name = name,
                            .data = bytes + found->offset,
                            .type = {found->type.code, found->type.bits, found->type.lanes},
                            .rank = found->ndim};
        memcpy(next->shape, found->shape, found->ndim * sizeof *found->shape);
        if (!found->has_type_note)
            ob_pair_fp4(&next->type, next->rank, next->shape); /* as safetensors does for PyTorch */
    }
    return next;
}

void ob_store_import_file(ob_store_job *job)
{
    ob_checkpoint checkpoint;
    ob_error error;
    if (ob_checkpoint_read(job->operands[0], &checkpoint, &error) != OB_OK)
        ob_store_job_fail(EXIT_FAILURE, "%s", error.message);
    size_t count = 0;
    for (size_t i = 0; i < checkpoint.count; i++)
        count += checkpoint.shards[i].header.count;
    ob_tensor *tensors = ob_store_job_allocate(count, sizeof *tensors), *next = tensors;
    for (size_t i = 0; i < checkpoint.count; i++)
        next = map_shard(&checkpoint.shards[i], ob_flags.prefix != NULL ? ob_flags.prefix : "", next);
    ob_checkpoint_free(&checkpoint);
    ob_store_job_connect(job);
    ob_store_job_report_write(job, "stored", tensors, count, ob_store_job_put(job, tensors, count));
    for (size_t i = 0; i < count; i++)
        free((char *)tensors[i].name);
    free(tensors);
}

/* Opens the draft, writes its header, and points each tensor at its place. Names lose their first `skip` bytes. */
static void draft_safetensors(const char *path, ob_tensor *tensors, size_t count, size_t skip)
{
    ob_safetensors_note layout = {"format", "pt"}; /* without it, some releases of transformers refuse a file */
    ob_safetensors header = {ob_store_job_allocate(count, sizeof *header.tensors), count, &layout, 1, NULL};
    for (size_t i = 0; i < count; i++) {
        const ob_tensor *each = &tensors[i];
        header.tensors[i] = (ob_safetensors_tensor){.name = each->name + skip,
                                                    .type = {each->type.code, each->type.bits, each->type.lanes},
                                                    .ndim = (int32_t)each->rank,
                                                    .shape = each->shape};
    }
    ob_buffer start = {0};
    ob_error error;
    if (ob_safetensors_format(&header, &start, &error) != OB_OK)
        ob_store_job_fail(EXIT_FAILURE, "%s", error.message);
    size_t size = start.size;
    for (size_t i = 0; i < count; i++)
        size += header.tensors[i].size;
    uint8_t *bytes = memcpy(ob_draft_open(path, size, ob_flags.key_file), start.bytes, start.size);
    for (size_t i = 0; i < count; i++)
        tensors[i].data = bytes + header.tensors[i].offset;
    ob_buffer_free(&start);
    free(header.tensors);
}

static ob_store_pin *pin_for_writing(ob_store_job *job, const char *path)
{
    if (ob_flags.json != NULL && strcmp(path, "-") == 0)
        ob_store_job_fail(OB_EXIT_USAGE, "the tensors and --json cannot both go to stdout; name a file");
    ob_store_pin *pin;
    ob_store_job_connect(job);
    ob_store_job_check(ob_store_pin_newest(job->store, &pin));
    return pin;
}

static void fill_draft(ob_store_job *job, ob_tensor *tensors, size_t count, ob_store_pin *pin)
{
    uint64_t version = ob_store_job_get(job, tensors, count, pin);
    ob_store_pin_release(pin);
    ob_draft_commit();
    ob_store_job_report(job, "wrote", tensors, count, version);
}

void ob_store_get_file(ob_store_job *job)
{
    const char *path = job->operands[1];
    ob_tensor tensor = {.name = job->operands[0]};
    ob_store_pin *pin = pin_for_writing(job, path);
    ob_store_job_check(ob_store_describe(job->store, &tensor, 1, &(ob_store_call){sizeof(ob_store_call), .pin = pin}));
    if (has_extension(path, ".safetensors")) {
        draft_safetensors(path, &tensor, 1, 0);
    } else {
        char header[OB_NPY_MAX_HEADER];
        size_t size = 0;
        if (has_extension(path, ".npy") && (size = ob_npy_format(&tensor, header)) == 0)
            ob_store_job_fail(EXIT_FAILURE, "a .npy file cannot hold %s; name a .safetensors file",
                              ob_type_name(tensor.type));
        tensor.data = mempcpy(ob_draft_open(path, size + ob_tensor_size(&tensor), ob_flags.key_file), header, size);
    }
    fill_draft(job, &tensor, 1, pin);
}

void ob_store_export_file(ob_store_job *job)
{
    const char *path = job->operands[0], *prefix = ob_flags.prefix != NULL ? ob_flags.prefix : "";
    ob_store_pin *pin = pin_for_writing(job, path);
    ob_tensor *tensors;
    size_t count;
    ob_store_job_check(
        ob_store_list(job->store, prefix, &tensors, &count, &(ob_store_call){sizeof(ob_store_call), .pin = pin}));
    if (count == 0) /* likely a wrong space or prefix, for which a good file should not be lost */
        ob_store_job_fail(EXIT_FAILURE, "there are no tensors to export; check --space and --prefix");
    draft_safetensors(path, tensors, count, strlen(prefix));
    fill_draft(job, tensors, count, pin);
    ob_store_free(tensors);
}
