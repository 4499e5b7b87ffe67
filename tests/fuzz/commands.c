/* A CUDA worker, with all its threads, on the test driver. Each input is one session: a row of steps, each of which
 * sends a command or a message and waits until it has run. */
#include <errno.h>
#include <semaphore.h>
#include <spawn.h>
#include <stdarg.h>
#include <stdio.h>
#include <stdlib.h>

#include "accounting.h"
#include "base/clock.h"
#include "base/doorbell.h"
#include "base/log.h"
#include "command_examples.h"
#include "isolate.h"
#include "protocol/messages.h"
#include "protocol/window.h"
#include "server/core/call.h"
#include "server/core/driver.h"
#include "server/core/handles.h"
#include "server/core/outbox.h"
#include "server/worker/worker.h"
#include "stub_link.h"

typedef struct step {
    uint16_t form;     /* an example, or after those one of the decoders */
    uint8_t is_posted; /* if odd */
    uint8_t damage; /* from FIRST_DAMAGE on, the first change hits the encoded bytes, lengths included, or cuts them */
    fuzz_change changes[FUZZ_CHANGES];
} step;

enum { FIRST_DAMAGE = 248, MOST_STEPS = 100 };

#define LOOK_INTERVAL (5 * OB_MILLISECOND)
#define MOST_CPU_TIME (CLOCKS_PER_SEC / 50)

static bool is_seeding;

static struct {
    bool was_decoded[OB_OP_COUNT]; /* and its handles were found, so the driver or our own function got it */
    bool has_succeeded[OB_OP_COUNT];
    size_t failures;
} * record;

static uint16_t decoders[OB_OP_COUNT];
static size_t decoder_count, example_count;

/* ---- Watching the worker ---- */

static _Thread_local unsigned running = OB_OP_COUNT;

static void note_decoded(const ob_call *call)
{
    if (running < OB_OP_COUNT && ob_reader_finished(&call->arguments) && call->refusal == CUDA_SUCCESS)
        record->was_decoded[running] = true;
}

static void note_addresses(unsigned op, ob_reader reply)
{
    for (size_t i = 0; i < 8; i++) {
        uint64_t word = ob_get_word(&reply);
        if (ob_window_worker_at(word) >= 0 || (op == OB_OP_cuMemCreate && i == 1))
            fuzz_note_address(word);
    }
}

WRAP(ob_call_run);
CUresult wrapped_ob_call_run(ob_call *call, unsigned op, void *arguments, size_t size)
{
    running = op < OB_OP_COUNT && ob_decoders[op] != NULL ? op : OB_OP_COUNT;
    /* The arguments lie among other commands, where ASan would not see a decoder run past them. */
    void *copy = memcpy(malloc(ob_max(size, 1)), arguments, size);
    CUresult result = real_ob_call_run(call, op, copy, size);
    note_decoded(call);
    free(copy);
    running = OB_OP_COUNT;
    record->has_succeeded[op] |= result == CUDA_SUCCESS;
    record->failures += result != CUDA_SUCCESS;
    note_addresses(op, ob_reader_over(call->reply.bytes, call->reply.size));
    if (op != OB_OP_obEcho)
        ob_log("%s: %s", ob_ops[op].name, ob_result_name(result));
    return result;
}

WRAP(ob_outbox_give_up);
void wrapped_ob_outbox_give_up(const char *format, ...)
{
    char reason[512];
    va_list values;
    va_start(values, format);
    vsnprintf(reason, sizeof reason, format, values);
    va_end(values);
    ob_log("%s", reason);
    note_decoded(ob_call_current());
    record->failures++;
    fuzz_leave(true);
}

WRAP(ob_handles_export);
ob_handle wrapped_ob_handles_export(ob_handle_kind kind, void *real, ob_handle owner, bool is_new)
{
    ob_handle handle = real_ob_handles_export(kind, real, owner, is_new);
    fuzz_note_handle(kind, handle);
    return handle;
}

WRAP(ob_handles_adopt);
CUresult wrapped_ob_handles_adopt(ob_handle_kind kind, ob_handle handle, void *real, ob_handle owner)
{
    fuzz_note_handle(kind, handle);
    return real_ob_handles_adopt(kind, handle, real, owner);
}

/* The worker starts its own program again to ask NVML, and does without if it cannot. */
WRAP(posix_spawn);
int wrapped_posix_spawn(pid_t *child, const char *path, const posix_spawn_file_actions_t *actions,
                        const posix_spawnattr_t *attributes, char *const *arguments, char *const *environment)
{
    (void)child, (void)path, (void)actions, (void)attributes, (void)arguments, (void)environment;
    return ENOENT;
}

WRAP(ob_await_patiently);
void wrapped_ob_await_patiently(ob_condition ready, ob_sleeper sleep, void *argument)
{
    if (!ready(argument))
        sleep(argument, -1);
}

