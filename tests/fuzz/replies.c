/* The CUDA shim, with a server's notices from a tape. Each input is one session: a byte chooses a short program, which
 * gets the next message whenever it waits. The seeds are recorded from a real server on the test driver. */
#include <limits.h>
#include <sched.h>
#include <signal.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/prctl.h>
#include <sys/wait.h>
#include <unistd.h>

#include "base/clock.h"
#include "base/doorbell.h"
#include "base/fd.h"
#include "client/model/host_call.h"
#include "isolate.h"
#include "job/environment.h"
#include "job/job.h"
#include "protocol/messages.h"
#include "scenes.h"
#include "stub_link.h"

#define KEY "1111111111111111111111111111111111111111111111111111111111111111"

static int recording = -1;
static bool has_host_calls;
static _Thread_local bool is_program, wants_message;

static bool take_turn(void)
{
    bool is_due = wants_message;
    wants_message = false;
    return is_due;
}

/* The one kind of message that the server sends with a tag is a download. */
static void speak(ob_link *link)
{
    if (!take_turn())
        return;
    ob_notice first;
    fuzz_input message = fuzz_tape_next(&fuzz_tape);
    fuzz_take(&(fuzz_input){message.bytes, message.size}, &first, sizeof first);
    if (message.size > 0)
        fuzz_link_deliver(link, message, first.type == OB_NOTICE_DONE && first.size > 0 ? first.subject : 0);
    else
        ob_link_shutdown(link);
}

/* Only the program reads, one message at a time, so that it meets a tape as it met the server. */
WRAP(ob_await_patiently);
void wrapped_ob_await_patiently(ob_condition ready, ob_sleeper sleep, void *argument)
{
    wants_message = is_program;
    while (!ready(argument)) {
        if (!is_program) {
            sleep(argument, -1);
            return;
        }
        while (has_host_calls && fuzz_has_busy_thread())
            sched_yield();
        if (recording >= 0)
            usleep(100);
        wants_message = true;
    }
    wants_message = false;
}

WRAP(ob_link_wait);
void wrapped_ob_link_wait(ob_link *link, int timeout_ms)
{
    (void)link, (void)timeout_ms;
    for (;;)
        pause();
}

WRAP(ob_link_may_leave);
bool wrapped_ob_link_may_leave(ob_link *link)
{
    (void)link;
    return false;
}

WRAP(ob_host_call_receive);
ob_status wrapped_ob_host_call_receive(ob_session *session, const ob_notice *notice)
{
    has_host_calls = true;
    return real_ob_host_call_receive(session, notice);
}

WRAP(ob_job_join);
ob_status wrapped_ob_job_join(ob_service service, ob_job_connection *connection, ob_error *error)
{
    static ob_job_counters counters;
    if (recording < 0) {
        *connection = (ob_job_connection){fuzz_link_new((fuzz_peer){speak}), &counters, "stub", -1};
        return OB_OK;
    }
    for (int64_t deadline = ob_now() + 60 * OB_SECOND; real_ob_job_join(service, connection, error) != OB_OK;
         usleep(10000))
        CHECK(ob_now() < deadline); /* the server may still be starting */
    fuzz_link_record(connection->link, recording, take_turn);
    return OB_OK;
}

static bool run_program(fuzz_input input)
{
    uint8_t scene = fuzz_take_byte(&input);
    fuzz_tape = input;
    is_program = true;
    stdout = stderr = fopen("/dev/null", "w"); /* for what kernels print */
    if (recording < 0) {
        CHECK(setenv(OB_ENV_SERVER, "unix:///stub", 0) == 0 && setenv(OB_ENV_KEY, KEY, 0) == 0);
        fuzz_confine();
    }
    return fuzz_play_scene(scene % fuzz_scene_count);
}

static bool parse_session(fuzz_input input)
{
    return fuzz_isolate(run_program, input);
}

fuzz_parser *const fuzz_parsers[] = {parse_session, NULL};

static void add_made_up_notice(ob_buffer *tape, unsigned *seed)
{
    uint64_t words[8];
    for (size_t i = 0; i < OB_COUNT(words); i++)
        words[i] = fuzz_change_number(0, rand_r(seed) % 4, rand_r(seed));
    ob_notice notice = {1 + rand_r(seed) % OB_NOTICE_PROFILE, words[0], words[1], words[2], rand_r(seed) % 5 * 8};
    fuzz_tape_add(tape, (fuzz_input){memcpy(words, &notice, sizeof notice), sizeof notice + notice.size});
}

