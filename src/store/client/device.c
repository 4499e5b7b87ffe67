/* CUDA tensors. If the driver is ours and its worker is on the store's machine, the two copy between themselves.
 * Otherwise the bytes pass through host memory here. */
#include <dlfcn.h>
#include <stdlib.h>
#include <unistd.h>

#include "store/client/handle.h"

/* From cuda.h, which a program that uses the store need not have. */
enum { SUCCESS = 0, NOT_FOUND = 500, NOT_PERMITTED = 800, POINTER_CONTEXT = 1 };

typedef struct driver {
    void *library;
    int (*get_pointer_attribute)(void *value, int attribute, uint64_t address);
    int (*get_device)(int *device, int ordinal);
    int (*retain_primary)(void **context, int device);
    int (*release_primary)(int device);
    int (*push_context)(void *context);
    int (*pop_context)(void **context);
    int (*upload)(uint64_t to, const void *from, size_t size, void *stream);
    int (*download)(void *to, uint64_t from, size_t size, void *stream);
    int (*synchronize)(void *stream);
    int (*is_capturing)(void *stream, int *status);
    int (*name_error)(int result, const char **name);
    ob_store_copy_function *copy_inside_server; /* null in NVIDIA's */
} driver;

static driver cuda;
static pthread_mutex_t cuda_lock = PTHREAD_MUTEX_INITIALIZER;

/* A program with CUDA tensors has loaded its driver already. */
static bool find_driver(ob_failure *failure)
{
    const struct {
        const char *name;
        void *function;
    } wanted[] = {{"cuPointerGetAttribute", &cuda.get_pointer_attribute},
                  {"cuDeviceGet", &cuda.get_device},
                  {"cuDevicePrimaryCtxRetain", &cuda.retain_primary},
                  {"cuDevicePrimaryCtxRelease_v2", &cuda.release_primary},
                  {"cuCtxPushCurrent_v2", &cuda.push_context},
                  {"cuCtxPopCurrent_v2", &cuda.pop_context},
                  {"cuMemcpyHtoDAsync_v2", &cuda.upload},
                  {"cuMemcpyDtoHAsync_v2", &cuda.download},
                  {"cuStreamSynchronize", &cuda.synchronize},
                  {"cuStreamIsCapturing", &cuda.is_capturing},
                  {"cuGetErrorName", &cuda.name_error}};
    pthread_mutex_lock(&cuda_lock);
    void *library = cuda.library == NULL ? dlopen("libcuda.so.1", RTLD_NOW | RTLD_NOLOAD) : NULL;
    size_t found = 0;
    for (size_t i = 0; library != NULL && i < OB_COUNT(wanted); i++)
        found += (*(void **)wanted[i].function = dlsym(library, wanted[i].name)) != NULL;
    if (found == OB_COUNT(wanted)) {
        *(void **)&cuda.copy_inside_server = dlsym(library, OB_STORE_COPY_SYMBOL);
        cuda.library = library;
    }
    bool is_loaded = cuda.library != NULL;
    pthread_mutex_unlock(&cuda_lock);
    return is_loaded ||
           ob_fail(failure, OB_STORE_DEVICE, "a tensor is said to be on a GPU, but this process has not loaded CUDA");
}

static bool check(ob_operation *operation, int result)
{
    const char *name = "an unknown error";
    if (result != SUCCESS)
        cuda.name_error(result, &name);
    return result == SUCCESS || ob_fail(&operation->failure, OB_STORE_DEVICE,
                                        "CUDA refused to copy a tensor (%s); check its address, size and stream",
                                        name != NULL ? name : "an unknown error");
}

static bool needs_copy(const ob_tensor *tensor)
{
    return ob_tensor_is_on_device(tensor) && tensor->data != NULL && ob_tensor_size(tensor) > 0;
}

static bool is_read(const ob_operation *operation)
{
    return operation->opcode == OB_OPCODE_GET || operation->opcode == OB_OPCODE_PREFETCH;
}

void ob_device_copy_through_side_channel(ob_operation *operation)
{
    ob_device_run *runs = operation->subject;
    size_t count = 0;
    for (const ob_tensor *each = operation->tensors; each < operation->tensors + operation->count; each++) {
        if (needs_copy(each))
            runs[count++] = (ob_device_run){(uint64_t)each->data, ob_tensor_size(each)};
    }
    int result = cuda.copy_inside_server(&operation->store->side_channel, &operation->params.token, runs, count,
                                         is_read(operation), operation->stream);
    if (result != NOT_PERMITTED) /* for that, the store's reply has the reason */
        check(operation, result);
    if (result == NOT_FOUND)
        operation->store->side_channel_state = OB_SIDE_CHANNEL_UNTRIED;
    for (size_t i = 0; result == SUCCESS && i < count; i++)
        operation->done += runs[i].size;
    uint64_t trailer = result == SUCCESS;
    ob_connection_send(&operation->store->servers->connection, &trailer, sizeof trailer);
}

/* Managed memory has a copy in this process too, which only the driver's own calls keep in step. */
static bool has_managed_tensors(const ob_operation *operation)
{
    for (size_t i = 0; i < operation->count; i++) {
        if (operation->tensors[i].device.type == OB_DEVICE_CUDA_MANAGED)
            return true;
    }
    return false;
}

