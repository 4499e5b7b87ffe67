#include "server/move/code.h"

#include <pthread.h>
#include <stdlib.h>

#include "base/table.h"
#include "protocol/cuda/module.h"
#include "protocol/image.h"
#include "server/core/handles.h"
#include "server/handover/contexts.h"
#include "server/handover/obstacle.h"

static ob_driver_functions inner;
static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;
static ob_table loaded; /* by the driver's handle */
static uint64_t last_serial;
static ob_code_targets targets;
static _Thread_local ob_code *unnamed;

/* The caller holds the lock. */
static void release(ob_code *code)
{
    if (--code->references > 0)
        return;
    ob_buffer_free(&code->load.buffer);
    ob_buffer_free(&code->symbols.variables.buffer);
    free(code);
}

static void forget(ob_code *code)
{
    code->is_unloaded = true;
    release(code);
}

/* ---- Following loads ---- */

static void find_targets(void)
{
    int count = 0;
    inner.cuDeviceGetCount(&count);
    targets = (ob_code_targets){(unsigned)ob_min((size_t)count, OB_MAX_DEVICES), .keep_alternatives = true};
    for (unsigned device = 0; device < targets.count; device++) {
        int major = 0, minor = 0;
        inner.cuDeviceGetAttribute(&major, CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR, (CUdevice)device);
        inner.cuDeviceGetAttribute(&minor, CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MINOR, (CUdevice)device);
        targets.architectures[device] = (unsigned)(major * 10 + minor);
    }
}

static bool is_repeated(CUjit_option key)
{
    return ob_jit_option_is_number(key) && key != CU_JIT_INFO_LOG_BUFFER_SIZE_BYTES &&
           key != CU_JIT_ERROR_LOG_BUFFER_SIZE_BYTES && key != CU_JIT_WALL_TIME;
}

/* Before the load, which writes into the values. */
static ob_draft describe_load(const void *image, unsigned count, const CUjit_option *keys, void *const *values)
{
    ob_jit_options options = {0};
    for (unsigned i = 0; i < count; i++) {
        if (ob_jit_option_is_list(keys[i]) && values[i] != NULL)
            ob_move_forbid("it has loaded code with a list of symbols");
        if (is_repeated(keys[i])) {
            options.keys[options.count] = keys[i];
            options.values[options.count++] = ob_handle_of(values[i]);
        }
    }
    ob_draft load = {0};
    ob_draft_value(&load, &options, sizeof options);
    const ob_image_wrapper *wrapper = memcmp(image, &(int32_t){OB_WRAPPER_MAGIC}, sizeof(int32_t)) == 0 ? image : NULL;
    const void *first = wrapper != NULL ? wrapper->image : image;
    ob_draft_block(&load, first, ob_image_size(first, OB_MAX_COMMAND));
    for (size_t i = 0; wrapper != NULL && wrapper->linked[i] != NULL; i++)
        ob_draft_block(&load, wrapper->linked[i], ob_image_size(wrapper->linked[i], OB_MAX_COMMAND));
    return load;
}

static CUresult note_load(CUresult result, void *real, ob_draft load)
{
    static pthread_once_t once = PTHREAD_ONCE_INIT;
    ob_code *added = result == CUDA_SUCCESS && !load.has_failed ? malloc(sizeof *added) : NULL;
    if (added == NULL) {
        if (result == CUDA_SUCCESS)
            ob_move_forbid("the server ran out of memory");
        ob_buffer_free(&load.buffer);
        return result;
    }
    pthread_once(&once, find_targets);
    *added = (ob_code){.next = unnamed, .references = 1, .real = real, .load = load};
    unnamed = added;
    return result;
}

static CUresult load_module(CUmodule *module, const void *image, unsigned count, CUjit_option *keys, void **values)
{
    ob_draft load = describe_load(image, count, keys, values);
    CUresult result = inner.cuModuleLoadDataEx(module, image, count, keys, values);
    return note_load(result, result == CUDA_SUCCESS ? *module : NULL, load);
}

static CUresult load_library(CUlibrary *library, const void *image, CUjit_option *keys, void **values, unsigned count,
                             CUlibraryOption *other_keys, void **other_values, unsigned other_count)
{
    ob_draft load = describe_load(image, count, keys, values);
    CUresult result =
        inner.cuLibraryLoadData(library, image, keys, values, count, other_keys, other_values, other_count);
    return note_load(result, result == CUDA_SUCCESS ? *library : NULL, load);
}

void ob_code_note_names(void)
{
    for (ob_code *code; (code = unnamed) != NULL;) {
        unnamed = code->next;
        code->name = ob_handles_name_of(OB_HANDLE_CUmodule, code->real);
        code->context = ob_handles_owner(code->name);
        if (code->name == 0)
            code->name = ob_handles_name_of(OB_HANDLE_CUlibrary, code->real);
        pthread_mutex_lock(&lock);
        code->serial = ++last_serial;
        bool is_new = code->name != 0 && ob_table_get(&loaded, ob_handle_of(code->real)) == NULL;
        if (is_new && !ob_table_put(&loaded, ob_handle_of(code->real), code))
            ob_move_forbid("the server ran out of memory");
        if (!is_new)
            release(code);
        pthread_mutex_unlock(&lock);
    }
}