/* Mostly near the start of the body: a changed head usually just ends the session. */
static void change_word(fuzz_input message, unsigned *seed)
{
    if (message.size > sizeof(ob_notice) && rand_r(seed) % 4 != 0)
        fuzz_take_part(&message, sizeof(ob_notice));
    uint64_t word;
    size_t count = ob_min(message.size / sizeof word, (size_t)8 << rand_r(seed) % 8);
    if (count == 0)
        return;
    uint8_t *at = message.bytes + rand_r(seed) % count * sizeof word;
    memcpy(&word, at, sizeof word);
    word = fuzz_change_number(word, rand_r(seed), rand_r(seed));
    memcpy(at, &word, sizeof word);
}

/* Most bytes of a tape are texts and attributes, which libFuzzer's own changes would mostly hit. This one picks a
 * message, seldom among the first, which all programs share. */
size_t LLVMFuzzerCustomMutator(uint8_t *bytes, size_t size, size_t capacity, unsigned seed)
{
    enum { HEAD = 2, MOST_MESSAGES = 256 };
    enum { KEEP = -1, DROP, REPEAT, MAKE_UP, FIRST_CHANGE = MAKE_UP + 2, CHOICES = 24 };
    fuzz_input messages[MOST_MESSAGES], tape = {bytes, size};
    ob_buffer changed = {0};
    size_t count = 0;
    fuzz_append(&changed, bytes, fuzz_take_part(&tape, HEAD).size);
    while (tape.size > 0 && count < MOST_MESSAGES)
        messages[count++] = fuzz_tape_next(&tape);
    size_t chosen = count > 0 ? ob_max(rand_r(&seed) % count, rand_r(&seed) % count) : 0;
    for (size_t i = 0; i < count; i++) {
        int choice = i == chosen ? rand_r(&seed) % CHOICES : KEEP;
        if (choice >= FIRST_CHANGE)
            change_word(messages[i], &seed);
        else if (choice >= MAKE_UP)
            add_made_up_notice(&changed, &seed);
        else if (choice == REPEAT)
            fuzz_tape_add(&changed, messages[i]);
        if (choice != DROP)
            fuzz_tape_add(&changed, messages[i]);
    }
    if (changed.size > 0)
        memcpy(bytes, changed.bytes, size = ob_min(changed.size, capacity));
    ob_buffer_free(&changed);
    return size;
}

static pid_t start_server(void)
{
    char address[PATH_MAX], driver[PATH_MAX];
    snprintf(address, sizeof address, "unix://%s", fuzz_scratch("socket"));
    snprintf(driver, sizeof driver, "%s", fuzz_built("test-driver/libcuda.so.1"));
    CHECK(setenv(OB_ENV_KEY, KEY, 1) == 0 && setenv("HOME", fuzz_scratch(""), 1) == 0);
    pid_t server = fork();
    CHECK(server >= 0);
    if (server == 0) {
        prctl(PR_SET_PDEATHSIG, SIGKILL);
        execl(fuzz_built("bin/outboard"), "outboard", "serve", "--listen", address, "--driver", driver, NULL);
        _exit(EXIT_FAILURE);
    }
    CHECK(setenv(OB_ENV_SERVER, address, 1) == 0);
    return server;
}

/* The shim has timers, so on a machine that stalls, a tape can hold more than its program asks for again. */
static ob_buffer record_scene(uint8_t scene)
{
    for (int attempts_left = 5;; attempts_left--) {
        recording = fuzz_memory_file(NULL, 0);
        bool has_run = ob_fd_write(recording, &scene, 1) && parse_session((fuzz_input){&scene, 1});
        ob_buffer tape = fuzz_read_back(recording);
        recording = -1;
        CHECK(has_run);
        if (attempts_left == 0 || parse_session((fuzz_input){tape.bytes, tape.size}))
            return tape;
        printf("recording scene %u again\n", scene);
        ob_buffer_free(&tape);
    }
}

void fuzz_make_seeds(void)
{
    pid_t server = start_server();
    for (uint8_t scene = 0; scene < fuzz_scene_count; scene++) {
        ob_buffer tape = record_scene(scene);
        fuzz_seed_buffer(parse_session, &tape);
    }
    CHECK(kill(server, SIGINT) == 0 && waitpid(server, NULL, 0) == server);
}
