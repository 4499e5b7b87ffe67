#include "client/kernel/images.h"

#include <stdlib.h>

#include "client/model/device.h"
#include "client/session/parcel.h"
#include "client/session/transfer_progress.h"
#include "generated/client_calls.h"
#include "protocol/fat_binary.h"
#include "protocol/image.h"

enum { SMALLEST_PARCEL = 8 << 10 };

typedef struct found_image {
    const uint8_t *bytes;
    size_t size;
} found_image;

static CUresult add_found(ob_buffer *found, const void *image, size_t limit)
{
    size_t size = image != NULL ? ob_image_size(image, limit) : 0;
    if (size == 0)
        return CUDA_ERROR_INVALID_IMAGE;
    uint8_t *at = ob_buffer_extend(found, sizeof(found_image));
    if (at == NULL)
        return CUDA_ERROR_OUT_OF_MEMORY;
    *(found_image *)at = (found_image){image, size};
    return CUDA_SUCCESS;
}

static bool names_a_target(const ob_jit_options *options)
{
    for (uint32_t i = 0; i < ob_min(options->count, OB_MAX_JIT_OPTIONS); i++)
        if (options->keys[i] == CU_JIT_TARGET)
            return true;
    return false;
}

/* All of the session's GPUs, whichever is current: a library enters each context that uses it. */
static ob_code_targets targets_of(const ob_session *session)
{
    ob_code_targets targets = {0};
    for (CUdevice device = 0; device < ob_device_count && targets.count < OB_COUNT(targets.architectures); device++) {
        if (ob_devices[device].session != session)
            continue;
        targets.architectures[targets.count++] =
            10 * (unsigned)ob_device_attribute(device, CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR) +
            (unsigned)ob_device_attribute(device, CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MINOR);
        targets.keep_alternatives |= ob_devices[device].facts.is_jit_forced != 0;
    }
    return targets;
}

/* The driver takes a wrapper with linked images as a library, but refuses it as a module, and so must see them there.
 */
static CUresult find_images(const void *image, size_t limit, bool is_module, const ob_code_targets *targets,
                            ob_buffer *found)
{
    const int32_t magic = OB_WRAPPER_MAGIC;
    bool from_file = limit != OB_MAX_COMMAND;
    if (from_file || strncmp(image, (const char *)&magic, sizeof magic) != 0)
        return add_found(found, image, limit);
    const ob_image_wrapper *wrapper = image;
    CUresult result = add_found(found, wrapper->image, limit);
    if (result == CUDA_SUCCESS && wrapper->version == OB_WRAPPER_LINKED && wrapper->linked != NULL &&
        (is_module || !ob_fat_binary_is_ready(wrapper->image, ((const found_image *)found->bytes)->size, targets)))
        for (const void **linked = wrapper->linked; result == CUDA_SUCCESS && *linked != NULL; linked++)
            result = add_found(found, *linked, limit);
    return result;
}

/* Points `image` at a trimmed copy, which it returns for the caller to free, or else leaves it whole. */
static void *trim(found_image *image, const ob_code_targets *targets)
{
    size_t size = ob_fat_binary_trim(image->bytes, image->size, targets, NULL);
    uint8_t *copy = size > 0 ? malloc(size) : NULL;
    if (copy == NULL)
        return NULL;
    ob_pause();
    ob_fat_binary_trim(image->bytes, image->size, targets, copy);
    ob_resume();
    *image = (found_image){copy, size};
    return copy;
}

static CUresult send_ahead(ob_thread *thread, const found_image *image, ob_handle name)
{
    CUresult result = image->size <= OB_MAX_COMMAND ? CUDA_SUCCESS : CUDA_ERROR_INVALID_VALUE;
    if (result == CUDA_SUCCESS)
        ob_transfer_expect(OB_UP, image->size);
    for (size_t done = 0, size; result == CUDA_SUCCESS && done < image->size; done += size) {
        size = ob_min(image->size - done, OB_CONTENT_PIECE);
        ob_parcel_plan plan = ob_parcel_plan_image(thread->session->parcels, image->bytes + done, size, image->size);
        if ((result = ob_submit_obImageParcel(thread, OB_POST, name, image->size, size)) == CUDA_SUCCESS)
            result = ob_parcel_send(thread->session->parcels, &plan);
    }
    return result;
}

static CUresult send_image(ob_thread *thread, const found_image *image, ob_images *images)
{
    bool goes_ahead = image->size >= SMALLEST_PARCEL;
    uint8_t *at =
        ob_buffer_extend(&images->list, goes_ahead ? 2 * OB_WORD : ob_block_wire_size(image->bytes, image->size));
    if (at == NULL)
        return CUDA_ERROR_OUT_OF_MEMORY;
    images->count++;
    ob_put_block(&at, goes_ahead ? NULL : image->bytes, image->size);
    if (!goes_ahead)
        return CUDA_SUCCESS;
    ob_handle name = ob_session_pick_handle(thread->session);
    ob_put_word(&at, name);
    return send_ahead(thread, image, name);
}

static CUresult add_to_digest(const found_image *image, ob_digest *digest)
{
    ob_pause();
    bool added = ob_digest_add(digest, image->bytes, image->size);
    ob_resume();
    return added ? CUDA_SUCCESS : CUDA_ERROR_OUT_OF_MEMORY;
}

CUresult ob_images_send(ob_thread *thread, const void *image, size_t limit, bool is_module,
                        const ob_jit_options *options, ob_images *images)
{
    *images = (ob_images){0};
    ob_code_targets targets = names_a_target(options) ? (ob_code_targets){0} : targets_of(thread->session);
    ob_buffer found = {0};
    CUresult result = find_images(image, limit, is_module, &targets, &found);
    found_image *each = (found_image *)found.bytes;
    for (size_t i = 0; result == CUDA_SUCCESS && i < found.size / sizeof *each; i++) {
        bool is_only = found.size == sizeof *each;
        images->is_fat = i > 0 ? images->is_fat : ob_image_is_fat(each[i].bytes);
        images->is_ready = is_only && ob_fat_binary_is_ready(each[i].bytes, each[i].size, &targets);
        images->sole = is_only ? each[i].bytes : NULL;
        images->sole_size = each[i].size;
        void *copy = trim(&each[i], &targets);
        images->is_inline = is_only && each[i].size < SMALLEST_PARCEL;
        if ((result = send_image(thread, &each[i], images)) == CUDA_SUCCESS)
            result = add_to_digest(&each[i], &images->digest);
        free(copy);
        targets.keep_alternatives = true; /* the images after the first are linked */
    }
    ob_buffer_free(&found);
    return result;
}

CUresult ob_images_send_input(ob_thread *thread, CUjitInputType type, const void *input, size_t size,
                              const ob_jit_options *own, const ob_jit_options *of_link, ob_images *images)
{
    *images = (ob_images){0};
    if (input == NULL)
        return CUDA_SUCCESS; /* an empty list, which the worker refuses */
    bool goes_whole = type != CU_JIT_INPUT_FATBINARY || names_a_target(own) || names_a_target(of_link);
    ob_code_targets targets = goes_whole ? (ob_code_targets){0} : targets_of(thread->session);
    targets.keep_alternatives = true;
    found_image image = {input, size};
    void *copy = trim(&image, &targets);
    CUresult result = send_image(thread, &image, images);
    free(copy);
    return result;
}
