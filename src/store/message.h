/* The store's requests and replies, as they cross the wire. Each is a frame of fixed size, a header with the
 * request's parameters and an item for each tensor, and then a payload with the tensors' bytes.
 *
 * With several servers, each put or remove has a random put id, which every server keeps. Servers that give a reader
 * the same put id hold the same puts, so it can tell a put that has reached only some of them. */
#pragma once

#include "base/buffer.h"
#include "protocol/store_side_channel.h"
#include "store/tensor.h"

enum { OB_STORE_FORMAT = 3 }; /* of all that is in this file. A HELLO and its reply stay readable to every format */
enum { OB_STORE_MAX_HEADER = 64 << 20, OB_STORE_MAX_WAITS = 64, OB_STORE_MAX_PINS = 1024 };

/* `number` is the field of the params. */
typedef enum ob_opcode {
    OB_OPCODE_HELLO = 1, /* number: the format. Items: the space, perhaps its owner. Reply: number names the service,
                          and version is the space's next */
    OB_OPCODE_PUT,       /* payload: for each item its row ids, then its part. number: the batch's put id. version: the
                          least that it may make, as in a barrier */
    OB_OPCODE_SEND,      /* likewise */
    OB_OPCODE_REMOVE,
    OB_OPCODE_GET,      /* reply: each spec, and as payload each part */
    OB_OPCODE_PREFETCH, /* payload: row ids. Reply: each table's spec, and those of the rows that this server has */
    OB_OPCODE_DESCRIBE,
    OB_OPCODE_LIST, /* text: the prefix */
    OB_OPCODE_PIN,  /* number: whether it is for a snapshot */
    OB_OPCODE_UNPIN,
    OB_OPCODE_WAIT, /* number: the version to wait beyond */
    OB_OPCODE_SNAPSHOT,
    OB_OPCODE_JOIN, /* items: the trainers. number: which of them */
    OB_OPCODE_BARRIER,
    OB_OPCODE_SHARE, /* item: the key's name. number: the access */
    OB_OPCODE_MEASURE,
    OB_OPCODE_SYNC,
    /* With several servers. */
    OB_OPCODE_COMMIT, /* the prepared batch, or drop it if number is 0 */
    OB_OPCODE_SETTLE, /* number: the first server's version after the round, or 0 to drop this trainer's sends */
    OB_OPCODE_LOCK,   /* on the first server: puts commit, and pins are taken, one client at a time */
    OB_OPCODE_UNLOCK,
    /* With CUDA tensors. */
    OB_OPCODE_SIDE_CHANNEL, /* reply: the name of the session's side channel */
    OB_OPCODE_END,
} ob_opcode;

typedef struct ob_store_frame {
    uint32_t kind; /* an ob_opcode, or in a reply an ob_store_result */
    uint32_t header_size;
    uint64_t id; /* 0: no reply is wanted */
    uint64_t payload_size;
} ob_store_frame;

/* DEVICE: the payload ends with a trailer, sent once the worker is done: whether it succeeded.
 * MORE: in a reply, that further frames with this id follow.
 * KEY_LIMIT: in a reply, that the limit is the key's and not the store's.
 * MEMORY_ONLY: in the reply to a HELLO, that the server has no folder. */
enum {
    OB_PARAM_IN_ROUND = 1,
    OB_PARAM_PREPARE = 2,
    OB_PARAM_DEVICE = 4,
    OB_PARAM_MORE = 8,
    OB_PARAM_KEY_LIMIT = 16,
    OB_PARAM_MEMORY_ONLY = 32
};
enum { OB_SIDE_CHANNEL_TRAILER = sizeof(uint64_t) };

typedef struct ob_rule {
    uint64_t kind; /* an ob_update_rule */
    double learning_rate, epsilon, scale;
} ob_rule;

typedef struct ob_params {
    uint64_t number, pin;
    uint64_t version, put_id; /* in replies */
    uint32_t flags;
    int32_t timeout_ms;
    union {
        ob_rule rule;
        ob_shard shard;
        ob_side_channel_name side_channel;
        struct {
            uint64_t tensors, bytes, limit;
            int64_t lost_at; /* in Unix time, when the space was found to have lost writes; or 0 */
        } usage;
    };
    ob_side_channel_token token;
} ob_params;

/* DEVICE: its bytes go through the side channel. PUT_ID: it has one, which the item of a HELLO never does. */
enum { OB_ITEM_SPEC = 1, OB_ITEM_ROWS = 2, OB_ITEM_DEVICE = 4, OB_ITEM_PUT_ID = 8 };

typedef struct ob_item {
    const char *name;
    uint32_t flags;
    uint64_t row_count, version;
    ob_spec spec;    /* valid with OB_ITEM_SPEC */
    uint64_t put_id; /* in the reply to a read: as in the params, but of this tensor alone */
} ob_item;

/* Its texts point into the bytes that were parsed. */
typedef struct ob_header {
    ob_params params;
    const char *text; /* never null; in a reply, the failure */
    size_t count, capacity;
    ob_item *items;
} ob_header;

/* Starts `out` afresh with room for a frame. These are false without memory. */
bool ob_header_begin(ob_buffer *out, const ob_params *params, const char *text);
bool ob_header_add(ob_buffer *out, const ob_item *item);
void ob_header_seal(ob_buffer *out, uint32_t kind, uint64_t id, uint64_t payload_size);

/* Takes any `bytes`, 8-byte aligned. False if they are malformed. `header` starts as zeroes and may be used again. */
bool ob_header_parse(void *bytes, size_t size, ob_header *header);
bool ob_header_has_specs(const ob_header *header);
void ob_header_free(ob_header *header);

bool ob_rule_check(const ob_rule *rule, ob_failure *failure);