WRAP(ob_doorbell_wait_patiently);
void wrapped_ob_doorbell_wait_patiently(ob_doorbell *doorbell, ob_condition ready, void *argument)
{
    ob_doorbell_sleep(doorbell, ready, argument, -1);
}

/* ---- Playing the client ---- */

static ob_link *link_to_worker;
static fuzz_input steps;
static step current;
static sem_t news;
static _Atomic bool is_awaiting;
static _Atomic uint32_t host_calls_made; /* their serials are 3, 5, 7 and so on */
static uint32_t host_calls_answered;

#define OWN_ECHO UINT64_C(0x6563686f)

static void hear(fuzz_input message)
{
    while (message.size > 0) {
        ob_notice notice;
        fuzz_take(&message, &notice, sizeof notice);
        CHECK(fuzz_take_part(&message, notice.size).size == notice.size);
        if (notice.type == OB_NOTICE_REPLY || (notice.type == OB_NOTICE_ECHO && notice.detail == OWN_ECHO))
            is_awaiting = false;
        host_calls_made += notice.type == OB_NOTICE_HOST_CALL && notice.detail != 0;
    }
    sem_post(&news);
}

static void deliver(ob_message_head head, const void *body, size_t size, uint64_t tag)
{
    ob_buffer message = {0};
    fuzz_append(&message, &head, sizeof head);
    fuzz_append(&message, body, size);
    fuzz_link_deliver(link_to_worker, (fuzz_input){message.bytes, message.size}, tag);
    ob_buffer_free(&message);
}

static struct {
    uint64_t type, subject, tag, size;
    void *body;
} message;

static void encode_message(void)
{
    uint64_t *values[] = {&message.type, &message.subject, &message.tag, &message.size};
    for (size_t i = 0; i < OB_COUNT(values); i++)
        fuzz_put_value(i, values[i], sizeof(uint64_t), 0);
    message.body = fuzz_put_block(OB_COUNT(values), message.size, 0);
}

static void damage(ob_buffer *arguments)
{
    if (current.damage < FIRST_DAMAGE || arguments->size == 0)
        return;
    size_t at = current.changes[0].word % (arguments->size / OB_WORD);
    uint64_t *word = (uint64_t *)arguments->bytes + at;
    *word = fuzz_change_word(*word, current.changes[0]);
    if (current.damage == UINT8_MAX)
        arguments->size = at * OB_WORD;
}

static void send_command(unsigned op, const ob_buffer *arguments)
{
    bool is_posted = current.is_posted % 2 == 1;
    if (op == OB_OP_obUploadBulk || op == OB_OP_obUploadParcel || op == OB_OP_obImageParcel)
        is_posted = !is_posted; /* the client never waits for these */
    ob_buffer batch = {0};
    FUZZ_APPEND(&batch, ob_command_head, op, !is_posted, arguments->size);
    fuzz_append(&batch, arguments->bytes, arguments->size);
    if (is_posted) {
        FUZZ_APPEND(&batch, ob_command_head, OB_OP_obEcho, false, OB_WORD);
        FUZZ_APPEND(&batch, uint64_t, OWN_ECHO);
    }
    is_awaiting = true;
    deliver((ob_message_head){OB_MESSAGE_COMMANDS}, batch.bytes, batch.size, 0);
    ob_buffer_free(&batch);
}

static void send_step(unsigned op, const fuzz_argument given[FUZZ_MAX_ARGUMENTS])
{
    ob_buffer arguments = {0};
    fuzz_encode(op == FUZZ_MESSAGE ? encode_message : fuzz_encoders[op], given, current.changes, &arguments);
    damage(&arguments);
    if (op == FUZZ_MESSAGE)
        deliver((ob_message_head){message.type, message.subject}, message.body, message.body != NULL ? message.size : 0,
                message.tag);
    else
        send_command(op, &arguments);
    ob_buffer_free(&arguments);
}

/* A command may rightly wait for ever, as for a value that nothing writes, or fill gigabytes. The session then ends.
 * No clock on the wall decides that, so a loaded machine gets as far as an idle one. */
static void await_news(bool is_patient)
{
    for (clock_t started = clock();;) {
        int64_t next = ob_now() + LOOK_INTERVAL;
        if (sem_clockwait(&news, CLOCK_MONOTONIC, &(struct timespec){next / OB_SECOND, next % OB_SECOND}) == 0)
            return;
        if (!is_patient && (clock() - started > MOST_CPU_TIME || !fuzz_has_busy_thread()) && is_awaiting)
            fuzz_leave(false);
    }
}

