/* A client that sends its worker what the real one never would, and prints how the worker ends the session.
 * usage: bad_commands MISTAKE | bad_commands noise SEED */
#include <stdio.h>
#include <stdlib.h>

#include "generated/calls.h"
#include "job/job.h"
#include "protocol/window.h"
#include "protocol/wire.h"

static ob_link *worker;
static uint8_t too_much[OB_MAX_MESSAGE_BODY + 1];

static void send_message(uint32_t type, const void *body, size_t size)
{
    ob_message_head head = {type, 0};
    ob_link_send(worker, (struct iovec[]){{&head, sizeof head}, {(void *)body, size}}, 2);
}

static void send_command(unsigned op, uint32_t claimed_size, const uint64_t *words, size_t count)
{
    uint64_t command[64] = {0};
    memcpy(command, &(ob_command_head){(uint16_t)op, true, claimed_size}, sizeof(ob_command_head));
    memcpy(command + 1, words, count * OB_WORD);
    send_message(OB_MESSAGE_COMMANDS, command, (1 + count) * OB_WORD);
}

#define SEND(op, ...)                                                                                                  \
    send_command(op, sizeof((uint64_t[]){__VA_ARGS__}), (uint64_t[]){__VA_ARGS__},                                     \
                 OB_COUNT(((uint64_t[]){__VA_ARGS__})))

/* The next reply's code, or -1 once the worker has given up, with its reason in `reason`. Exits if it just goes. */
static int await_answer(char reason[512])
{
    for (;;) {
        size_t size;
        ob_status status;
        while ((status = ob_link_poll(worker, &size)) == OB_AGAIN)
            ob_link_wait(worker, -1);
        uint8_t *message = status == OB_OK ? malloc(size) : NULL;
        if (message == NULL || ob_link_read(worker, message, size) != OB_OK) {
            puts("the worker died");
            exit(EXIT_FAILURE);
        }
        ob_notice notice = {0};
        for (size_t at = 0; at < size && notice.type != OB_NOTICE_REPLY && notice.type != OB_NOTICE_FATAL;
             at += notice.size) {
            memcpy(&notice, message + at, sizeof notice);
            at += sizeof notice;
            snprintf(reason, 512, "%.*s", (int)notice.size, message + at);
        }
        free(message);
        if (notice.type == OB_NOTICE_REPLY || notice.type == OB_NOTICE_FATAL)
            return notice.type == OB_NOTICE_REPLY ? (int)notice.code : -1;
    }
}

static void open_session(uint64_t digest)
{
    ob_job_connection connection;
    ob_error error;
    if (worker != NULL)
        ob_link_close(worker);
    if (ob_job_join(OB_SERVICE_CUDA, &connection, &error) != OB_OK) {
        puts(error.message);
        exit(EXIT_FAILURE);
    }
    worker = connection.link;
    send_message(OB_MESSAGE_OPEN, &(ob_open){digest, {OB_FIRST_WINDOW, OB_WINDOW_SIZE}}, sizeof(ob_open));
}

#define CONTEXT (OB_FIRST_WINDOW + OB_HANDLE_PICKED_BY_CLIENT)

static void start_with_a_context(void)
{
    char reason[512];
    open_session(ob_essential_signature());
    SEND(OB_OP_obInit, 0, OB_WIRE_NULL, 0, true, true, true, true, true, 0);
    int started = await_answer(reason);
    SEND(OB_OP_obPrimaryRetain, 0, CONTEXT, true);
    if (started != CUDA_SUCCESS || await_answer(reason) != CUDA_SUCCESS) {
        puts("the driver did not start");
        exit(EXIT_FAILURE);
    }
    SEND(OB_COMMAND_SELECT, 0, CONTEXT);
}

static void post_events_without_end(void)
{
    enum { BATCH = 1024, WORDS = 3 };
    const ob_command_head head = {OB_OP_obEventCreate, false, (WORDS - 1) * OB_WORD};
    uint64_t commands[BATCH][WORDS] = {0}, handle = CONTEXT;
    char reason[512];
    for (size_t made = 0; made < (size_t)3 * OB_MAX_HANDLES; made += BATCH) {
        for (size_t i = 0; i < BATCH; i++) {
            memcpy(commands[i], &head, sizeof head);
            commands[i][1] = handle += OB_HANDLE_STEP;
        }
        send_message(OB_MESSAGE_COMMANDS, commands, sizeof commands);
        SEND(OB_OP_cuMemFree_v2, 0);
        if (await_answer(reason) < 0) {
            puts(reason);
            exit(EXIT_SUCCESS);
        }
    }
    exit(EXIT_FAILURE);
}

/* The driver refuses too, but by then the worker must not have let go of the context. */
static void destroy_primary(void)
{
    SEND(OB_OP_obContextDestroy, CONTEXT);
    await_answer((char[512]){0});
    send_command(OB_OP_cuCtxSynchronize, 0, (uint64_t[]){0}, 0);
}

/* Around it go the other arguments: `before` words that say an output is wanted, and `after` zeroes. */
static void send_struct(unsigned op, size_t before, const void *bytes, size_t size, size_t after)
{
    uint64_t words[63] = {0};
    uint8_t *at = (uint8_t *)words;
    for (size_t i = 0; i < before; i++)
        ob_put_word(&at, true);
    ob_put_block(&at, bytes, size);
    size_t count = (size_t)(at - (uint8_t *)words) / OB_WORD + after;
    send_command(op, count * OB_WORD, words, count);
}

