/* Changed bytes as they cross the wire.
 *
 *     diff = ob_diff_header, run...
 *     run  = ob_diff_run, line...       the lines follow one another in memory
 *     line = 64-bit mask, word...       only the words that the mask touches
 */
#pragma once

#include "mirror/twin.h"

#define OB_DIFF_FIRST_BYTES ((size_t)4 << 10) /* the room in the first of a list: most are a few lines */
#define OB_DIFF_MAX_BYTES ((size_t)2 << 20)

typedef struct ob_diff_header {
    uint64_t number;  /* counts the sender's diffs from 1 */
    uint64_t applied; /* the last of the receiver's diffs that the sender had applied when it made this one */
    uint64_t follows; /* not zero: the next diff is part of the same update */
} ob_diff_header;

typedef struct ob_diff_run {
    uint32_t range;
    uint16_t lines;
    uint16_t may_signal; /* not zero: a reader may be waiting for these bytes. Such runs come last. */
    uint64_t first_line;
} ob_diff_run;

enum { OB_DIFF_LONGEST_LINE = sizeof(ob_diff_run) + sizeof(uint64_t) + sizeof(ob_line) };

typedef struct ob_diff_line {
    uint32_t range;
    bool may_signal;
    uint64_t index;
    uint64_t mask;
    ob_line value; /* only the bytes under the mask count */
} ob_diff_line;

/* One message, in a list. `bytes` begins with the header. */
typedef struct ob_diff {
    struct ob_diff *next;
    size_t size;      /* of `bytes` */
    size_t allocated; /* of the whole */
    union {
        ob_diff_header header;
        uint8_t bytes[sizeof(ob_diff_header)];
    };
} ob_diff;

/* Starts as zeros. The caller fills in the headers, and owns the list. */
typedef struct ob_diff_writer {
    ob_diff *first, *last;
    ob_diff_run *run; /* the open run, in `last` */
} ob_diff_writer;

/* Both return false when memory runs out. */
bool ob_diff_begin(ob_diff_writer *writer);
bool ob_diff_append(ob_diff_writer *writer, const ob_diff_line *line);

/* Of one that has arrived, with a whole header. Null when memory runs out. */
ob_diff *ob_diff_copy(const void *bytes, size_t size);

void ob_diff_free_list(ob_diff *first);

/* May be copied, to read the same lines twice. */
typedef struct ob_diff_reader {
    const uint8_t *at, *end;
    ob_diff_run run; /* what is left of it */
    bool malformed;
} ob_diff_reader;

/* `bytes` needs no alignment and no trust. Both return false at the end, or with `malformed` set. */
bool ob_diff_open(ob_diff_reader *reader, const void *bytes, size_t size, ob_diff_header *header);
bool ob_diff_next(ob_diff_reader *reader, ob_diff_line *line);
