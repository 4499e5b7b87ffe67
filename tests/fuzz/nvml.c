/* NVML's requests in the worker, on the test NVML, and their replies in the client. */
#include <sanitizer/lsan_interface.h>
#include <setjmp.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "accounting.h"
#include "client/nvml/call.h"
#include "client/nvml/session.h"
#include "job/job.h"
#include "nvml_functions.h"
#include "server/nvml/handles.h"
#include "server/nvml/library.h"
#include "server/nvml/worker.h"
#include "stub_link.h"

/* In a request, this and a byte of type stand for the newest handle of that type, whose token no input can know. */
#define HANDLE "handle:"

static uint64_t tokens[UINT8_MAX + 1];
static bool was_invoked[OB_NVML_FUNCTION_COUNT];
static ob_buffer last_sent;
static jmp_buf *worker_exit;

WRAP(ob_nvml_handle_token);
uint64_t wrapped_ob_nvml_handle_token(void *handle, ob_nvml_handle_type type)
{
    return tokens[type] = real_ob_nvml_handle_token(handle, type);
}

static nvmlReturn_t succeed(void)
{
    return NVML_SUCCESS;
}

/* The test NVML lacks most functions, and a request for a missing one is not decoded. */
WRAP(ob_nvml_library_find);
void *wrapped_ob_nvml_library_find(const char *name)
{
    void *found = real_ob_nvml_library_find(name);
    return found != NULL ? found : (void *)succeed;
}

WRAP(ob_nvml_invoke);
nvmlReturn_t wrapped_ob_nvml_invoke(size_t index, void *entry, void *const *slots)
{
    was_invoked[index] = true;
    __lsan_disable(); /* an input need not free the objects that it makes */
    nvmlReturn_t result = real_ob_nvml_invoke(index, entry, slots);
    __lsan_enable();
    return result;
}

/* Where the worker would exit. */
WRAP(ob_nvml_receive);
ob_status wrapped_ob_nvml_receive(ob_link *link, ob_nvml_message *message)
{
    ob_status status = real_ob_nvml_receive(link, message);
    if (status != OB_OK && worker_exit != NULL)
        longjmp(*worker_exit, 1);
    return status;
}

static void keep_sent(fuzz_input message)
{
    last_sent.size = 0;
    fuzz_append(&last_sent, message.bytes, message.size);
}

static void play_request(ob_link *link)
{
    fuzz_input next = fuzz_tape_next(&(fuzz_input){fuzz_tape.bytes, fuzz_tape.size});
    for (size_t i = 0; i + sizeof *tokens <= next.size; i++)
        if (next.bytes[i] == *HANDLE && memcmp(next.bytes + i, HANDLE, strlen(HANDLE)) == 0)
            memcpy(next.bytes + i, &tokens[next.bytes[i + strlen(HANDLE)]], sizeof *tokens);
    fuzz_link_play(link);
}

static void serve(fuzz_input tape)
{
    jmp_buf on_exit;
    ob_link *link = fuzz_link_new((fuzz_peer){play_request, keep_sent});
    fuzz_tape = tape;
    worker_exit = &on_exit;
    if (setjmp(on_exit) == 0)
        ob_worker_serve_nvml(link, fuzz_built("test-driver/libcuda.so.1"));
    worker_exit = NULL;
    ob_link_close(link);
}

static void store_at(ob_nvml_bytes *slots, ob_nvml_place place, const void *value, size_t size)
{
    uint8_t *at = ob_nvml_locate(slots, place, size);
    if (at != NULL)
        memcpy(at, value, size);
}

/* A program's arguments, each just as large as it must be: two elements in every array, and handles that exist. */
static void make_arguments(const ob_nvml_function *function, ob_nvml_bytes slots[OB_NVML_PARTS])
{
    enum { ROOM = 1 << 16 };
    for (uint8_t i = 0; i < function->slot_count; i++) {
        slots[i] = (ob_nvml_bytes){calloc(1, ROOM), ROOM};
        if (function->slots[i].shape == OB_NVML_VERSIONED)
            store_at(slots, (ob_nvml_place){true, i}, &(uint32_t){1 << 24 | function->slots[i].size}, sizeof(uint32_t));
    }
    for (size_t i = 0; i < function->slot_count; i++)
        store_at(slots, function->slots[i].count, &(uint32_t){2}, sizeof(uint32_t));
    for (size_t i = 0; i < function->slot_count; i++) {
        CHECK(ob_nvml_measure(function, i, slots, &slots[i].size) == OB_OK);
        slots[i].data = realloc(slots[i].data, slots[i].size);
    }
    for (const ob_nvml_field *each = function->fields; each < function->fields + function->field_count; each++) {
        char handle[] = HANDLE;
        handle[strlen(HANDLE)] = (char)each->detail;
        if (each->role == OB_NVML_HANDLE_IN || each->role == OB_NVML_HANDLE_FREED)
            store_at(slots, each->place, handle, sizeof handle);
    }
}

static void free_arguments(ob_nvml_bytes slots[OB_NVML_PARTS])
{
    for (size_t i = 0; i < OB_NVML_PARTS; i++)
        free(slots[i].data);
}

static void add_message(ob_buffer *tape, ob_nvml_message *message)
{
    ob_link *link = fuzz_link_new((fuzz_peer){.hear = keep_sent});
    ob_nvml_send(link, message);
    ob_link_close(link);
    fuzz_tape_add(tape, (fuzz_input){last_sent.bytes, last_sent.size});
}

