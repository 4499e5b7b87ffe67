/* What crosses the wire. A request or reply is a frame, a head that describes its items, and then their payload. */
#pragma once

#include "base/buffer.h"
#include "protocol/store_door.h"
#include "store/tensor.h"

enum { OB_STORE_FORMAT = 3 }; /* of all that is in this file. A HELLO and its reply stay readable to every format */
enum { OB_STORE_MAX_HEAD = 64 << 20, OB_STORE_MAX_WAITS = 64, OB_STORE_MAX_PINS = 1024 };

/* `number` is the field of the terms. */
typedef enum ob_verb {
    OB_VERB_HELLO = 1, /* number: the format. Items: the space, perhaps its owner. Reply: number names the service,
                          and version is the space's next */
    OB_VERB_PUT,       /* payload: for each item its row ids, then its part. number: the batch's mark. version: the
                          least that it may make, as in a barrier */
    OB_VERB_SEND,      /* likewise */
    OB_VERB_REMOVE,
    OB_VERB_GET,      /* reply: each form, and as payload each part */
    OB_VERB_PREFETCH, /* payload: row ids. Reply: each table's form, and those of the rows that this server has */
    OB_VERB_DESCRIBE,
    OB_VERB_LIST, /* text: the prefix */
    OB_VERB_PIN,  /* number: whether it is for a snapshot */
    OB_VERB_UNPIN,
    OB_VERB_WAIT, /* number: the version to wait beyond */
    OB_VERB_SNAPSHOT,
    OB_VERB_JOIN, /* items: the trainers. number: which of them */
    OB_VERB_BARRIER,
    OB_VERB_SHARE, /* item: the key's name. number: the access */
    OB_VERB_MEASURE,
    OB_VERB_SYNC,
    /* With several servers. */
    OB_VERB_COMMIT, /* the prepared batch, or drop it if number is 0 */
    OB_VERB_SETTLE, /* number: the first server's version after the round, or 0 to drop this trainer's sends */
    OB_VERB_LOCK,   /* on the first server: puts commit, and pins are taken, one client at a time */
    OB_VERB_UNLOCK,
    /* With CUDA tensors. */
    OB_VERB_DOOR, /* reply: the name of the session's door */
    OB_VERB_END,
} ob_verb;

typedef struct ob_store_frame {
    uint32_t kind; /* an ob_verb, or in a reply an ob_store_result */
    uint32_t head_size;
    uint64_t id; /* 0: no reply is wanted */
    uint64_t payload_size;
} ob_store_frame;

/* DEVICE: the payload ends with a trailer, sent once the worker is done: whether it succeeded.
 * MORE: in a reply, that further frames with this id follow.
 * KEY_LIMIT: in a reply, that the limit is the key's and not the store's.
 * MEMORY_ONLY: in the reply to a HELLO, that the server has no folder. */
enum {
    OB_TERM_IN_ROUND = 1,
    OB_TERM_PREPARE = 2,
    OB_TERM_DEVICE = 4,
    OB_TERM_MORE = 8,
    OB_TERM_KEY_LIMIT = 16,
    OB_TERM_MEMORY_ONLY = 32
};
enum { OB_DOOR_TRAILER = sizeof(uint64_t) };

typedef struct ob_rule {
    uint64_t kind; /* an ob_update_rule */
    double learning_rate, epsilon, scale;
} ob_rule;

typedef struct ob_terms {
    uint64_t number, pin;
    uint64_t version, mark; /* in replies. Servers that hold the same puts have the same mark */
    uint32_t flags;
    int32_t timeout_ms;
    union {
        ob_rule rule;
        ob_shard shard;
        ob_door_name door;
        struct {
            uint64_t tensors, bytes, limit;
            int64_t lost_at; /* in Unix time, when the space was found to have lost writes; or 0 */
        } usage;
    };
    ob_door_token token;
} ob_terms;

/* DEVICE: its bytes go through the door. MARK: it has one, which the item of a HELLO never does. */
enum { OB_ITEM_FORM = 1, OB_ITEM_ROWS = 2, OB_ITEM_DEVICE = 4, OB_ITEM_MARK = 8 };

typedef struct ob_item {
    const char *name;
    uint32_t flags;
    uint64_t row_count, version;
    ob_form form;  /* valid with OB_ITEM_FORM */
    uint64_t mark; /* in the reply to a read: as in the terms, but of this tensor alone */
} ob_item;

/* Its texts point into the bytes that were parsed. */
typedef struct ob_head {
    ob_terms terms;
    const char *text; /* never null; in a reply, the failure */
    size_t count, capacity;
    ob_item *items;
} ob_head;

/* Starts `out` afresh with room for a frame. These are false without memory. */
bool ob_head_begin(ob_buffer *out, const ob_terms *terms, const char *text);
bool ob_head_add(ob_buffer *out, const ob_item *item);
void ob_head_seal(ob_buffer *out, uint32_t kind, uint64_t id, uint64_t payload_size);

/* Takes any `bytes`, 8-byte aligned. False if they are malformed. `head` starts as zeroes and may be used again. */
bool ob_head_parse(void *bytes, size_t size, ob_head *head);
bool ob_head_has_forms(const ob_head *head);
void ob_head_free(ob_head *head);

bool ob_rule_check(const ob_rule *rule, ob_failure *failure);
