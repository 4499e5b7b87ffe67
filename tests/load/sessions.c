/* Many sessions, each in a child of a process that never uses CUDA itself. */
#include <signal.h>
#include <sys/wait.h>

#include "load.h"

enum { WORDS = 1024, KILLED_ONE_IN = 10 };
enum { BURST = 32 }; /* a busy machine must start these within the 5 seconds that a client waits */

static CUdeviceptr begin_session(uint32_t seed)
{
    set_up();
    CUdeviceptr words = device_words(WORDS);
    OK(launch_fill(NULL, words, WORDS, seed));
    return words;
}

static void check_session(CUdeviceptr words, uint32_t seed)
{
    uint32_t host[WORDS];
    OK(launch_add(NULL, words, words, WORDS, 1));
    OK(cuMemcpyDtoH(host, words, sizeof host));
    PATTERN(host, WORDS, seed, 1);
}

static void expect_ending(int wanted_status)
{
    int status = -1;
    wait(&status);
    EQUAL(status, wanted_status);
}

static void await_end_of(int pipe_end)
{
    EQUAL(read(pipe_end, &(char){0}, 1), 0);
}

/* Returns once they have begun. Each holds words of its own on the device until `holding` closes. */
static void begin_sessions(uint32_t first_seed, size_t count, const int holding[2])
{
    int beginning[2];
    if (pipe(beginning) != 0)
        abort();
    for (uint32_t seed = first_seed; seed < first_seed + count; seed++) {
        if (fork() != 0)
            continue;
        close(holding[1]);
        CUdeviceptr words = begin_session(seed);
        close(beginning[1]);
        await_end_of(holding[0]);
        check_session(words, seed);
        exit(any_failure());
    }
    close(beginning[1]);
    await_end_of(beginning[0]);
    close(beginning[0]);
}

SUBJECT_BEFORE_INIT(sessions_at_once)
{
    size_t count = next_count();
    int holding[2];
    if (pipe(holding) != 0)
        abort();
    for (uint32_t begun = 0; begun < count; begun += BURST)
        begin_sessions(begun, ob_min(count - begun, BURST), holding);
    next_count();
    close(holding[1]);
    while (count-- > 0)
        expect_ending(0);
}

/* None frees anything, and some are killed. */
SUBJECT_BEFORE_INIT(sessions_in_turn)
{
    for (size_t count; (count = next_count()) > 0;) {
        for (uint32_t seed = 0; seed < count && !any_failure(); seed++) {
            bool is_killed = seed % KILLED_ONE_IN == 1;
            if (fork() == 0) {
                check_session(begin_session(seed), seed);
                if (is_killed && !any_failure())
                    raise(SIGKILL);
                exit(any_failure());
            }
            expect_ending(is_killed ? SIGKILL : 0);
        }
    }
}
