/* The records in which a session travels from one worker to another, and what their writers and readers share. Bodies
 * are words and blocks, as in protocol/wire.h. A change here or to any body raises OB_MOVE_VERSION. */
#pragma once

#include "base/buffer.h"
#include "base/error.h"
#include "protocol/cuda/move.h"
#include "protocol/wire.h"
#include "server/core/driver.h"

typedef enum ob_record_kind {
    OB_RECORD_COMMANDS = 1, /* journal.c */
    OB_RECORD_CODE,         /* variables.c */
    OB_RECORD_DEVICES,      /* census.c */
    OB_RECORD_SURVIVORS,
    OB_RECORD_NEEDED,
    OB_RECORD_COUNTERS,
    OB_RECORD_LAYOUT, /* layout.c */
    OB_RECORD_NAMES,
    OB_RECORD_BYTES, /* contents.c */
    OB_RECORD_UPLOADED_BYTES,
    OB_RECORD_ZEROS,
    OB_RECORD_MIRROR, /* mirrors.c */
    OB_RECORD_MIRROR_BYTES,
    OB_RECORD_REPLICA,
    OB_RECORD_ARRAY, /* textures.c */
    OB_RECORD_TEXTURES,
    OB_RECORD_VARIABLES,    /* variables.c */
    OB_RECORD_USER_OBJECTS, /* user_objects.c */
    OB_RECORD_GRAPH,        /* graphs.c */
    OB_RECORD_EXEC,
    OB_RECORD_GRAPH_ALLOCATIONS, /* graph_allocations.c */
    OB_RECORD_GRAPH_BYTES,
    OB_RECORD_EVENTS, /* events.c */
    OB_RECORD_END_OF_ROUND,
    OB_RECORD_END,
    OB_RECORD_KINDS,
} ob_record_kind;

typedef struct ob_record_head {
    uint32_t kind;
    uint16_t continues; /* a long body comes in parts */
    uint16_t refers;    /* this part ends with an ob_cached_piece, in the place of those bytes */
} ob_record_head;

/* A body that is being written. Running out of memory shows when it is sent. All zeroes is an empty one. */
typedef struct ob_draft {
    ob_buffer buffer;
    bool has_failed;
} ob_draft;

void ob_draft_value(ob_draft *draft, const void *value, size_t size);
void ob_draft_block(ob_draft *draft, const void *bytes, size_t size);

static inline void ob_draft_word(ob_draft *draft, uint64_t word)
{
    ob_draft_value(draft, &word, sizeof word);
}

static inline bool ob_reader_has_more(const ob_reader *reader)
{
    return !reader->failed && reader->at != reader->end;
}

/* `size` is not zero. */
static inline bool ob_bytes_are_zeros(const uint8_t *bytes, size_t size)
{
    return bytes[0] == 0 && memcmp(bytes, bytes + 1, size - 1) == 0;
}

/* For the worker that leaves. `what` follows "cannot". */
ob_status ob_move_check(CUresult result, const char *what, ob_error *error);

/* For the one that arrives: these end it, which costs the session nothing. `what` follows "cannot rebuild". */
void ob_arrival_must(CUresult result, const char *what);
_Noreturn void ob_arrival_refuse(void);
_Noreturn void ob_arrival_start_over(const char *why); /* for bad luck, which another attempt may not have */
void *ob_arrival_allocate(size_t count, size_t size);

/* The driver's handle for a name, which must have been rebuilt. */
void *ob_arrival_import(ob_handle_kind kind, ob_handle name);

/* Makes the context of that name current on this thread. */
CUresult ob_move_enter(ob_handle context);