static bool has_local_side_channel(ob_operation *operation, void *context)
{
    ob_store *store = operation->store;
    ob_params reply;
    if (context != store->side_channel_context) /* it may be another server's */
        store->side_channel_state = OB_SIDE_CHANNEL_UNTRIED;
    store->side_channel_context = context;
    if (store->side_channel_state == OB_SIDE_CHANNEL_UNTRIED && store->server_count == 1 &&
        cuda.copy_inside_server != NULL &&
        ob_operation_ask_first(operation, OB_OPCODE_SIDE_CHANNEL, &(ob_params){0}, &reply)) {
        store->side_channel = reply.side_channel;
        int result = cuda.copy_inside_server(&store->side_channel, &(ob_side_channel_token){0}, NULL, 0, false,
                                             operation->stream);
        store->side_channel_state = result == SUCCESS     ? OB_SIDE_CHANNEL_LOCAL
                                    : result == NOT_FOUND ? OB_SIDE_CHANNEL_REMOTE
                                                          : OB_SIDE_CHANNEL_UNTRIED;
    }
    return store->side_channel_state == OB_SIDE_CHANNEL_LOCAL;
}

static void run_through_side_channel(ob_operation *operation)
{
    operation->subject = malloc(operation->count * sizeof(ob_device_run));
    operation->uses_side_channel = true;
    operation->params.flags |= OB_PARAM_DEVICE;
    if (operation->subject != NULL && getentropy(&operation->params.token, sizeof operation->params.token) == 0)
        operation->run(operation);
    else
        ob_fail_exhausted(&operation->failure);
    free(operation->subject);
}

static bool copy_all(ob_operation *operation, const ob_tensor *own, const ob_tensor *on_host)
{
    int result = SUCCESS;
    for (size_t i = 0; result == SUCCESS && i < operation->count; i++) {
        size_t size = ob_tensor_size(&own[i]);
        if (needs_copy(&own[i]))
            result = is_read(operation)
                         ? cuda.upload((uint64_t)own[i].data, on_host[i].data, size, operation->stream)
                         : cuda.download(on_host[i].data, (uint64_t)own[i].data, size, operation->stream);
    }
    int waited = cuda.synchronize(operation->stream);
    return check(operation, result) && check(operation, waited);
}

static void run_through_host(ob_operation *operation)
{
    ob_tensor *own = operation->tensors, *on_host = calloc(operation->count, sizeof *own);
    if (on_host == NULL) {
        ob_fail_exhausted(&operation->failure);
        return;
    }
    bool succeeds = true;
    for (size_t i = 0; succeeds && i < operation->count; i++) {
        on_host[i] = own[i];
        if (needs_copy(&own[i]))
            succeeds = (on_host[i].data = ob_allocate_tensor(ob_tensor_size(&own[i]))) != NULL;
    }
    if (!succeeds) {
        ob_fail_exhausted(&operation->failure);
    } else if (is_read(operation) || copy_all(operation, own, on_host)) {
        operation->tensors = on_host;
        operation->run(operation);
        operation->tensors = own;
    }
    bool has_read = is_read(operation) && operation->failure.result == OB_STORE_OK && copy_all(operation, own, on_host);
    for (size_t i = 0; i < operation->count; i++) {
        if (needs_copy(&own[i]) || (own[i].data == NULL && !has_read))
            free(on_host[i].data);
        else if (has_read)
            own[i] = on_host[i];
        if (has_read)
            own[i].version = on_host[i].version;
    }
    free(on_host);
}

static void run_in_context(ob_operation *operation, void *context)
{
    int capture = 0;
    if (!check(operation, cuda.is_capturing(operation->stream, &capture)))
        return;
    if (capture != 0)
        ob_fail(&operation->failure, OB_STORE_UNSUPPORTED, "a call of the store cannot be captured in a CUDA graph");
    else if (!has_managed_tensors(operation) && has_local_side_channel(operation, context))
        run_through_side_channel(operation);
    else if (operation->failure.result == OB_STORE_OK)
        run_through_host(operation);
}

/* The stream is one GPU's, so tensors of another would be copied out of order. */
static const ob_tensor *find_first(ob_operation *operation)
{
    const ob_tensor *first = NULL;
    for (const ob_tensor *each = operation->tensors; each < operation->tensors + operation->count; each++) {
        first = first == NULL && needs_copy(each) ? each : first;
        if (first != NULL && needs_copy(each) && each->device.id != first->device.id) {
            ob_fail(&operation->failure, OB_STORE_UNSUPPORTED,
                    "\"%.150s\" and \"%.150s\" are on different GPUs; make a call for each GPU", first->name,
                    each->name);
            return NULL;
        }
    }
    return first;
}

void ob_device_run_operation(ob_operation *operation)
{
    const ob_tensor *first = find_first(operation);
    if (first == NULL || !find_driver(&operation->failure))
        return;
    /* This thread may have no context, or another GPU's. Pool memory belongs to none, and is used from the primary. */
    void *context = NULL;
    int device = 0;
    bool is_primary =
        cuda.get_pointer_attribute(&context, POINTER_CONTEXT, (uint64_t)first->data) != SUCCESS || context == NULL;
    if (is_primary && !(check(operation, cuda.get_device(&device, first->device.id)) &&
                        check(operation, cuda.retain_primary(&context, device))))
        return;
    if (check(operation, cuda.push_context(context))) {
        run_in_context(operation, context);
        cuda.pop_context(&context);
    }
    if (is_primary)
        cuda.release_primary(device);
}
