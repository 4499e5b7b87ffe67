/* How an NVML call crosses the link: one request, one reply, both laid out by a table that is generated from api/nvml/.
 *
 * Each parameter is a slot of bytes, and so is each array that a parameter's struct points to. */
#pragma once

#include <stdbool.h>
#include <stdint.h>

#include "link/link.h"

enum {
    OB_NVML_MAX_SLOTS = 8,
    OB_NVML_MAX_FIELDS = 6,
    OB_NVML_MAX_NAME = 64,
    OB_NVML_MAX_BYTES = 4 << 20,        /* of one slot */
    OB_NVML_LABELS = OB_NVML_MAX_SLOTS, /* the part of a reply that holds the text of its labels */
    OB_NVML_PARTS,
};

/* Programs keep a GPU's handle across fork, so its token is its index plus the first, which any worker can look up. */
enum { OB_NVML_FIRST_GPU_TOKEN = 0x10000, OB_NVML_MAX_GPUS = 0x10000 };

/* The size of a slot whose pointer is null. */
#define OB_NVML_NULL UINT32_MAX

typedef enum ob_nvml_shape {
    /* These travel up, and unless they are inputs only, back: the caller's bytes that NVML leaves alone stay. */
    OB_NVML_VALUE,     /* a parameter of `size` bytes that is passed by value */
    OB_NVML_FIXED,     /* `size` bytes */
    OB_NVML_VERSIONED, /* as many bytes as its leading version says, at most `limit`; `size` if it does not say */
    OB_NVML_RECORDS,   /* `head` bytes, then `count` elements of `size` bytes, at most `limit` unless that is 0 */
    OB_NVML_TEXT,      /* a string */
    /* These only travel back. They have room for `count` elements of `size` bytes, and for at least `limit`. */
    OB_NVML_ARRAY, /* the call leaves the number that it filled in `count` */
    OB_NVML_STRING,
} ob_nvml_shape;

/* Some bytes inside a slot. */
typedef struct ob_nvml_place {
    bool exists;
    uint8_t slot;
    uint32_t offset;
} ob_nvml_place;

typedef struct ob_nvml_slot {
    ob_nvml_shape shape;
    bool input_only;
    uint32_t size, head, limit;
    ob_nvml_place count;   /* 32 bits */
    ob_nvml_place pointer; /* where its address is, if it is not a parameter; always in an earlier slot */
} ob_nvml_slot;

typedef enum ob_nvml_handle_type {
    OB_NVML_DEVICE,
    OB_NVML_UNIT,
    OB_NVML_EVENT_SET,
    OB_NVML_SYSTEM_EVENT_SET,
    OB_NVML_GPU_INSTANCE,
    OB_NVML_COMPUTE_INSTANCE,
    OB_NVML_GPM_SAMPLE,
} ob_nvml_handle_type;

typedef enum ob_nvml_role {
    OB_NVML_HANDLE_IN,
    OB_NVML_HANDLE_FREED, /* an input that a successful call destroys */
    OB_NVML_HANDLE_OUT,
    OB_NVML_LABEL,   /* NVML points it at a constant string; in a reply, 1 + its offset among the labels, or 0 */
    OB_NVML_AT_MOST, /* a 32-bit number that the worker lowers to `detail` */
} ob_nvml_role;

/* Bytes that cannot be passed on as they are. */
typedef struct ob_nvml_field {
    ob_nvml_role role;
    ob_nvml_place place;
    uint32_t stride; /* to the same field of the next element; 0 if there is only one */
    uint32_t detail; /* of a handle, its ob_nvml_handle_type */
} ob_nvml_field;

typedef struct ob_nvml_function {
    const char *name;
    bool refused, is_unchanging;
    uint8_t slot_count, field_count;
    ob_nvml_slot slots[OB_NVML_MAX_SLOTS];
    ob_nvml_field fields[OB_NVML_MAX_FIELDS];
} ob_nvml_function;

typedef struct ob_nvml_bytes {
    uint8_t *data; /* null for a null pointer */
    size_t size;
} ob_nvml_bytes;

/* Functions go by name, so that the two ends may be built from different versions of nvml.h. */
typedef struct ob_nvml_message {
    char name[OB_NVML_MAX_NAME];
    int32_t result;
    ob_nvml_bytes parts[OB_NVML_PARTS];
    size_t wire_size; /* set by sending and by receiving */
    void *storage;    /* of a received message's parts; the receiver frees it */
} ob_nvml_message;

/* Asked like a function of NVML's, with an ob_pid_space as its first part. The reply's first part has one of these for
 * each CUDA session of the key whose client is in that space. A server that lacks it gives none. */
#define OB_NVML_LIST_SESSIONS "obListSessions"
typedef struct ob_nvml_session_pids {
    uint32_t worker, client;
} ob_nvml_session_pids;

ob_status ob_nvml_send(ob_link *link, ob_nvml_message *message);

/* Waits for the next message. OB_INVALID: it is malformed, and the link is of no more use. */
ob_status ob_nvml_receive(ob_link *link, ob_nvml_message *message);

static inline bool ob_nvml_travels_up(const ob_nvml_slot *slot)
{
    return slot->shape < OB_NVML_ARRAY;
}

/* The `width` bytes at `place`, or null if `parts` do not reach that far. */
uint8_t *ob_nvml_locate(const ob_nvml_bytes *parts, ob_nvml_place place, size_t width);

/* The number at `place`, or 0. */
uint32_t ob_nvml_count_at(const ob_nvml_bytes *parts, ob_nvml_place place);

/* The address of the `index`th instance of `field`, or null past the last. */
uint8_t *ob_nvml_field_at(const ob_nvml_bytes *parts, const ob_nvml_field *field, size_t index);

/* The bytes that slot `index` takes, by the counts in `parts`, which it does not read beyond. OB_VERSION: a struct is
 * newer than our nvml.h. OB_INVALID: an input is past its limit. Room for output is cut to the limit instead. */
ob_status ob_nvml_measure(const ob_nvml_function *function, size_t index, const ob_nvml_bytes *parts, size_t *size);
