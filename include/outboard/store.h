/* Named tensors kept by `outboard serve`, or by a service inside your own program. Link with -loutboard.
 * docs/reference/store-api.md is the manual.
 *
 * Any thread may call any function, except that nothing may be in use when it is freed. The calls on one handle take
 * effect in the order in which they were made. `ob_last_error` explains each failure. */
#pragma once

#include <outboard/link.h>

#ifdef __cplusplus
extern "C" {
#endif
#pragma GCC visibility push(default)

typedef struct ob_store ob_store;
typedef struct ob_store_pin ob_store_pin;
typedef struct ob_store_operation ob_store_operation;
typedef struct ob_store_service ob_store_service;
typedef struct ob_store_request ob_store_request;

enum {
    OB_TENSOR_MAX_RANK = 16,
    OB_STORE_MAX_NAME = 1024,     /* bytes of a tensor's name */
    OB_STORE_MAX_LABEL = 128,     /* bytes of the name of a space, key or trainer */
    OB_STORE_MAX_BATCH = 1 << 18, /* tensors in one call */
    OB_STORE_MAX_ROWS = 1 << 26,  /* row ids of one tensor in one call */
    OB_STORE_MAX_TRAINERS = 1024,
    OB_STORE_MAX_SERVERS = 64,
};

/* Those below 16 mean what they do in `ob_result`. Later versions may add failures. A write that fails with anything
 * but CLOSED, CONFLICT or UNSAVED has changed nothing. */
typedef enum ob_store_result {
    OB_STORE_OK = 0,
    OB_STORE_AGAIN = 1,
    OB_STORE_TIMED_OUT = 2,
    OB_STORE_CLOSED = 3, /* the connection has ended for good, or the service has shut down */
    OB_STORE_UNREACHABLE = 4,
    OB_STORE_REFUSED = 5,
    OB_STORE_INVALID = 6, /* a bad argument, or one past a limit */
    OB_STORE_SYSTEM = 7,
    OB_STORE_NOT_FOUND = 16,    /* no tensor has that name */
    OB_STORE_MISMATCH = 17,     /* a wrong shape or type */
    OB_STORE_OUT_OF_RANGE = 18, /* a row that the tensor does not have */
    OB_STORE_FULL = 19,         /* over the key's limit, the store's, or the server's memory */
    OB_STORE_DISK = 20,         /* the space could not be saved or loaded */
    OB_STORE_DENIED = 21,       /* the space is not shared with this key for that */
    OB_STORE_TRAINER = 22,      /* a trainer died or was late, so the round was dropped */
    OB_STORE_UNSUPPORTED = 23,
    OB_STORE_DEVICE = 24,   /* CUDA refused a copy */
    OB_STORE_CONFLICT = 25, /* several servers do not agree on what they hold */
    OB_STORE_UNSAVED = 26,  /* the write was applied, but the server could not save it, and goes on trying */
    OB_STORE_PASS = 64,     /* only from a handler: the store is to serve the request itself */
} ob_store_result;

/* ---- Tensors ---- */

/* DLPack's DLDataTypeCode. */
typedef enum ob_type_code {
    OB_TYPE_INT = 0,
    OB_TYPE_UINT = 1,
    OB_TYPE_FLOAT = 2,
    OB_TYPE_OPAQUE = 3,
    OB_TYPE_BFLOAT = 4,
    OB_TYPE_COMPLEX = 5,
    OB_TYPE_BOOL = 6,
    OB_TYPE_FLOAT8_E3M4 = 7,
    OB_TYPE_FLOAT8_E4M3 = 8,
    OB_TYPE_FLOAT8_E4M3B11FNUZ = 9,
    OB_TYPE_FLOAT8_E4M3FN = 10,
    OB_TYPE_FLOAT8_E4M3FNUZ = 11,
    OB_TYPE_FLOAT8_E5M2 = 12,
    OB_TYPE_FLOAT8_E5M2FNUZ = 13,
    OB_TYPE_FLOAT8_E8M0FNU = 14,
    OB_TYPE_FLOAT6_E2M3FN = 15,
    OB_TYPE_FLOAT6_E3M2FN = 16,
    OB_TYPE_FLOAT4_E2M1FN = 17,
} ob_type_code;

/* Laid out as DLDataType. Elements of less than a byte are packed. */
typedef struct ob_type {
    uint8_t code;
    uint8_t bits;
    uint16_t lanes; /* 1, except for vector types */
} ob_type;

/* DLPack's DLDeviceType. 0 means OB_DEVICE_CPU too. */
enum { OB_DEVICE_CPU = 1, OB_DEVICE_CUDA = 2, OB_DEVICE_CUDA_HOST = 3, OB_DEVICE_CUDA_MANAGED = 13 };

/* Laid out as DLDevice. */
typedef struct ob_device {
    int32_t type;
    int32_t id;
} ob_device;

/* Row-major, with no gaps. It goes in arrays, so it never grows. Zero what you do not use. */
typedef struct ob_tensor {
    const char *name; /* UTF-8, not empty, with no control characters. Never a path */
    void *data;
    const int64_t *rows; /* null for a whole tensor. Else `data` has just these rows, and shape[0] counts them. The ids
                            are in host memory, and may repeat */
    uint64_t version;    /* set by get, prefetch, describe and list: the version that last changed it */
    ob_type type;
    uint32_t rank;
    ob_device device; /* where `data` is */
    int64_t shape[OB_TENSOR_MAX_RANK];
    uint64_t reserved[2];
} ob_tensor;

/* The bytes of its data, from its type and shape. SIZE_MAX if those are not valid. */
size_t ob_tensor_size(const ob_tensor *tensor);

/* As NumPy, PyTorch and JAX spell it: "float32", "bfloat16", "float8_e4m3fn". Valid until this thread's next call. */
const char *ob_type_name(ob_type type);

/* ---- Connecting ---- */

/* The structs below only ever grow at their end. Set `struct_size` to their sizeof, and zero what you do not use. */

typedef struct ob_store_options {
    size_t struct_size;
    const char *servers;  /* addresses with commas between, in the same order for every client. Null: OUTBOARD_STORE, or
                             else OUTBOARD_SERVER */
    const char *key;      /* 64 hexadecimal digits. Null: as `outboard run` finds it, starting from `key_file` */
    const char *key_file; /* may be null */
    const char *space;    /* a set of tensors with versions of its own. Null: "default" */
    const char *owner;    /* the name of the key that has shared `space`. Null: it is this key's own */
    int32_t timeout_ms;   /* for how long to keep dialing. 0: one attempt, of 5 seconds at most */
    uint32_t reserved;
    uint64_t flags;
} ob_store_options;

enum { OB_OPEN_QUIETLY = 1 }; /* do not print `ob_store_loss` on stderr */

/* `options` may be null. The link's settings come from the environment, as for `outboard run`. The child of a fork
 * must open its own handle; its parent's says OB_STORE_CLOSED there. */
ob_store_result ob_store_open(const ob_store_options *options, ob_store **store);

/* Null, unless the space had lost acknowledged writes in a crash when it was opened: then a sentence that says so,
 * which `ob_store_open` has also printed. Valid until the handle is closed. */
const char *ob_store_loss(const ob_store *store);

/* Ends its connections, so that every call and operation on it says OB_STORE_CLOSED. It must still be closed. */
void ob_store_shutdown(ob_store *store);

/* Releases its pins. Finish its operations first. */
void ob_store_close(ob_store *store);

/* ---- Reading and writing ---- */

enum {
    OB_CALL_ASYNCHRONOUS = 1, /* return at once, with `operation` set */
    OB_CALL_IN_ROUND = 2,     /* for a send: hold it until this round's barrier */
};

/* The terms of one call, and what came of it. Each function takes null for the defaults. */
typedef struct ob_store_call {
    size_t struct_size;
    const ob_store_pin *pin; /* for reads. Null: the newest version */
    void *stream;            /* the CUstream in whose order CUDA tensors are copied. Null: the default stream */
    uint32_t flags;
    uint32_t reserved;
    uint64_t version;              /* out: the version that was read, or that the write made */
    ob_store_operation *operation; /* out, with OB_CALL_ASYNCHRONOUS */
} ob_store_call;

/* Creates or replaces whole tensors, as one new version. One with `rows` replaces those rows instead. */
ob_store_result ob_store_put(ob_store *store, const ob_tensor *tensors, size_t count, ob_store_call *call);

/* Reads whole tensors, all from one version. Where `data` is set, the type and shape must be the stored ones. Where it
 * is null, the call sets type, rank and shape, and `data` to host memory, aligned to 64 bytes, for `ob_store_free`. */
ob_store_result ob_store_get(ob_store *store, ob_tensor *tensors, size_t count, ob_store_call *call);

/* The same for rows: each tensor has `rows`, and their number in shape[0]. */
ob_store_result ob_store_prefetch(ob_store *store, ob_tensor *tensors, size_t count, ob_store_call *call);

/* With g = scale * what was sent: */
typedef enum ob_update_rule {
    OB_UPDATE_ASSIGN = 0,  /* w = what was sent. Of repeated rows, the last wins */
    OB_UPDATE_ADD = 1,     /* w += g */
    OB_UPDATE_SGD = 2,     /* w -= learning_rate * g */
    OB_UPDATE_ADAGRAD = 3, /* s += g * g; w -= learning_rate * g / (sqrt(s) + epsilon). The store keeps s, from 0 */
} ob_update_rule;

typedef struct ob_store_update {
    size_t struct_size;
    uint32_t rule;
    uint32_t reserved;
    double learning_rate;
    double epsilon; /* 0: 1e-10 */
    double scale;   /* 0: 1. One over the number of trainers turns a round's sum into its mean */
} ob_store_update;

/* Updates tensors that exist, whole or by `rows`, as one new version. What is sent has the tensor's own type, and
 * repeated rows are summed first. The rules that compute take float16, bfloat16, float32 and float64; ADD takes
 * integers too. */
ob_store_result ob_store_send(ob_store *store, const ob_tensor *tensors, size_t count, const ob_store_update *update,
                              ob_store_call *call);

/* Deletes all of them, as one new version. */
ob_store_result ob_store_remove(ob_store *store, const char *const *names, size_t count, ob_store_call *call);

/* Sets the type, rank, shape and version of each, from its name. */
ob_store_result ob_store_describe(ob_store *store, ob_tensor *tensors, size_t count, ob_store_call *call);

/* Describes the tensors whose names start with `prefix` (may be null), sorted by name. One `ob_store_free` of
 * `*tensors` frees the array and its names. */
ob_store_result ob_store_list(ob_store *store, const char *prefix, ob_tensor **tensors, size_t *count,
                              ob_store_call *call);

void ob_store_free(void *memory);

/* ---- Operations ---- */

/* Put, get, prefetch, send, wait, barrier, sync and snapshot take OB_CALL_ASYNCHRONOUS. All that the call was given,
 * `call` included, must stay in place until the operation is finished. A call with CUDA tensors does its work before it
 * returns, to keep its place in the stream. */

/* OB_STORE_OK once it has ended, well or not; else AGAIN or TIMED_OUT. */
ob_store_result ob_store_operation_wait(ob_store_operation *operation, int timeout_ms);

/* Bytes moved so far, and in all. The total may grow while a get learns its sizes. */
void ob_store_operation_progress(const ob_store_operation *operation, uint64_t *done, uint64_t *total);

/* Waits for its end, frees it, and returns what the call would have. */
ob_store_result ob_store_operation_finish(ob_store_operation *operation);

/* ---- Versions ---- */

/* A space is at version 0 until its first write. The first write after the store has started takes its number from the
 * clock, and each later one adds one, so no number comes twice. */

/* Keeps the newest version readable, through `ob_store_call.pin`, until it is released. */
ob_store_result ob_store_pin_newest(ob_store *store, ob_store_pin **pin);
uint64_t ob_store_pin_version(const ob_store_pin *pin);
void ob_store_pin_release(ob_store_pin *pin);

/* Waits for a version later than `after`, and sets `call->version` to the newest. */
ob_store_result ob_store_wait(ob_store *store, uint64_t after, int timeout_ms, ob_store_call *call);

/* A server with a directory saves every write within seconds by itself. One without keeps tensors only until it stops,
 * and answers these two with OB_STORE_UNSUPPORTED. */

/* Returns once the newest version, with its optimiser state, is safe on the server's disk. Writes only what changed. */
ob_store_result ob_store_sync(ob_store *store, ob_store_call *call);

/* The same, but as one safetensors file. Later handles are no longer told of a loss. */
ob_store_result ob_store_snapshot(ob_store *store, ob_store_call *call);

/* ---- Synchronous training ---- */

/* Makes this handle trainers[own]. Every trainer gives the same names in the same order, which is the order in which
 * their gradients are summed. A space has one group at a time. */
ob_store_result ob_store_join(ob_store *store, const char *const *trainers, size_t count, size_t own);

/* Waits until every trainer has come. Then all that they sent with OB_CALL_IN_ROUND is summed, and applied once, as one
 * version. If one has died, or is still missing after the timeout, the round is dropped, and every trainer gets
 * OB_STORE_TRAINER with its name. */
ob_store_result ob_store_barrier(ob_store *store, int timeout_ms, ob_store_call *call);

/* ---- Sharing and usage ---- */

typedef enum ob_store_access { OB_ACCESS_NONE = 0, OB_ACCESS_READ = 1, OB_ACCESS_WRITE = 2 } ob_store_access;

/* For the owner: sets what the key of that name may do in this space. "*" is every key of the server. */
ob_store_result ob_store_share(ob_store *store, const char *key_name, ob_store_access access);

/* Summed over the servers. */
typedef struct ob_store_usage {
    size_t struct_size;
    uint64_t version;
    uint64_t tensors; /* in the newest version of this space */
    uint64_t bytes;   /* held for this space: tensors, optimiser state, pinned versions and open batches */
    uint64_t limit;   /* on the bytes of all spaces of this one's key together */
} ob_store_usage;

ob_store_result ob_store_measure(ob_store *store, ob_store_usage *usage);

/* ---- The service, inside your own program ---- */

/* Handlers run on the service's threads, and return OB_STORE_OK, OB_STORE_PASS, or `ob_store_request_fail`. What they
 * are given is valid until they return. */

/* Is given each put or send, whole, before the store is. `update` is null for a put. With OB_STORE_OK the
 * store keeps none of it. */
typedef ob_store_result ob_store_send_handler(void *context, ob_store_request *request, const ob_tensor *tensors,
                                              size_t count, const ob_store_update *update);

/* Is given each tensor of a get or prefetch: its name, and for a prefetch `rows` and shape[0]. Before OB_STORE_OK it
 * calls `ob_store_request_answer`. */
typedef ob_store_result ob_store_get_handler(void *context, ob_store_request *request, const ob_tensor *wanted);

/* Copies the type, shape and data of `value`, which is in host memory. */
ob_store_result ob_store_request_answer(ob_store_request *request, const ob_tensor *value);

/* Returns `result`. The client gets both. */
ob_store_result ob_store_request_fail(ob_store_request *request, ob_store_result result, const char *message);

const char *ob_store_request_space(const ob_store_request *request);

typedef struct ob_store_service_options {
    size_t struct_size;
    const char *address;   /* port 0 takes a free one. Null: "127.0.0.1:0" */
    const char *key;       /* as in `ob_store_options` */
    const char *key_file;  /* likewise */
    const char *directory; /* where the spaces are saved. Null: the tensors end with the service */
    uint64_t limit;        /* bytes. 0: half of the machine's memory */
    /* How many threads may serve sends, gets and prefetches at once. 0: one for each client */
    uint32_t send_threads, get_threads, prefetch_threads;
    uint32_t reserved;
    ob_store_send_handler *on_send; /* each may be null */
    ob_store_get_handler *on_get, *on_prefetch;
    void *context;
    int64_t save_within_ms; /* with a directory, the most that a crash loses. 0: 5,000 */
} ob_store_service_options;

/* Listens at once, and loads the saved spaces on a thread of its own. Clients that come meanwhile wait. */
ob_store_result ob_store_service_start(const ob_store_service_options *options, ob_store_service **service);

/* OB_STORE_OK once it serves. OB_STORE_CLOSED after a shutdown; or why it could not start. */
ob_store_result ob_store_service_wait_ready(ob_store_service *service, int timeout_ms);

/* With the real port. Valid until it is destroyed. */
const char *ob_store_service_address(const ob_store_service *service);
int ob_store_service_port(const ob_store_service *service);

/* OB_STORE_OK once it has been shut down. */
ob_store_result ob_store_service_wait(ob_store_service *service, int timeout_ms);

/* Wakes every waiter, here and in the clients, whose calls say OB_STORE_CLOSED. A handler may call it. */
void ob_store_service_shutdown(ob_store_service *service);

/* Shuts it down, waits for its handlers and for what is unsaved to be saved, and frees it. Not for a handler. */
void ob_store_service_destroy(ob_store_service *service);

#pragma GCC visibility pop
#ifdef __cplusplus
}
#endif