static void add_request(ob_buffer *tape, size_t index)
{
    const ob_nvml_function *function = &ob_nvml_functions[index];
    ob_nvml_message request = {0};
    snprintf(request.name, sizeof request.name, "%s", function->name);
    make_arguments(function, request.parts);
    for (size_t i = 0; i < function->slot_count; i++)
        request.parts[i].size *= ob_nvml_travels_up(&function->slots[i]);
    add_message(tape, &request);
    free_arguments(request.parts);
}

static bool parse_requests(fuzz_input input)
{
    static const size_t makers[] = {OB_nvmlInit_v2, OB_nvmlDeviceGetHandleByIndex_v2, OB_nvmlEventSetCreate,
                                    OB_nvmlGpmSampleAlloc, OB_nvmlDeviceGetGpuInstances};
    static ob_buffer start;
    if (start.size == 0) {
        fuzz_join_accounting();
        for (size_t i = 0; i < OB_COUNT(makers); i++)
            add_request(&start, makers[i]);
    }
    ob_buffer tape = {0};
    fuzz_append(&tape, start.bytes, start.size);
    fuzz_append(&tape, input.bytes, input.size);
    serve((fuzz_input){tape.bytes, tape.size});
    ob_buffer_free(&tape);

    for (; ob_nvml_library_is_initialized(); ob_nvml_library_count(-1))
        ((__typeof__(nvmlShutdown) *)ob_nvml_library_find("nvmlShutdown"))();
    ob_nvml_handle_forget_all();
    memset(tokens, 0, sizeof tokens);
    return fuzz_tape.size == 0;
}

/* To every request, since a call may take others along. */
static fuzz_input usual_reply;

static void play_reply(ob_link *link)
{
    fuzz_link_deliver(link, usual_reply, 0);
}

WRAP(ob_job_join);
ob_status wrapped_ob_job_join(ob_service service, ob_job_connection *connection, ob_error *error)
{
    (void)service, (void)error;
    static ob_job_counters counters;
    *connection = (ob_job_connection){fuzz_link_new((fuzz_peer){play_reply}), &counters, "stub", -1};
    return OB_OK;
}

/* A call with process ids also asks for the server's sessions, which must not use up the call's own reply. */
WRAP(ob_nvml_exchange);
nvmlReturn_t wrapped_ob_nvml_exchange(size_t index, ob_nvml_message *request, ob_nvml_message *reply)
{
    static ob_nvml_session_pids session = {.worker = 1, .client = 2};
    if (strcmp(request->name, OB_NVML_LIST_SESSIONS) != 0)
        return real_ob_nvml_exchange(index, request, reply);
    *reply = (ob_nvml_message){.parts = {{(uint8_t *)&session, sizeof session}}};
    return NVML_SUCCESS;
}

/* 16 bits choose the function, and its reply follows. */
static bool parse_reply(fuzz_input input)
{
    uint16_t index;
    fuzz_take(&input, &index, sizeof index);
    const ob_nvml_function *function = &ob_nvml_functions[index %= OB_NVML_FUNCTION_COUNT];
    ob_buffer tape = {0};
    add_message(&tape, &(ob_nvml_message){.result = NVML_SUCCESS});
    usual_reply = fuzz_tape_next(&(fuzz_input){tape.bytes, tape.size});

    ob_nvml_bytes slots[OB_NVML_PARTS] = {0};
    void *parameters[OB_NVML_MAX_SLOTS];
    make_arguments(function, slots);
    for (size_t i = 0; i < function->slot_count; i++) {
        parameters[i] = slots[i].data;
        store_at(slots, function->slots[i].pointer, &slots[i].data, sizeof(void *));
    }
    for (const ob_nvml_field *each = function->fields; each < function->fields + function->field_count; each++) {
        if (each->role == OB_NVML_HANDLE_IN)
            store_at(slots, each->place, &(uint64_t){OB_NVML_FIRST_GPU_TOKEN}, sizeof(uint64_t));
    }
    CHECK(ob_nvml_initialize(OB_nvmlInit_v2, 0) == NVML_SUCCESS);
    usual_reply = fuzz_take_part(&input, UINT16_MAX);
    ob_nvml_call(index, parameters);
    if (function->is_unchanging) /* the second answer can come from the client's cache */
        ob_nvml_call(index, parameters);
    bool is_good = ob_nvml_is_connected();
    if (is_good)
        ob_nvml_reject_reply(); /* so that the next input starts afresh */
    ob_nvml_shut_down();
    free_arguments(slots);
    ob_buffer_free(&tape);
    return is_good;
}

fuzz_parser *const fuzz_parsers[] = {parse_requests, parse_reply, NULL};

void fuzz_make_seeds(void)
{
    size_t decoders = 0, reached = 0;
    for (size_t index = 0; index < OB_NVML_FUNCTION_COUNT; index++) {
        ob_buffer seed = {0};
        add_request(&seed, index);
        fuzz_seed_buffer(parse_requests, &seed);
        FUZZ_APPEND(&seed, uint16_t, index);
        fuzz_append(&seed, last_sent.bytes, last_sent.size);
        fuzz_seed_buffer(parse_reply, &seed);
        if (ob_nvml_functions[index].refused || index == OB_nvmlErrorString)
            continue;
        decoders++;
        reached += was_invoked[index];
        if (!was_invoked[index])
            printf("not reached: %s\n", ob_nvml_functions[index].name);
    }
    printf("reached %zu of %zu decoders\n", reached, decoders);
}