/* If the driver then refuses, the move finds a handle that nothing rebuilds. */
static void note_unload(void *real)
{
    pthread_mutex_lock(&lock);
    ob_code *code = real != NULL ? ob_table_get(&loaded, ob_handle_of(real)) : NULL;
    if (code != NULL) {
        ob_table_remove(&loaded, ob_handle_of(real));
        forget(code);
    }
    pthread_mutex_unlock(&lock);
    ob_contexts_await_holders();
}

static CUresult unload_module(CUmodule module)
{
    note_unload(module);
    return inner.cuModuleUnload(module);
}

static CUresult unload_library(CUlibrary library)
{
    note_unload(library);
    return inner.cuLibraryUnload(library);
}

static bool forget_if_of(void *each, const void *context)
{
    if (((ob_code *)each)->context != *(const ob_handle *)context)
        return false;
    forget(each);
    return true;
}

void ob_code_forget_context(ob_handle context)
{
    pthread_mutex_lock(&lock);
    ob_table_sweep(&loaded, forget_if_of, &context);
    pthread_mutex_unlock(&lock);
}

void ob_code_start(void)
{
    inner = ob_driver;
    ob_driver.cuModuleLoadDataEx = load_module;
    ob_driver.cuLibraryLoadData = load_library;
    ob_driver.cuModuleUnload = unload_module;
    ob_driver.cuLibraryUnload = unload_library;
}

/* ---- For a move ---- */

static void read_symbols(ob_code *code)
{
    ob_reader images = ob_reader_over(code->load.buffer.bytes, code->load.buffer.size);
    ob_get_bytes(&images, sizeof(ob_jit_options));
    while (ob_reader_has_more(&images)) {
        size_t size;
        const void *image = ob_get_block(&images, &size);
        ob_symbols_read(&code->symbols, image, size, &targets);
    }
    code->is_read = true;
}

static int compare_serials(const void *a, const void *b)
{
    uint64_t first = (*(ob_code *const *)a)->serial, second = (*(ob_code *const *)b)->serial;
    return (first > second) - (first < second);
}

ob_status ob_code_list_all(ob_code_list *list, ob_error *error)
{
    pthread_mutex_lock(&lock);
    *list = (ob_code_list){calloc(loaded.count + 1, sizeof(ob_code *)), 0};
    for (size_t i = 0; list->each != NULL && i < loaded.capacity; i++) {
        if (loaded.slots[i].key != 0) {
            list->each[list->count] = loaded.slots[i].value;
            list->each[list->count++]->references++;
        }
    }
    pthread_mutex_unlock(&lock);
    if (list->each == NULL)
        return ob_error_no_memory(error);
    qsort((void *)list->each, list->count, sizeof(ob_code *), compare_serials);
    for (size_t i = 0; i < list->count; i++)
        if (!list->each[i]->is_read)
            read_symbols(list->each[i]);
    return OB_OK;
}

void ob_code_list_free(ob_code_list *list)
{
    pthread_mutex_lock(&lock);
    for (size_t i = 0; i < list->count; i++)
        release(list->each[i]);
    pthread_mutex_unlock(&lock);
    free((void *)list->each);
    *list = (ob_code_list){0};
}

ob_status ob_code_check(ob_error *error)
{
    ob_code_list all;
    ob_status status = ob_code_list_all(&all, error);
    for (size_t i = 0; status == OB_OK && i < all.count; i++)
        if (all.each[i]->symbols.obstacle != NULL)
            status = ob_error_set(error, OB_INVALID, "it has loaded %s", all.each[i]->symbols.obstacle);
    ob_code_list_free(&all);
    return status;
}

void ob_code_load(ob_handle name, ob_handle context, ob_reader load)
{
    ob_jit_options options;
    void *values[OB_MAX_JIT_OPTIONS];
    ob_get_value(&load, &options, sizeof options);
    for (uint32_t i = 0; i < options.count; i++) {
        if (i == OB_MAX_JIT_OPTIONS || !is_repeated(options.keys[i]))
            ob_arrival_refuse();
        values[i] = ob_pointer_to(options.values[i]);
    }
    size_t count = 0;
    for (ob_reader images = load; ob_reader_has_more(&images); count++)
        ob_get_block(&images, &(size_t){0});
    const void **list = (const void **)ob_arrival_allocate(count + 1, sizeof *list);
    for (size_t i = 0, size; i < ob_max(count, 1); i++)
        if ((list[i] = ob_get_block(&load, &size)) == NULL || ob_image_size(list[i], size) == 0)
            ob_arrival_refuse();
    ob_image_wrapper wrapper = {OB_WRAPPER_MAGIC, OB_WRAPPER_LINKED, list[0], list + 1};
    const void *image = count > 1 ? &wrapper : list[0];
    CUmodule module = NULL;
    CUlibrary library = NULL;
    ob_arrival_must(context != 0 ? load_module(&module, image, options.count, options.keys, values)
                                 : load_library(&library, image, options.keys, values, options.count, NULL, NULL, 0),
                    "its code");
    ob_arrival_must(context != 0 ? ob_handles_adopt(OB_HANDLE_CUmodule, name, module, context)
                                 : ob_handles_adopt(OB_HANDLE_CUlibrary, name, library, 0),
                    "its code");
    ob_code_note_names();
    free((void *)list);
}
