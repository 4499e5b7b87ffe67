/* libFuzzer's entry points, the seeds and the scratch folder. */
#include "fuzz.h"

#include <fcntl.h>
#include <ftw.h>
#include <limits.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <unistd.h>

#include "base/fd.h"
#include "base/log.h"

static const char *seed_folder, *build_folder = "build";
static char scratch_folder[PATH_MAX / 2];
static size_t parser_count;
static uint64_t seeded; /* a bit for each parser */

bool fuzz_is_blind;

void fuzz_fail(const char *file, int line, const char *condition)
{
    dprintf(STDERR_FILENO, "%s:%d: failed: %s\n", file, line, condition);
    abort();
}

const char *fuzz_built(const char *name)
{
    static char path[PATH_MAX];
    snprintf(path, sizeof path, "%s/%s", build_folder, name);
    return path;
}

static int remove_entry(const char *path, const struct stat *facts, int kind, struct FTW *place)
{
    (void)facts, (void)kind, (void)place;
    return remove(path);
}

static void remove_scratch(void)
{
    nftw(scratch_folder, remove_entry, 1, FTW_DEPTH | FTW_PHYS);
}

const char *fuzz_scratch(const char *name)
{
    static char path[PATH_MAX];
    if (scratch_folder[0] == '\0') {
        const char *parent = getenv("TMPDIR");
        snprintf(scratch_folder, sizeof scratch_folder, "%s/outboard-fuzz-XXXXXX", parent != NULL ? parent : "/tmp");
        CHECK(mkdtemp(scratch_folder) != NULL && atexit(remove_scratch) == 0);
    }
    snprintf(path, sizeof path, "%s/%s", scratch_folder, name);
    return path;
}

static void write_file(const char *path, const void *bytes, size_t size)
{
    unlink(path); /* ext4 flushes a file that is truncated and written again */
    int fd = open(path, O_WRONLY | O_CREAT, 0600);
    CHECK(fd >= 0 && ob_fd_write(fd, bytes, size) && close(fd) == 0);
}

const char *fuzz_scratch_file(const char *name, const void *bytes, size_t size)
{
    const char *path = fuzz_scratch(name);
    write_file(path, bytes, size);
    return path;
}

int fuzz_memory_file(const void *bytes, size_t size)
{
    int fd = memfd_create("input", 0);
    CHECK(fd >= 0 && ob_fd_write(fd, bytes, size) && lseek(fd, 0, SEEK_SET) == 0);
    return fd;
}

char *fuzz_text(fuzz_input input)
{
    static char *text;
    free(text);
    text = strndup(input.size > 0 ? (const char *)input.bytes : "", input.size);
    return text;
}

void fuzz_append(ob_buffer *buffer, const void *bytes, size_t size)
{
    if (size > 0)
        memcpy(ob_buffer_extend(buffer, size), bytes, size);
}

ob_buffer fuzz_read_back(int fd)
{
    ob_buffer all = {0};
    ssize_t size = lseek(fd, 0, SEEK_END);
    CHECK(pread(fd, ob_buffer_extend(&all, size), size, 0) == size && close(fd) == 0);
    return all;
}

fuzz_input fuzz_take_part(fuzz_input *input, size_t size)
{
    fuzz_input part = {input->bytes, ob_min(size, input->size)};
    input->bytes += part.size;
    input->size -= part.size;
    return part;
}

void fuzz_take(fuzz_input *input, void *to, size_t size)
{
    fuzz_input part = fuzz_take_part(input, size);
    memcpy(memset(to, 0, size), part.bytes, part.size);
}

uint8_t fuzz_take_byte(fuzz_input *input)
{
    return input->size > 0 ? *fuzz_take_part(input, 1).bytes : 0;
}

uint64_t fuzz_change_number(uint64_t word, unsigned kind, uint16_t amount)
{
    uint64_t small = amount % 24, bit = UINT64_C(1) << amount % 64, near_power = bit + amount / 64 % 3 - 1;
    uint64_t low = (uint32_t)word, high = word - low;
    const uint64_t results[] = {0,
                                small,
                                amount,
                                near_power,
                                -small,
                                high | small,
                                high | (uint32_t)near_power,
                                high | (uint32_t)-small,
                                low | small << 32,
                                low | near_power << 32,
                                word + (uint64_t)(int8_t)amount,
                                word ^ bit};
    return results[kind % OB_COUNT(results)];
}

void fuzz_touch(const void *bytes, size_t size)
{
    if (size > 0)
        free(memcpy(malloc(size), bytes, size));
}

