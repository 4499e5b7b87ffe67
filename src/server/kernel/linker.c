/* The JIT linker. The driver writes to a link's options and logs until it is destroyed, so they are kept here. */
#include <pthread.h>
#include <stdlib.h>

#include "protocol/image.h"
#include "server/core/call.h"
#include "server/core/driver.h"
#include "server/core/handles.h"
#include "server/kernel/images.h"
#include "server/kernel/jit.h"

typedef struct link_state {
    pthread_mutex_t lock; /* held through each step */
    CUlinkState real;
    ob_jit_options options;
    void *values[OB_MAX_JIT_OPTIONS];
    char *info_log, *error_log;
    void *image;
    size_t image_size;
    char logs[];
} link_state;

/* Held for reading through each step, so that no link is freed under one. */
static pthread_rwlock_t destroying = PTHREAD_RWLOCK_INITIALIZER;

static link_state *find(ob_handle handle)
{
    void *link;
    return ob_handles_import(OB_HANDLE_CUlinkState, handle, &link) ? link : NULL;
}

/* Null, with nothing held, if there is no such link. */
static link_state *begin_step(ob_handle handle)
{
    pthread_rwlock_rdlock(&destroying);
    link_state *link = find(handle);
    if (link != NULL)
        pthread_mutex_lock(&link->lock);
    else
        pthread_rwlock_unlock(&destroying);
    return link;
}

static void end_step(link_state *link)
{
    pthread_mutex_unlock(&link->lock);
    pthread_rwlock_unlock(&destroying);
}

static void copy_log(char *to, size_t capacity, const char *log, size_t size)
{
    if (to != NULL && log != NULL)
        memcpy(to, log, ob_text_size(log, ob_min(capacity, size)));
}

static void describe(const link_state *link, ob_jit_options *report, char *info_log, size_t info_size, char *error_log,
                     size_t error_size)
{
    if (report != NULL) {
        *report = link->options;
        ob_jit_repack(report, link->values);
    }
    copy_log(info_log, info_size, link->info_log, link->options.info_log_size);
    copy_log(error_log, error_size, link->error_log, link->options.error_log_size);
}

CUresult ob_serve_obLinkCreate(ob_handle handle, ob_jit_options *options, const void *symbols, char *info_log,
                               char *error_log)
{
    if (options == NULL || ob_max(options->info_log_size, options->error_log_size) > OB_MAX_JIT_LOG)
        return CUDA_ERROR_INVALID_VALUE;
    if (!ob_handles_is_free(handle))
        return CUDA_ERROR_INVALID_HANDLE;
    size_t info_size = options->info_log_size, error_size = options->error_log_size;
    link_state *link = calloc(1, sizeof *link + info_size + 1 + error_size + 1);
    if (link == NULL)
        return CUDA_ERROR_OUT_OF_MEMORY;
    pthread_mutex_init(&link->lock, NULL);
    link->options = *options;
    link->info_log = info_log != NULL ? link->logs : NULL;
    link->error_log = error_log != NULL ? link->logs + info_size + 1 : NULL;
    CUresult result = ob_jit_unpack(options, symbols, link->info_log, link->error_log, link->values);
    if (result == CUDA_SUCCESS) {
        result = ob_driver.cuLinkCreate_v2(options->count, link->options.keys, link->values, &link->real);
        describe(link, options, info_log, info_size, error_log, error_size);
    }
    if (result == CUDA_SUCCESS && (result = ob_handles_adopt(OB_HANDLE_CUlinkState, handle, link, 0)) != CUDA_SUCCESS)
        ob_driver.cuLinkDestroy(link->real);
    if (result != CUDA_SUCCESS)
        free(link);
    return result;
}

/* The driver reads text up to its NUL and an image as far as its headers say, whatever size it is told. */
static CUresult add_whole(link_state *link, CUjitInputType type, const void *data, size_t size, const char *name,
                          ob_jit_options *options, void **values)
{
    char *input = malloc(size + 1);
    if (input == NULL)
        return CUDA_ERROR_OUT_OF_MEMORY;
    memcpy(input, data, size);
    input[size] = '\0';
    CUresult result = CUDA_ERROR_INVALID_IMAGE;
    if ((type != CU_JIT_INPUT_CUBIN && type != CU_JIT_INPUT_FATBINARY) || ob_image_size(input, size + 1) > 0)
        result = ob_driver.cuLinkAddData_v2(link->real, type, input, size, name, options->count, options->keys, values);
    free(input);
    return result;
}

CUresult ob_serve_obLinkAdd(ob_handle handle, CUjitInputType type, const void *input, size_t size, const char *name,
                            ob_jit_options *options, const void *symbols, ob_jit_options *report, char *info_log,
                            uint32_t info_size, char *error_log, uint32_t error_size)
{
    ob_images taken = {0};
    size_t length;
    const void *data = ob_images_take_input(input, size, &taken, &length);
    link_state *link = begin_step(handle);
    if (link == NULL) {
        ob_images_free(&taken);
        return CUDA_ERROR_INVALID_HANDLE;
    }
    CUresult result = CUDA_ERROR_INVALID_VALUE;
    void *values[OB_MAX_JIT_OPTIONS];
    if (data != NULL && options != NULL) {
        /* An input has no logs of its own. If it names some, the driver is offered the link's. */
        options->info_log_size = link->options.info_log_size;
        options->error_log_size = link->options.error_log_size;
        result = ob_jit_unpack(options, symbols, link->info_log, link->error_log, values);
    }
    if (result == CUDA_SUCCESS) {
        result = add_whole(link, type, data, length, name, options, values);
        ob_jit_repack(options, values);
    }
    ob_images_free(&taken);
    describe(link, report, info_log, info_size, error_log, error_size);
    end_step(link);
    return result;
}

CUresult ob_serve_obLinkComplete(ob_handle handle, size_t *image_size, void *start, ob_jit_options *report,
                                 char *info_log, uint32_t info_size, char *error_log, uint32_t error_size)
{
    link_state *link = begin_step(handle);
    if (link == NULL)
        return CUDA_ERROR_INVALID_HANDLE;
    CUresult result = ob_driver.cuLinkComplete(link->real, &link->image, &link->image_size);
    if (result != CUDA_SUCCESS)
        link->image_size = 0;
    if (image_size != NULL)
        *image_size = link->image_size;
    if (start != NULL && link->image_size > 0)
        memcpy(start, link->image, ob_min(link->image_size, OB_LINK_IMAGE_START));
    describe(link, report, info_log, info_size, error_log, error_size);
    end_step(link);
    return result;
}

CUresult ob_serve_obLinkRead(ob_handle handle, size_t offset, void *bytes, size_t size)
{
    link_state *link = begin_step(handle);
    if (link == NULL)
        return CUDA_ERROR_INVALID_HANDLE;
    bool within = bytes != NULL && offset < link->image_size && size <= link->image_size - offset;
    if (within)
        memcpy(bytes, (const char *)link->image + offset, size);
    end_step(link);
    return within ? CUDA_SUCCESS : CUDA_ERROR_INVALID_VALUE;
}

CUresult ob_serve_obLinkDestroy(ob_handle handle)
{
    pthread_rwlock_wrlock(&destroying);
    link_state *link = find(handle);
    if (link != NULL)
        ob_handles_remove(handle);
    pthread_rwlock_unlock(&destroying);
    if (link == NULL)
        return CUDA_ERROR_INVALID_HANDLE;
    CUresult result = ob_driver.cuLinkDestroy(link->real);
    if (result == CUDA_SUCCESS) /* else the driver may still write to it */
        free(link);
    return result;
}