/* On the worker's main thread, whenever it has read all that it was sent. */
static void speak(ob_link *link)
{
    (void)link;
    static size_t taken;
    while (is_awaiting && host_calls_answered == host_calls_made)
        await_news(is_seeding || taken <= FUZZ_OPENING_EXAMPLES);
    if (is_awaiting) {
        deliver((ob_message_head){OB_MESSAGE_HOST_DONE, 2 * ++host_calls_answered + 1}, NULL, 0, 0);
        return;
    }
    if (taken < FUZZ_OPENING_EXAMPLES)
        current = (step){taken};
    else if (steps.size >= sizeof current && taken < FUZZ_OPENING_EXAMPLES + MOST_STEPS)
        fuzz_take(&steps, &current, sizeof current);
    else
        fuzz_leave(true);
    taken++;
    size_t form = current.form % (example_count + decoder_count);
    if (form < example_count)
        fuzz_example(form, send_step);
    else
        send_step(decoders[form - example_count], (fuzz_argument[FUZZ_MAX_ARGUMENTS]){0});
}

static bool serve(fuzz_input input)
{
    steps = input;
    sem_init(&news, 0, 0);
    fuzz_join_accounting();
    fuzz_confine();
    link_to_worker = fuzz_link_new((fuzz_peer){speak, hear});
    deliver((ob_message_head){OB_MESSAGE_OPEN}, &(ob_open){ob_essential_signature(), {OB_FIRST_WINDOW, OB_WINDOW_SIZE}},
            sizeof(ob_open), 0);
    ob_worker_serve_cuda(link_to_worker, fuzz_built("test-driver/libcuda.so.1"));
}

static void prepare(void)
{
    if (record != NULL)
        return;
    record = fuzz_shared_memory(sizeof *record);
    example_count = fuzz_example(0, NULL);
    for (unsigned op = 0; op < OB_OP_COUNT; op++)
        if (ob_decoders[op] != NULL)
            decoders[decoder_count++] = op;
    CHECK(ob_driver_load(fuzz_built("test-driver/libcuda.so.1"), NULL) == OB_OK); /* once, for all children */
}

/* False only if the session got stuck. */
static bool parse_session(fuzz_input input)
{
    prepare();
    return fuzz_isolate(serve, input);
}

fuzz_parser *const fuzz_parsers[] = {parse_session, NULL};

/* ---- Making inputs ---- */

static void randomize(void *bytes, size_t size, unsigned *seed)
{
    for (size_t i = 0; i < size; i++)
        ((uint8_t *)bytes)[i] = (uint8_t)(rand_r(seed) >> 8);
}

/* A session costs as much as some hundred commands, so each new input changes and adds many of them. */
size_t LLVMFuzzerCustomMutator(uint8_t *bytes, size_t size, size_t capacity, unsigned seed)
{
    step list[MOST_STEPS], *old = (step *)(bytes + 1);
    size_t old_count = size > 0 ? (size - 1) / sizeof *list : 0, count = 0;
    size_t most = ob_min(MOST_STEPS, (capacity - 1) / sizeof *list);
    int rarity = 2 << rand_r(&seed) % 4;
    for (size_t next = 0; count < most && (next < old_count || rand_r(&seed) % 16 != 0);) {
        step *made = &list[count++];
        randomize(made, sizeof *made, &seed);
        if (next == old_count || rand_r(&seed) % rarity == 0) {
            if (rand_r(&seed) % 4 == 0)
                made->form %= example_count;
            continue;
        }
        memcpy(made, (uint8_t *)old + next++ * sizeof *made, sizeof *made);
        if (rand_r(&seed) % rarity == 0)
            randomize(&made->changes[rand_r(&seed) % FUZZ_CHANGES], sizeof(fuzz_change), &seed);
        count -= rand_r(&seed) % (2 * rarity) == 0;
    }
    bytes[0] = 0;
    memcpy(bytes + 1, list, count * sizeof *list);
    return 1 + count * sizeof *list;
}

static void seed_examples(void)
{
    ob_buffer seed = {0};
    for (size_t i = FUZZ_OPENING_EXAMPLES; i < example_count; i++)
        FUZZ_APPEND(&seed, step, i);
    fuzz_seed_buffer(parse_session, &seed);
    CHECK(record->failures == 0);
}

/* Neighbours go to different sessions, so that few find their object destroyed. */
static void seed_decoders(size_t first, size_t stride)
{
    ob_buffer seed = {0};
    for (size_t i = first; i < decoder_count; i += stride)
        if (!record->was_decoded[decoders[i]])
            FUZZ_APPEND(&seed, step, example_count + i);
    if (seed.size > 0)
        fuzz_seed_buffer(parse_session, &seed);
}

void fuzz_make_seeds(void)
{
    enum { SESSIONS = 24 };
    prepare();
    is_seeding = true;
    seed_examples();
    for (size_t i = 0; i < SESSIONS; i++)
        seed_decoders(i, SESSIONS);
    size_t reached = 0, succeeded = 0;
    for (size_t i = 0; i < decoder_count; i++) {
        seed_decoders(i, decoder_count);
        reached += record->was_decoded[decoders[i]];
        succeeded += record->has_succeeded[decoders[i]];
        if (!record->was_decoded[decoders[i]])
            printf("not reached: %s\n", ob_ops[decoders[i]].name);
    }
    printf("reached %zu of %zu decoders; %zu returned success\n", reached, decoder_count, succeeded);
}
