/* What only a remote session can do: outrun its worker, lose its server, meet a call that it does not support. */
#include <poll.h>
#include <pthread.h>
#include <unistd.h>

#include "contract.h"

static void *open_gate_later(void *unused)
{
    sleep(1);
    open_gate();
    return unused;
}

/* More than the ring, the window and the worker's staging memory hold, behind a stream that is not moving yet. */
CONTRACT(a_program_may_run_far_ahead_of_its_stream)
{
    enum { WORDS = 1 << 20, ROUNDS = 100 };
    CUstream stream = new_stream(CU_STREAM_NON_BLOCKING);
    CUdeviceptr words = device_words(WORDS), state = device_words(1);
    uint32_t *source = calloc(WORDS, sizeof *source), folded = 0;
    MUST(launch_fold(stream, state, 0));
    close_gate(stream);
    pthread_t opener;
    pthread_create(&opener, NULL, open_gate_later, NULL);
    for (uint32_t round = 1; round <= ROUNDS; round++) {
        source[WORDS - 1] = round;
        OK(cuMemcpyHtoDAsync(words, source, WORDS * sizeof *source, stream));
        for (uint32_t i = 0; i < 1000; i++) {
            OK(launch_fold(stream, state, round + i));
            folded = folded * 31 + round + i;
        }
    }
    EQUAL(read_word(state, stream), folded);
    EQUAL(read_word(words + (WORDS - 1) * sizeof *source, stream), ROUNDS);
    pthread_join(opener, NULL);
    free(source);
}

CONTRACT(an_image_may_be_larger_than_any_message)
{
    const char *ptx = "\n.version 8.0\n.target sm_75\n.address_size 64\n.visible .entry fold()\n{\nret;\n}\n";
    size_t padding = 70 << 20;
    char *image = malloc(padding + strlen(ptx) + 1);
    memset(image, '/', padding); /* in short comments: NVIDIA's assembler takes minutes over one long token */
    for (size_t at = 0; at < padding; at += 256)
        image[at] = '\n';
    memcpy(image + padding, ptx, strlen(ptx) + 1);
    CUmodule large;
    CUfunction function;
    MUST(cuModuleLoadData(&large, image));
    OK(cuModuleGetFunction(&function, large, "fold"));
    free(image);
}

static void say_ready(void)
{
    puts("ready");
    fflush(stdout);
}

static void expect_everything_to_fail(void)
{
    CUdeviceptr address;
    const char *text;
    RETURNS(cuMemAlloc(&address, 4), CUDA_ERROR_DEVICE_UNAVAILABLE);
    RETURNS(cuCtxSynchronize(), CUDA_ERROR_DEVICE_UNAVAILABLE);
    OK(cuGetErrorString(CUDA_ERROR_DEVICE_UNAVAILABLE, &text));
}

SUBJECT(lose_the_server_while_waiting)
{
    MUST(launch_stall(NULL, 60000));
    say_ready();
    RETURNS(cuCtxSynchronize(), CUDA_ERROR_DEVICE_UNAVAILABLE);
    expect_everything_to_fail();
}

SUBJECT(lose_the_server_while_polling)
{
    CUevent event = new_event(CU_EVENT_DISABLE_TIMING);
    MUST(launch_stall(NULL, 60000));
    MUST(cuEventRecord(event, NULL));
    say_ready();
    CUresult result;
    while ((result = cuEventQuery(event)) == CUDA_ERROR_NOT_READY)
        usleep(1000);
    RETURNS(result, CUDA_ERROR_DEVICE_UNAVAILABLE);
    expect_everything_to_fail();
}

SUBJECT(lose_the_server_while_posting)
{
    CUdeviceptr state = device_words(1);
    MUST(launch_fold(NULL, state, 1));
    MUST(launch_stall(NULL, 60000));
    say_ready();
    CUresult result;
    while ((result = launch_fold(NULL, state, 1)) == CUDA_SUCCESS) {
    }
    RETURNS(result, CUDA_ERROR_DEVICE_UNAVAILABLE);
    expect_everything_to_fail();
}

/* Prints a line for each round. A launch that was lost, repeated or reordered changes `state`. */
SUBJECT(work_until_the_input_ends)
{
    enum { WORDS = 3 << 18 };
    CUdeviceptr words = device_words(WORDS), state = device_words(1);
    uint32_t *sent = malloc(WORDS * sizeof *sent), *back = malloc(WORDS * sizeof *back), folded = 0;
    for (uint32_t round = 1; poll(&(struct pollfd){.events = POLLIN}, 1, 0) == 0 && !any_failure(); round++) {
        for (uint32_t i = 0; i < WORDS; i++)
            sent[i] = i * 2654435761U + round;
        OK(cuMemcpyHtoD(words, sent, WORDS * sizeof *sent));
        for (uint32_t i = 0; i < 100; i++) {
            OK(launch_fold(NULL, state, round + i));
            folded = folded * 31 + round + i;
        }
        OK(cuMemcpyDtoH(back, words, WORDS * sizeof *back));
        SAME_BYTES(back, sent, WORDS * sizeof *back);
        EQUAL(read_word(state, NULL), folded);
        printf("round %u\n", round);
        fflush(stdout);
    }
    free(sent);
    free(back);
}

SUBJECT(call_something_unsupported_twice)
{
    RETURNS(cuDestroyExternalMemory(NULL), CUDA_ERROR_NOT_SUPPORTED);
    RETURNS(cuDestroyExternalMemory(NULL), CUDA_ERROR_NOT_SUPPORTED);
    OK(cuCtxSynchronize());
}

SUBJECT(claim_no_more_than_the_header)
{
    int version = 0;
    void *function;
    OK(cuDriverGetVersion(&version));
    EQUAL(version, CUDA_VERSION);
    OK(cuGetProcAddress("cuMemAlloc", &function, CUDA_VERSION, 0, NULL));
    RETURNS(cuGetProcAddress("cuMemAlloc", &function, CUDA_VERSION + 10, 0, NULL), CUDA_ERROR_INVALID_VALUE);
}
