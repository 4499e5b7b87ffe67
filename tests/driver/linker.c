/* The JIT linker. Nothing is compiled: the image is the PTX inputs, joined. Options and logs behave as in cuda.h. */
#include <stdio.h>

#include "driver.h"

struct CUlinkState_st {
    td_object object;
    char *text;
    size_t size;
    struct log {
        char *text;
        size_t capacity;
        void **used;
    } info, error;
};

static void release_link(void *object)
{
    free(((CUlinkState)object)->text);
    free(object);
}

static const td_kind link_kind = {release_link};

static void append(const struct log *log, const char *what, const char *name)
{
    if (log->text == NULL || log->capacity == 0)
        return;
    size_t used = strlen(log->text);
    snprintf(log->text + used, log->capacity - used, "%s %s\n", what, name);
    *log->used = (void *)strlen(log->text); // NOLINT(performance-no-int-to-ptr)
}

static void *option(CUjit_option key, unsigned count, const CUjit_option *keys, void **values, void ***place)
{
    for (unsigned i = 0; i < count; i++) {
        if (keys[i] == key) {
            if (place != NULL)
                *place = &values[i];
            return values[i];
        }
    }
    return NULL;
}

static struct log open_log(CUjit_option buffer, CUjit_option size, unsigned count, CUjit_option *keys, void **values)
{
    struct log log = {.text = option(buffer, count, keys, values, NULL)};
    log.capacity = (unsigned)(uintptr_t)option(size, count, keys, values, &log.used);
    if (log.text != NULL && log.capacity > 0) {
        log.text[0] = '\0';
        *log.used = NULL;
    }
    return log;
}

CUresult cuLinkCreate_v2(unsigned count, CUjit_option *keys, void **values, CUlinkState *state)
{
    TD_ENTER_CONTEXT(context);
    TD_VALID(state != NULL && (count == 0 || (keys != NULL && values != NULL)));
    CUlinkState link = *state = td_object_create(&link_kind, sizeof *link, NULL);
    link->info = open_log(CU_JIT_INFO_LOG_BUFFER, CU_JIT_INFO_LOG_BUFFER_SIZE_BYTES, count, keys, values);
    link->error = open_log(CU_JIT_ERROR_LOG_BUFFER, CU_JIT_ERROR_LOG_BUFFER_SIZE_BYTES, count, keys, values);

    /* Logged so that a test can see that they arrived. */
    const char **names = option(CU_JIT_GLOBAL_SYMBOL_NAMES, count, keys, values, NULL);
    void **addresses = option(CU_JIT_GLOBAL_SYMBOL_ADDRESSES, count, keys, values, NULL);
    unsigned symbols = (unsigned)(uintptr_t)option(CU_JIT_GLOBAL_SYMBOL_COUNT, count, keys, values, NULL);
    for (unsigned i = 0; names != NULL && addresses != NULL && i < symbols; i++) {
        char address[32];
        snprintf(address, sizeof address, "%p", addresses[i]);
        append(&link->info, names[i], address);
    }
    return CUDA_SUCCESS;
}

CUresult cuLinkAddData_v2(CUlinkState link, CUjitInputType type, void *data, size_t size, const char *name,
                          unsigned count, CUjit_option *keys, void **values)
{
    TD_ENTER();
    TD_REQUIRE(td_object_is(link, &link_kind), CUDA_ERROR_INVALID_HANDLE);
    TD_VALID(data != NULL && size > 0 && (count == 0 || (keys != NULL && values != NULL)));
    TD_REQUIRE(type == CU_JIT_INPUT_PTX, CUDA_ERROR_INVALID_IMAGE);
    if (strstr(data, ".version") == NULL) {
        append(&link->error, "missing .version directive in", name != NULL ? name : "an input");
        return CUDA_ERROR_INVALID_PTX;
    }
    size_t length = strlen(data);
    link->text = td_grow(link->text, link->size + length + 1, 1);
    memcpy(link->text + link->size, data, length + 1);
    link->size += length;
    return CUDA_SUCCESS;
}

CUresult cuLinkAddFile_v2(CUlinkState link, CUjitInputType type, const char *path, unsigned count, CUjit_option *keys,
                          void **values)
{
    TD_VALID(path != NULL);
    FILE *file = fopen(path, "re");
    TD_REQUIRE(file != NULL, CUDA_ERROR_INVALID_VALUE);
    char *text = NULL;
    size_t capacity = 0;
    ssize_t size = getdelim(&text, &capacity, '\0', file);
    fclose(file);
    CUresult result = cuLinkAddData_v2(link, type, text, (size_t)(size + 1), path, count, keys, values);
    free(text);
    return result;
}

CUresult cuLinkComplete(CUlinkState link, void **image, size_t *size)
{
    TD_ENTER();
    TD_REQUIRE(td_object_is(link, &link_kind), CUDA_ERROR_INVALID_HANDLE);
    TD_VALID(image != NULL && link->text != NULL);
    append(&link->info, "joined", "the inputs");
    *image = link->text;
    if (size != NULL)
        *size = link->size + 1;
    return CUDA_SUCCESS;
}

CUresult cuLinkDestroy(CUlinkState link)
{
    TD_ENTER();
    TD_REQUIRE(td_object_is(link, &link_kind), CUDA_ERROR_INVALID_HANDLE);
    td_object_destroy(link);
    return CUDA_SUCCESS;
}
