#include "command_words.h"

#include <stdatomic.h>

#include "protocol/window.h"
#include "server/core/handles.h"

enum { MOST_KNOWN = 256, LARGEST_BLOCK = 16 << 10 };

typedef struct known {
    _Atomic size_t count;
    struct {
        _Atomic uint64_t word;
        _Atomic ob_handle_kind kind;
    } entries[MOST_KNOWN];
} known;

static known handles, addresses;

static void note(known *list, uint64_t word, ob_handle_kind kind)
{
    size_t index = list->count++ % MOST_KNOWN;
    list->entries[index].word = word;
    list->entries[index].kind = kind;
}

static uint64_t pick(const known *list, size_t index)
{
    return list->entries[index % ob_min(ob_max(list->count, 1), MOST_KNOWN)].word;
}

void fuzz_note_handle(ob_handle_kind kind, uint64_t handle)
{
    if (handle != 0)
        note(&handles, handle, kind);
}

void fuzz_note_address(uint64_t address)
{
    note(&addresses, address, 0);
}

uint64_t fuzz_newest(ob_handle_kind kind)
{
    for (size_t i = ob_min(handles.count, MOST_KNOWN); i-- > 0;)
        if (handles.entries[i].kind == kind && ob_handles_import(kind, handles.entries[i].word, &(void *){0}))
            return handles.entries[i].word;
    return 0;
}

uint64_t fuzz_first_address(void)
{
    return pick(&addresses, 0);
}

uint64_t fuzz_recent_address(size_t age)
{
    return pick(&addresses, addresses.count - 1 - age);
}

uint64_t fuzz_new_name(void)
{
    static uint64_t last = OB_FIRST_WINDOW + OB_HANDLE_PICKED_BY_CLIENT;
    return last += OB_HANDLE_STEP;
}

uint64_t fuzz_change_word(uint64_t word, fuzz_change change)
{
    uint64_t address = pick(&addresses, change.amount);
    const uint64_t of_session[] = {pick(&handles, change.amount), pick(&handles, handles.count - 1 - change.amount % 4),
                                   address, address + change.amount};
    if (change.kind <= UINT8_MAX / 2)
        return word;
    return change.kind % 4 == 0 ? of_session[change.kind / 4 % OB_COUNT(of_session)]
                                : fuzz_change_number(word, change.kind / 4, change.amount);
}

/* The command that is being encoded. */
static const fuzz_argument *given;
static const fuzz_change *changes; /* null while its words are being counted */
static size_t word_count, next_word;
static ob_buffer arguments[FUZZ_MAX_ARGUMENTS];

static uint64_t draw(uint64_t word)
{
    for (size_t i = 0; changes != NULL && i < FUZZ_CHANGES; i++)
        if (changes[i].word % word_count == next_word)
            word = fuzz_change_word(word, changes[i]);
    next_word++;
    return word;
}

static void *put_words(size_t index, size_t size, uint64_t usual)
{
    const fuzz_argument *own = &given[index];
    fuzz_input bytes = {(uint8_t *)own->bytes, own->size};
    uint8_t *start = ob_buffer_extend(&arguments[index], ob_value_wire_size(size)), *at = start;
    for (size_t done = 0; done < size; done += OB_WORD) {
        uint64_t word = own->word == OB_WIRE_NULL ? 0 : own->word != 0 ? own->word : usual;
        if (own->bytes != NULL)
            fuzz_take(&bytes, &word, sizeof word);
        ob_put_word(&at, draw(word));
    }
    return start;
}

void fuzz_put_value(size_t index, void *value, size_t size, uint64_t usual)
{
    CHECK(index < FUZZ_MAX_ARGUMENTS);
    memcpy(value, put_words(index, size, usual), size);
}

/* Whether it is null counts as one of its words. */
void *fuzz_put_block(size_t index, size_t size, uint64_t usual)
{
    CHECK(index < FUZZ_MAX_ARGUMENTS);
    bool is_null = draw(given[index].word == OB_WIRE_NULL) != 0 || size > LARGEST_BLOCK;
    FUZZ_APPEND(&arguments[index], uint64_t, is_null ? OB_WIRE_NULL : size);
    return is_null ? NULL : put_words(index, size, usual);
}

/* No kernel among these runs for long. */
void fuzz_put_string(size_t index)
{
    static const char *const names[] = {"fold", "nothing", "count", "managed_counter", "0000:01:00.0", "", "%s%n"};
    uint64_t choice = draw(0) % (OB_COUNT(names) + 1);
    size_t size = choice < OB_COUNT(names) ? strlen(names[choice]) + 1 : 0;
    const char *name = size > 0 ? names[choice] : NULL;
    ob_put_block(&(uint8_t *){ob_buffer_extend(&arguments[index], ob_block_wire_size(name, size))}, name, size);
}

static void run_encoder(void (*encoder)(void), const fuzz_change *applied)
{
    for (size_t i = 0; i < FUZZ_MAX_ARGUMENTS; i++)
        arguments[i].size = 0;
    changes = applied;
    next_word = 0;
    encoder();
}

void fuzz_encode(void (*encoder)(void), const fuzz_argument example[FUZZ_MAX_ARGUMENTS],
                 const fuzz_change applied[FUZZ_CHANGES], ob_buffer *to)
{
    given = example;
    run_encoder(encoder, NULL);
    word_count = ob_max(next_word, 1);
    run_encoder(encoder, applied);
    for (size_t i = 0; i < FUZZ_MAX_ARGUMENTS; i++)
        fuzz_append(to, arguments[i].bytes, arguments[i].size);
}
