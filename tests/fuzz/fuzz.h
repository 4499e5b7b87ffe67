/* What every fuzzer shares. A fuzzer defines `fuzz_parsers` and `fuzz_make_seeds`; docs/internals/stress-tests.md tells
 * how to run it. */
#pragma once

#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

#include "base/buffer.h"
#include "base/compiler.h"

/* Bytes from malloc, just as long as they say, and the parser's to change. */
typedef struct fuzz_input {
    uint8_t *bytes;
    size_t size;
} fuzz_input;

/* Returns whether the product took the input as good. */
typedef bool fuzz_parser(fuzz_input input);

/* Ends with null. An input's first byte chooses among them. */
extern fuzz_parser *const fuzz_parsers[];

/* A fuzzer may define this, as a further flag for libFuzzer. */
extern char *const fuzz_own_flag;

/* Set by --blind. A child's coverage then does not count: it varies with its threads, and so would later inputs. */
extern bool fuzz_is_blind;

/* Gives each parser its seeds, through `fuzz_seed`. */
void fuzz_make_seeds(void);

/* Aborts unless the parser takes the seed as good, so a seed cannot fall behind its format unseen. */
void fuzz_seed(fuzz_parser *parser, const void *bytes, size_t size);
void fuzz_seed_text(fuzz_parser *parser, const char *text);

/* The same, and frees the buffer. */
void fuzz_seed_buffer(fuzz_parser *parser, ob_buffer *buffer);

_Noreturn void fuzz_fail(const char *file, int line, const char *condition);
#define CHECK(condition) ((condition) ? (void)0 : fuzz_fail(__FILE__, __LINE__, #condition))

/* The path of `name` in the ordinary build, which --build= names. Valid until the next call. */
const char *fuzz_built(const char *name);

/* The path of `name` in a folder that is removed at exit. Valid until the next call. */
const char *fuzz_scratch(const char *name);

/* Makes that file hold just these bytes, and returns its path. */
const char *fuzz_scratch_file(const char *name, const void *bytes, size_t size);

/* A file in memory, for the caller to close. */
int fuzz_memory_file(const void *bytes, size_t size);

/* All of such a file, which it closes. */
ob_buffer fuzz_read_back(int fd);

/* The input up to its first NUL. Valid until the next call. */
char *fuzz_text(fuzz_input input);

void fuzz_append(ob_buffer *buffer, const void *bytes, size_t size);
#define FUZZ_APPEND(buffer, type, ...) fuzz_append(buffer, &(type){__VA_ARGS__}, sizeof(type))

/* These take from the input's front. Past its end come zeroes. */
void fuzz_take(fuzz_input *input, void *to, size_t size);
uint8_t fuzz_take_byte(fuzz_input *input);

/* At most `size` bytes, in place. */
fuzz_input fuzz_take_part(fuzz_input *input, size_t size);

/* Gives what a size, a count or an index is likely to go wrong on, in `word` or in either half of it. */
uint64_t fuzz_change_number(uint64_t word, unsigned kind, uint16_t amount);

/* Has ASan check that all these bytes may be read. */
void fuzz_touch(const void *bytes, size_t size);

/* The linker sends the product's calls of `name` to `wrapped_name`, which may call `real_name`. */
#define WRAP(name) __typeof__(name) real_##name __asm__("__real_" #name), wrapped_##name __asm__("__wrap_" #name)
