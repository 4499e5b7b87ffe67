/* Makes well-formed commands from an input, which only says how they differ from usual ones. Raw bytes would seldom
 * get past a decoder, and could not name the handles and addresses that a session has. */
#pragma once

#include "fuzz.h"
#include "generated/calls.h"
#include "protocol/wire.h"

enum { FUZZ_MAX_ARGUMENTS = 16, FUZZ_CHANGES = 4 };

/* What an example gives for an argument. All zeroes leaves it to the encoder. */
typedef struct fuzz_argument {
    uint64_t word; /* OB_WIRE_NULL: zero, or a null pointer */
    const void *bytes;
    size_t size;
} fuzz_argument;

/* Any bytes are one. Half of all kinds change nothing, and so does zero. */
typedef struct fuzz_change {
    uint8_t word; /* counted round and round among the command's */
    uint8_t kind;
    uint16_t amount;
} fuzz_change;

uint64_t fuzz_change_word(uint64_t word, fuzz_change change);

/* Appends the arguments that `encoder` puts. */
void fuzz_encode(void (*encoder)(void), const fuzz_argument given[FUZZ_MAX_ARGUMENTS],
                 const fuzz_change changes[FUZZ_CHANGES], ob_buffer *to);

/* Written by encoders.py; null for a function that has no decoder. */
extern void (*const fuzz_encoders[OB_OP_COUNT])(void);

/* For encoders. `usual` stands for each word that is neither given nor changed. */
void fuzz_put_value(size_t index, void *value, size_t size, uint64_t usual);
void *fuzz_put_block(size_t index, size_t size, uint64_t usual);
void fuzz_put_string(size_t index);

/* What the session has. Each is zero if it has none. */
uint64_t fuzz_newest(ob_handle_kind kind);
uint64_t fuzz_first_address(void);
uint64_t fuzz_recent_address(size_t age);

/* One that the client may pick. */
uint64_t fuzz_new_name(void);

/* Any thread may call these. */
void fuzz_note_handle(ob_handle_kind kind, uint64_t handle);
void fuzz_note_address(uint64_t address);