/* The copy is aligned, as a message from the link is, and ASan sees any read past its end. */
static bool parse_copy(fuzz_parser *parser, const void *bytes, size_t size)
{
    uint8_t *copy = memcpy(malloc(size), bytes, size); // NOLINT(clang-analyzer-optin.portability.UnixAPI)
    bool is_good = parser((fuzz_input){copy, size});
    free(copy);
    return is_good;
}

void fuzz_seed(fuzz_parser *parser, const void *bytes, size_t size)
{
    static unsigned count;
    uint8_t index = 0;
    while (fuzz_parsers[index] != parser)
        CHECK(++index < parser_count);
    seeded |= UINT64_C(1) << index;
    char path[PATH_MAX];
    snprintf(path, sizeof path, "%s/seed-%04u", seed_folder, ++count);
    ob_buffer file = {0};
    fuzz_append(&file, &index, 1);
    fuzz_append(&file, bytes, size);
    write_file(path, file.bytes, file.size);
    if (!parse_copy(parser, file.bytes + 1, size))
        fuzz_fail(path, 1, "the parser takes its seed");
    ob_buffer_free(&file);
}

void fuzz_seed_text(fuzz_parser *parser, const char *text)
{
    fuzz_seed(parser, text, strlen(text));
}

void fuzz_seed_buffer(fuzz_parser *parser, ob_buffer *buffer)
{
    fuzz_seed(parser, buffer->bytes, buffer->size);
    ob_buffer_free(buffer);
}

static void take_flag(const char *argument, const char *flag, const char **value)
{
    if (strncmp(argument, flag, strlen(flag)) == 0)
        *value = argument + strlen(flag);
}

/* A refused allocation is an answer that the product must handle, not a finding. A small quarantine keeps forks cheap.
 */
OB_EXPORT const char *asan_options(void) __asm__("__asan_default_options");
const char *asan_options(void)
{
    return "allocator_may_return_null=1:max_allocation_size_mb=256:quarantine_size_mb=16:allow_addr2line=1";
}

OB_EXPORT const char *ubsan_options(void) __asm__("__ubsan_default_options");
const char *ubsan_options(void)
{
    return "print_stacktrace=1";
}

/* Adding zero to a null pointer, as a loop over an empty array does, is defined from C2y on, and GCC allows it. */
void stop_at_overflow(void *place, uintptr_t base, uintptr_t result) __asm__("__ubsan_handle_pointer_overflow_abort");
void judge_overflow(void *place, uintptr_t base, uintptr_t result) __asm__("__wrap___ubsan_handle_pointer_overflow");
void judge_overflow(void *place, uintptr_t base, uintptr_t result)
{
    if (base != 0 || result != 0)
        stop_at_overflow(place, base, result);
}

__attribute__((weak)) char *const fuzz_own_flag = "-rss_limit_mb=2048";

/* They go first, so that the command line overrides them. */
static void add_flags(int *count, char ***arguments)
{
    char *const flags[] = {**arguments, "-timeout=120", "-max_len=32768", "-malloc_limit_mb=2000000000", fuzz_own_flag};
    static char **all;
    all = calloc(OB_COUNT(flags) + *count, sizeof *all);
    memcpy(mempcpy(all, flags, sizeof flags), *arguments + 1, (*count - 1) * sizeof *all);
    *count += OB_COUNT(flags) - 1;
    *arguments = all;
}

/* libFuzzer passes over flags that start with two dashes. */
int LLVMFuzzerInitialize(int *count, char ***arguments)
{
    add_flags(count, arguments);
    const char *log = "/dev/null";
    for (int i = 1; i < *count; i++) {
        take_flag((*arguments)[i], "--write-seeds=", &seed_folder);
        take_flag((*arguments)[i], "--build=", &build_folder);
        take_flag((*arguments)[i], "--log=", &log);
        fuzz_is_blind |= strcmp((*arguments)[i], "--blind") == 0;
    }
    ob_log_redirect(open(log, O_WRONLY | O_CREAT | O_APPEND, 0600));
    while (fuzz_parsers[parser_count] != NULL)
        parser_count++;
    if (seed_folder == NULL)
        return 0;
    fuzz_make_seeds();
    CHECK(seeded == (UINT64_C(1) << parser_count) - 1);
    exit(EXIT_SUCCESS);
}

int LLVMFuzzerTestOneInput(const uint8_t *bytes, size_t size)
{
    if (size > 0 && bytes[0] < parser_count)
        parse_copy(fuzz_parsers[bytes[0]], bytes + 1, size - 1);
    return 0;
}
