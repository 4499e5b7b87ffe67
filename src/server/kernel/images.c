#include "server/kernel/images.h"

#include <pthread.h>
#include <stdlib.h>

#include "base/table.h"
#include "protocol/image.h"
#include "server/core/call.h"
#include "server/core/outbox.h"
#include "server/transfer/parcel.h"

typedef struct image {
    size_t size, filled;
    _Alignas(max_align_t) uint8_t bytes[];
} image;

static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;
static ob_table waiting; /* by the client's names */

static image *take_image(ob_handle name)
{
    pthread_mutex_lock(&lock);
    image *found = ob_table_get(&waiting, name);
    if (found != NULL)
        ob_table_remove(&waiting, name);
    pthread_mutex_unlock(&lock);
    return found;
}

CUresult ob_serve_obImageParcel(ob_handle name, size_t image_size, size_t size)
{
    if (name == 0 || image_size > OB_MAX_COMMAND)
        ob_call_malformed(ob_call_current());
    image *growing = take_image(name);
    if (growing == NULL && (growing = malloc(sizeof *growing + image_size)) != NULL)
        *growing = (image){.size = image_size};
    if (growing == NULL)
        ob_outbox_give_up("no memory for a module of %zu bytes", image_size);
    if (size > growing->size - growing->filled)
        ob_call_malformed(ob_call_current());
    memcpy(growing->bytes + growing->filled, ob_parcel_take(size), size);
    ob_parcel_finish();
    growing->filled += size;
    pthread_mutex_lock(&lock);
    bool kept = ob_table_put(&waiting, name, growing);
    pthread_mutex_unlock(&lock);
    if (!kept)
        ob_outbox_give_up("the server is out of memory");
    return CUDA_SUCCESS;
}

static const void *take_named(ob_images *images, ob_handle name, size_t *size)
{
    void *taken = take_image(name);
    if (taken == NULL)
        return NULL;
    uint8_t *note = ob_buffer_extend(&images->taken, sizeof taken);
    if (note == NULL)
        ob_outbox_give_up("the server is out of memory");
    memcpy(note, &taken, sizeof taken);
    *size = ((image *)taken)->filled;
    return ((image *)taken)->bytes;
}

static const void *take_next(ob_images *images, ob_reader *reader, size_t *size)
{
    const void *bytes = ob_get_block(reader, size);
    return bytes != NULL ? bytes : take_named(images, ob_get_word(reader), size);
}

const void *ob_images_take_input(const void *wire, size_t size, ob_images *images, size_t *length)
{
    ob_reader reader = ob_reader_over((void *)wire, wire != NULL ? size : 0);
    return take_next(images, &reader, length);
}

ob_images ob_images_take(const void *wire, size_t size, unsigned count)
{
    ob_images images = {0};
    const void **list = ob_call_scratch(ob_call_current(), NULL, ob_array_size((uint64_t)count + 1, sizeof *list));
    ob_reader reader = ob_reader_over((void *)wire, wire != NULL ? size : 0);
    bool sound = count > 0;
    for (unsigned i = 0; list != NULL && i < count; i++) {
        size_t length;
        list[i] = take_next(&images, &reader, &length);
        sound = sound && list[i] != NULL && ob_image_size(list[i], length) != 0;
    }
    images.list = sound ? list : NULL;
    return images;
}

void ob_images_free(ob_images *images)
{
    for (size_t i = 0; i < images->taken.size / sizeof(void *); i++)
        free(((void **)images->taken.bytes)[i]);
    ob_buffer_free(&images->taken);
}

bool ob_images_are_waiting(void)
{
    pthread_mutex_lock(&lock);
    bool any = waiting.count > 0;
    pthread_mutex_unlock(&lock);
    return any;
}
