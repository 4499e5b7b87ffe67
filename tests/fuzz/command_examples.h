/* Commands and messages that succeed, in this order, where the encoders' usual arguments would not. */
#pragma once

#include "command_words.h"

/* In place of an ob_op. Its arguments are a type, a subject, a tag, a size and a body. */
enum { FUZZ_MESSAGE = 0xfe00 };

/* So many of the first start every session, which then has an object of most kinds. */
enum { FUZZ_OPENING_EXAMPLES = 18 };

typedef void fuzz_sender(unsigned op, const fuzz_argument arguments[FUZZ_MAX_ARGUMENTS]);

/* Gives example `index` to `send`, unless that is null. Returns how many there are. */
size_t fuzz_example(size_t index, fuzz_sender *send);
