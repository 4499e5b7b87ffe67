#include "client/kernel/images.h"

#include "client/session/parcel.h"
#include "client/session/transfer_progress.h"
#include "generated/client_calls.h"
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

static CUresult find_images(const void *image, size_t limit, ob_buffer *found)
{
    const int32_t magic = OB_WRAPPER_MAGIC;
    bool from_file = limit != OB_MAX_COMMAND;
    if (from_file || strncmp(image, (const char *)&magic, sizeof magic) != 0)
        return add_found(found, image, limit);
    const ob_image_wrapper *wrapper = image;
    CUresult result = add_found(found, wrapper->image, limit);
    if (wrapper->version == OB_WRAPPER_LINKED && wrapper->linked != NULL)
        for (const void **linked = wrapper->linked; result == CUDA_SUCCESS && *linked != NULL; linked++)
            result = add_found(found, *linked, limit);
    return result;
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
        ob_commands_mark_progress(thread, size);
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

CUresult ob_images_send(ob_thread *thread, const void *image, size_t limit, ob_images *images)
{
    *images = (ob_images){0};
    ob_buffer found = {0};
    CUresult result = find_images(image, limit, &found);
    const found_image *each = (const found_image *)found.bytes;
    size_t count = found.size / sizeof *each;
    for (size_t i = 0; result == CUDA_SUCCESS && i < count; i++)
        result = send_image(thread, &each[i], images);
    ob_pause();
    for (size_t i = 0; result == CUDA_SUCCESS && i < count; i++)
        if (!ob_digest_add(&images->digest, each[i].bytes, each[i].size))
            result = CUDA_ERROR_OUT_OF_MEMORY;
    ob_resume();
    ob_buffer_free(&found);
    return result;
}