static void make_mistake(const char *name)
{
    uint64_t stack_address = UINT64_C(0x7ffffffde000);
    void *pointer = ob_pointer_to(stack_address);
    CUDA_RESOURCE_DESC resource = {CU_RESOURCE_TYPE_ARRAY, .res.array.hArray = pointer};
    CUmemPoolProps pool = {CU_MEM_ALLOCATION_TYPE_PINNED, .location.type = CU_MEM_LOCATION_TYPE_DEVICE,
                           .win32SecurityAttributes = pointer};
    ob_graph_node node = {.params = {CU_GRAPH_NODE_TYPE_BATCH_MEM_OP, .memOp = {.count = 1, .paramArray = pointer}}};
    if (strcmp(name, "other-build") == 0) {
        open_session(ob_essential_signature() + 1);
        return;
    }
    start_with_a_context();
    if (strcmp(name, "unknown-message") == 0)
        send_message(99, "", 0);
    else if (strcmp(name, "huge-message") == 0)
        send_message(OB_MESSAGE_COMMANDS, too_much, sizeof too_much);
    else if (strcmp(name, "endless-handles") == 0)
        post_events_without_end();
    else if (strcmp(name, "unknown-command") == 0)
        SEND(OB_OP_COUNT, 0);
    else if (strcmp(name, "local-command") == 0)
        SEND(OB_OP_cuGetProcAddress, 0);
    else if (strcmp(name, "command-past-batch") == 0)
        send_command(OB_OP_cuMemFree_v2, 4096, (uint64_t[]){0}, 1);
    else if (strcmp(name, "no-such-thread") == 0)
        SEND(OB_COMMAND_SELECT, OB_MAX_THREADS, 0);
    else if (strcmp(name, "too-few-arguments") == 0)
        SEND(OB_OP_cuMemAlloc_v2, true);
    else if (strcmp(name, "count-past-block") == 0)
        SEND(OB_OP_obUpload, 0, 8, 0, 4096, 0, 0);
    else if (strcmp(name, "missing-bulk") == 0)
        SEND(OB_OP_obUploadBulk, 0, 4096, 0, 0);
    else if (strcmp(name, "unasked-host-call") == 0)
        send_message(OB_MESSAGE_HOST_DONE, "", 0);
    else if (strcmp(name, "made-up-handle") == 0)
        SEND(OB_OP_cuStreamSynchronize, stack_address);
    else if (strcmp(name, "handle-of-another-kind") == 0)
        SEND(OB_OP_cuEventQuery, CONTEXT);
    else if (strcmp(name, "made-up-handle-in-a-struct") == 0)
        send_struct(OB_OP_cuSurfObjectCreate, 1, &resource, sizeof resource, 0);
    else if (strcmp(name, "pointer-in-a-struct") == 0)
        send_struct(OB_OP_cuMemPoolCreate, 1, &pool, sizeof pool, 0);
    else if (strcmp(name, "pointer-without-its-bytes") == 0)
        send_struct(OB_OP_obGraphCaptureCopy, 1, &node, sizeof node, 0);
    else if (strcmp(name, "pointer-with-too-few-bytes") == 0)
        send_struct(OB_OP_obGraphCaptureCopy, 1, &node, sizeof node, 1);
    else if (strcmp(name, "primary-released-by-another-name") == 0)
        SEND(OB_OP_obPrimaryRelease, 0, CONTEXT + OB_HANDLE_STEP, false);
    else if (strcmp(name, "primary-retained-by-another-name") == 0)
        SEND(OB_OP_obPrimaryRetain, 0, CONTEXT + OB_HANDLE_STEP, true);
    else if (strcmp(name, "primary-destroyed") == 0)
        destroy_primary();
    else if (strcmp(name, "huge-output") == 0)
        SEND(OB_OP_obDownloadNow, true, 0, UINT64_C(1) << 40, 0);
    else if (strcmp(name, "workers-own-memory") == 0)
        SEND(OB_OP_cuMemcpyAsync, stack_address, stack_address + 8, 8, 0);
    else if (strcmp(name, "unallocated-graph-memory") == 0)
        SEND(OB_OP_cuMemcpyAsync, OB_DRIVER_ZONE_END - 8, OB_DRIVER_ZONE_END - 16, 8, 0);
}

/* Commands of plausible words. Each one that is malformed costs a session, so few get far. */
static void make_noise(unsigned seed)
{
    const uint64_t choices[] = {0, 0, 1, 1, 8, OB_WIRE_NULL, OB_WIRE_NULL, CONTEXT, UINT32_MAX, UINT64_C(1) << 47};
    char reason[512];
    int answered = 0;
    for (int session = 0; session < 40; session++) {
        start_with_a_context();
        for (;; answered++) {
            uint64_t words[8];
            size_t count = 1 + (size_t)rand_r(&seed) % 4;
            for (size_t i = 0; i < count; i++)
                words[i] = choices[(size_t)rand_r(&seed) % OB_COUNT(choices)];
            send_command((unsigned)rand_r(&seed) % OB_OP_COUNT, count * OB_WORD, words, count);
            if (await_answer(reason) < 0)
                break;
        }
    }
    printf("survived, with %d answers\n", answered);
}

int main(int argc, char **argv)
{
    if (argc == 3) {
        make_noise((unsigned)strtoul(argv[2], NULL, 10));
    } else if (argc == 2) {
        char reason[512];
        make_mistake(argv[1]);
        int code = await_answer(reason);
        puts(code < 0 ? reason : ob_result_name(code));
    }
    return worker != NULL ? EXIT_SUCCESS : EXIT_FAILURE;
}
